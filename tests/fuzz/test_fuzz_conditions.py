"""Telling faults in one check apart, and what the variations of a sample keep to. No workers."""

from pathlib import Path

import pytest
import torch

from gradaudit import DecorateInfo, OpInfo, SampleInput
from gradaudit.fuzz.records import Example
from gradaudit.fuzz.worker import examples, values
from gradaudit.fuzz.worker.oracle import diagnose
from gradaudit.ops.recorded import shaped
from gradaudit.ops.samples import Call
from gradaudit.strategies import arguments
from gradaudit.targets.database.opinfo_db import OpInfoDatabase
from gradaudit.targets.imports import Overlay
from gradaudit.tensors.structure import Structure
from tests.fuzz.test_fuzz_strategies import drawn


class Faulty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dim, flip):
        middle = 0 < dim % x.ndim < x.ndim - 1
        ctx.wrong = middle or flip or x.shape[-1] > 8 or not x.is_contiguous() or x.dtype is torch.float32
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return g * (3 if ctx.wrong else 2), None, None


def rnd(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()


def fault(op, *args, dtype=""):
    example = values.shortened(dtype, Example(op.name, "float64", tuple(map(values.encode, args)), ()))
    return examples.judge(OpInfoDatabase([op], Path(__file__).parent, Overlay({})), example, "cpu", "", 3600).fault


def faulty(**fields):
    return OpInfo("faulty", lambda make: [SampleInput(make(2, 3), 0, True)], op=Faulty.apply, checks=["grad"], **fields)


@pytest.mark.parametrize(
    ("args", "dtype", "condition"),
    [
        ((rnd(2, 3), 0, True), "", "flip=True"),
        ((rnd(2, 3, 2), -2, False), "", "dim is a middle one"),
        ((rnd(2, 9), 0, False), "", "an axis is long"),
        ((rnd(2, 3).T, 0, False), "", "an input is not contiguous"),
        ((rnd(2, 3), 0, False), "float32", "it is float32"),
    ],
)
def test_each_fault_in_one_check_has_its_own_condition(args, dtype, condition):
    assert fault(faulty(), *args, dtype=dtype).signature == f"for x where {condition}"


def test_a_known_fault_hides_no_other():
    op = faulty(markers=[DecorateInfo("xfail", "flip is lost")])
    assert fault(op, rnd(4, 4), 1, True).known == "flip is lost"
    assert fault(op, rnd(2, 9), 0, False).known == ""


def test_a_reference_takes_the_place_of_differences():
    def through(x):
        return x + (x.round() - x).detach()

    assert fault(OpInfo("round", list, op=through, reference=through, checks=["grad"]), rnd(4)) is None
    assert fault(OpInfo("round", list, op=through, reference=torch.round, checks=["grad"]), rnd(4)).kind == "mismatch"


def test_a_nan_is_a_fault_only_where_there_is_a_derivative():
    zero = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    assert diagnose(Call(lambda x: x.square().sqrt(), (zero,), {}), ["grad"]).status == "inconclusive"
    assert diagnose(Call(lambda x: torch.where(x > 1, x.sqrt(), x), (zero,), {}), ["grad"]).status == "mismatch"


def test_variations_keep_declared_ranges_and_structures():
    def samples(make):
        yield SampleInput(make(3, low=1.1, high=2.5), shaped(make(3, 3), "positive definite"))

    found = drawn(arguments(OpInfo("op", samples, op=print)), 60)
    bounded, matrices = torch.cat([s.input for s in found]), [s.args[0] for s in found if s.args[0].numel() > 1]
    assert 1.1 <= bounded.min() < 1.3 < 2.3 < bounded.max() <= 2.5
    assert all(map(Structure("positive definite").holds, matrices)) and len({m.shape for m in matrices}) > 1


def test_variations_reach_a_middle_dim_and_the_other_flag():
    found = drawn(arguments(faulty()), 60)
    assert any(0 < s.args[0] % s.input.ndim < s.input.ndim - 1 for s in found)
    assert {s.args[1] for s in found} == {True, False}
