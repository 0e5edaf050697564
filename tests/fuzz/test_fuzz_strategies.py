"""The shared pieces, the variations of samples, and the built-in ops' strategies, as `@given` uses them."""

import math
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradaudit import Make, OpInfo, SampleInput
from gradaudit.fuzz.worker.oracle import compare, diagnose
from gradaudit.ops.samples import Call
from gradaudit.strategies import arguments, calls, dims, shapes, tensors
from gradaudit.strategies.variations import MOST_ELEMENTS
from opinfos import op_db
from tests.helpers import ROOT, run

REAL = Make("cpu", torch.float64)
DECLARED = [op for op in op_db if op.strategy]
# torch has first-order faults in these, which the strategies reach. One of them kills the process.
FAULTY = (".max_pool", ".max_unpool", ".interpolate", ".linalg.det", "_norm", "circular")


def drawn(strategy, count):
    found = []

    @settings(max_examples=count)
    @given(strategy)
    def collect(value):
        found.append(value)

    collect()
    return found


def test_every_op_has_a_strategy_unless_it_stands_for_one_known_fault():
    assert all(any(marker.action == "xfail" for marker in op.markers) for op in op_db if not op.strategy)


def test_the_database_and_the_command_line_load_without_hypothesis():
    code = "import sys, gradaudit.fuzz.run; assert 'torch' not in sys.modules; import opinfos"
    done = run(sys.executable, "-c", f"{code}; assert 'hypothesis' not in sys.modules", cwd=ROOT)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("op", DECLARED, ids=lambda op: op.name)
def test_most_draws_are_valid_and_have_right_gradients(op):
    checks = () if any(part in f".{op.name}" for part in FAULTY) else ("grad",)
    examples = drawn(st.one_of([arguments(op, dtype) for dtype in op.dtypes]), 10)
    diagnoses = [diagnose(Call.of(op.function, sample), checks) for sample in examples]
    assert [diagnosis for diagnosis in diagnoses if diagnosis.status in ("mismatch", "error")] == []
    assert sum(diagnosis.status == "rejected" for diagnosis in diagnoses) <= len(diagnoses) / 2


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["fft.fft", "nn.functional.conv2d", "nn.functional.pad.reflect", "linalg.solve"])
def test_right_ops_agree_on_both_devices(name):
    (op,) = (op for op in op_db if op.name == name)
    statuses = []
    for ours, theirs in zip(drawn(arguments(op, device="cuda"), 15), drawn(arguments(op), 15), strict=True):
        assert ours.input.is_cuda
        statuses.append(status := diagnose(Call.of(op.function, ours), op.checks).status)
        if status == "passed":
            assert compare(Call.of(op.function, ours), Call.of(op.function, theirs), op.checks).status == "passed"
    assert "passed" in statuses and not {"mismatch", "error"} & set(statuses)


@settings(max_examples=50)
@given(st.data(), st.integers(1, 5))
def test_pieces_keep_their_bounds(data, ndim):
    shape = data.draw(shapes(ndim, low=2, most=100))
    assert len(shape) == ndim and min(shape) >= 2 and math.prod(shape) <= 100
    assert sorted(dim % ndim for dim in data.draw(dims(ndim, ndim))) == list(range(ndim))
    tensor = data.draw(tensors(REAL, shape, between=(0.5, 0.75), distinct=True))
    assert tensor.shape == shape and tensor.requires_grad and tensor.is_leaf
    assert tensor.min() >= 0.5 and tensor.max() <= 0.75 and tensor.unique().numel() == tensor.numel()


def test_calls_leave_out_keywords_that_are_none():
    (sample,) = drawn(calls(st.just(1), None, a=st.none(), args=2), 1)
    assert (sample.input, sample.args, sample.kwargs) == (1, (None,), {"args": 2})


def test_variations_reach_every_kind_of_change():
    def samples(make):
        yield SampleInput(make(2, 3, 4, 6), make(6), torch.tensor([0, 1, 2]), size=(6,))

    state = torch.get_rng_state()
    found = drawn(arguments(OpInfo("op", samples, op=print)), 1500)
    assert torch.equal(state, torch.get_rng_state())
    images = [sample.input for sample in found]
    assert {0, 1, 3} <= {x.shape[-1] for x in images} and max(x.shape[-1] for x in images) > 32
    assert any(x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous() for x in images)
    assert any(x.stride(-1) == 2 for x in images) and any((x == 0).any() for x in images)
    assert any((x.abs() > 5).any() for x in images) and all(x.numel() <= MOST_ELEMENTS for x in images)
    assert {(s.input.requires_grad, s.args[0].requires_grad) for s in found} == {(1, 1), (1, 0), (0, 1)}
    assert any(s.input.shape[-1:] == s.args[0].shape == s.kwargs["size"] != (6,) for s in found)
    assert all(s.args[1].tolist() == [0, 1, 2][: len(s.args[1])] for s in found)


def test_a_strategy_must_be_a_function_of_make():
    with pytest.raises(TypeError, match="function of `make`"):
        OpInfo("sin", list, strategy=st.none())
    with pytest.raises(ValueError, match="must draw SampleInputs"):
        drawn(arguments(OpInfo("sin", list, strategy=lambda make: tensors(make, [1]))), 1)
