"""What outlasts a check."""

import pytest
import torch

from gradaudit.check import GradientMismatch, check_grads, gradcheck, gradgradcheck, state
from tests.check.kit import agreed, custom, rnd, spoil


@pytest.mark.parametrize("entry", [gradcheck, gradgradcheck, check_grads])
def test_each_call_is_counted_once(entry):
    before = state.checks_started
    entry(torch.sin, (rnd(3),))
    assert state.checks_started == before + 1


@pytest.mark.parametrize("size", [3, 40])
@pytest.mark.parametrize("finish", [torch.clone, torch.sum])
def test_backward_that_reads_the_workspace_of_the_latest_forward(size, finish):
    workspace = torch.empty(size, dtype=torch.float64)
    function = custom(lambda x: workspace.copy_(x.exp()).clone(), lambda x, g: g * workspace)
    assert agreed(lambda x: finish(function(x)), rnd(size))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.empty(3, dtype=torch.uint4),
        lambda: torch.empty(3, dtype=torch.bits8),
        lambda: torch.empty(3, dtype=torch.float4_e2m1fn_x2),
        lambda: torch.ones(1).expand(2**25, 2**25),
        torch.nn.UninitializedBuffer,
    ],
    ids=["uint4", "bits8", "float4", "expanded", "lazy"],
)
def test_constant_that_cannot_be_copied_or_compared(make):
    assert agreed(lambda x, constant: x.sin(), (rnd(20), make()))


def test_short_constant_is_put_back():
    counter = torch.zeros(1)
    assert gradcheck(lambda x, seen: x.sin() + 0 * seen[:1].add_(1), (rnd(20), counter.expand(4)))
    assert counter.item() == 0


def test_check_grads_in_inference_mode():
    x, scale = rnd(20), torch.full((20,), 2.0)
    with torch.inference_mode():
        report = check_grads(lambda x, scale: x.sin() * scale, (x, scale + 1), order=2)
        assert [derivative.modes for derivative in report.derivatives] == [("rev",), ("rev", "rev")]
        with pytest.raises(GradientMismatch):
            check_grads(lambda x, scale: spoil(torch.neg)(x) * scale, (x, scale + 1))
