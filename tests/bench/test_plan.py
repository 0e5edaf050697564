"""Grids, the cases that options make of them, and which samples are kept."""

from math import prod

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from torch.testing._utils import wrapper_set_seed

from gradaudit import Grid, Make, OpInfo, SampleInput
from gradaudit.bench import cells
from gradaudit.bench.axes import Axes, GridPoint
from gradaudit.bench.records import LARGEST, Setup
from gradaudit.bench.session import calmest, disturbed
from gradaudit.bench.worker.clock import Usage, own_time
from gradaudit.bench.worker.points import build, list_points
from gradaudit.common.errors import InputError
from gradaudit.targets.selection import Selection
from opinfos import op_db
from tests.bench.rows import Database, row

REAL = {"cpu": ["float64", "float32"], "cuda": ["float64", "float32"]}


def vector(make, n):
    return SampleInput(make(n))


def parse(**given):
    return Axes.parse(Selection(), "short", **{"modes": (), "autocasts": (), "threads": (), "backends": (), **given})


@given(st.dictionaries(st.sampled_from("abc"), st.lists(st.integers(0, 3), min_size=1, max_size=4)))
def test_every_point_of_a_grid_gets_a_label_of_its_own(axes):
    op = OpInfo("sin", list, benchmarks=[Grid("short", vector, axes), Grid("long", vector, {"n": [1]})])
    labels = [point.label for point in list_points(Database(op), Selection(), "short")]
    assert len(set(labels)) == len(labels) == prod(map(len, axes.values()))


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Grid("shrot", vector, {}), "Did you mean short"),
        (lambda: Grid("short", vector, {"shape": (8, 64)}), "must be a list"),
        (lambda: Grid("short", vector, {"n": []}), "not be empty"),
        (lambda: Grid("short", vector, {}, leave_out={"gpu": ["train"]}), "Unknown device"),
        (lambda: Grid("short", vector, {}, leave_out={"cpu": ["backwards"]}), "Did you mean backward"),
        (lambda: Grid("short", vector, {"n": range(10**6), "m": range(10**6)}), "limit is 10,000"),
    ],
)
def test_bad_grids_are_refused(declare, message):
    with pytest.raises((ValueError, TypeError), match=message):
        declare()


def test_pooling_convolution_and_spectral_ops_have_both_grids():
    words = ("pool", "conv", "fft", "stft")
    ops = [op for op in op_db if any(word in op.name for word in words) and "repeated_index" not in op.name]
    assert len(ops) > 40
    for op in ops:
        assert {grid.tag for grid in op.benchmarks} == {"short", "long"}, op.name
        for grid in op.benchmarks:
            for point in grid.points():  # meta tensors check the shapes and compute nothing
                device = "cpu" if op.name == "istft" or "unpool" in op.name else "meta"
                if device == "meta" or grid.tag == "short":
                    sample = grid.sample(Make(device, op.dtypes[0]), **point)
                    assert op.function(sample.input, *sample.args, **sample.kwargs).requires_grad


def test_an_op_without_a_grid_uses_its_largest_and_plainest_sample():
    def samples(make):
        return [SampleInput(make(2)), SampleInput(make(9), flag=True), SampleInput(make(3, 3)), SampleInput(make(4))]

    database = Database(OpInfo("sin", samples))
    assert [point.label for point in list_points(database, Selection(), "long")] == [LARGEST]
    call = build(database, Setup(op="sin", point=LARGEST, device="cpu", dtype="float32"), "long")
    assert call.describe() == "float32[3, 3]"


def test_a_random_op_is_timed_without_the_reseeding_that_torchs_opinfos_add():
    dropout = OpInfo(
        "dropout", lambda make: [vector(make, 99)], op=lambda x: wrapper_set_seed(torch.dropout, x, 0.5, True)
    )
    call = build(Database(dropout), Setup(op="dropout", point=LARGEST, device="cpu", dtype="float32"), "short")
    assert torch.equal(dropout.op(*call.args), dropout.op(*call.args))
    assert not torch.equal(call.run(), call.run())


def test_axes_cross_where_they_apply():
    axes = parse(modes=("backward", "train"), threads=("1", "4"), backends=("nnpack", "cudnn"))
    rows = axes.cases([GridPoint("conv", "n=1", REAL, {"cpu": ["backward"]})], ["cpu", "cuda"])
    assert [(r.device, r.dtype, r.asked, r.threads, r.mode) for r in rows] == [
        ("cpu", "float32", "nnpack", 1, "train"),
        ("cpu", "float32", "nnpack", 4, "train"),
        ("cuda", "float32", "cudnn", 1, "train"),
        ("cuda", "float32", "cudnn", 1, "backward"),
    ]


@pytest.mark.parametrize(
    ("given", "points", "message"),
    [
        ({"modes": ("nograd",)}, 1, "Did you mean no_grad"),
        ({"threads": ("0",)}, 1, "--threads takes"),
        ({"autocasts": ("float64",)}, 1, "Unknown autocast"),
        ({"backends": ("cudnn",)}, 1, "needs the device cuda"),
        ({}, 0, "no short grid"),
        ({}, 10**9, "over 100,000 cases"),
    ],
)
def test_bad_options_are_refused(given, points, message):
    with pytest.raises(InputError, match=message):
        parse(**given).cases((GridPoint("sin", str(n), REAL, {}) for n in range(points)), ["cpu"])


@pytest.mark.parametrize(
    ("cpu", "sleeps", "expected"),
    [(0.4, 0, 0.4), (0.4, 1, 1.0), (2.0, 0, 1.0), (0.0, 0, 1.0)],
    ids=["pushed aside", "slept", "two threads", "a coarse clock"],
)
def test_only_waiting_for_a_core_is_left_out_of_a_time(cpu, sleeps, expected):
    assert own_time(1.0, Usage(0.0, 7), Usage(cpu, 7 + sleeps)) == expected


def test_cases_from_a_busy_spell_are_taken_again():
    rows = [row("calm"), row("drifting", machine=1.1), row("busy", machine=1.8), row("wide", machine=1.8, threads=8)]
    assert [found.op for found in disturbed(rows)] == ["busy"]


@given(st.lists(st.tuples(st.floats(1, 2), st.floats(1, 2)), min_size=1, max_size=8), st.integers(1, 8))
def test_samples_are_kept_by_the_yardstick_alone(pairs, most):
    seconds, yardstick = zip(*pairs, strict=True)
    kept = calmest(replace(row(), seconds=seconds, yardstick=yardstick), most)
    assert sorted(kept.yardstick) == sorted(yardstick)[:most]
    assert set(zip(kept.seconds, kept.yardstick, strict=True)) <= set(pairs)


@given(st.floats(1e-7, 1e4))
def test_a_duration_reads_back(seconds):
    number, unit = cells.duration(seconds).split()
    read = float(number.replace(",", "")) * {"s": 1, "ms": 1e-3, "us": 1e-6}[unit]
    assert read == pytest.approx(seconds, rel=0.0051, abs=5.1e-9)
