"""Where a kernel's refusal would be fatal, wide steps stay inside the function's domain."""

import pytest
import torch
import torch.nn.functional as F

from gradaudit.check import GradientMismatch, check_grads, gradcheck
from gradaudit.check.differences import domain
from tests.check.kit import F64, Counted, rnd, spoil


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(domain, "refusal_is_fatal", lambda device: True)


def loss(p):
    if p.min() < 0 or p.max() > 1:
        pytest.fail("left the domain")  # not an Exception, so the checker cannot forgive it
    return F.binary_cross_entropy(p, torch.full_like(p, 0.5), reduction="none")


def probabilities(extreme, dtype=F64):
    p = torch.linspace(0.1, 0.9, 200, dtype=dtype)
    p[77] = extreme
    return p.requires_grad_()


@pytest.mark.parametrize("extreme", [1e-4, 1 - 1e-4])
@pytest.mark.parametrize("check", [gradcheck, check_grads])
def test_probabilities_stay_probabilities(check, extreme):
    assert check(lambda p: loss(p) + 1e4, (probabilities(extreme),))
    with pytest.raises(GradientMismatch):
        check(lambda p: loss(spoil(torch.neg)(p)), (probabilities(extreme),))


def test_neighbours_in_a_short_dtype_stay_probabilities():
    wrong_when_short = spoil(lambda g: g if g.dtype is F64 else -g)
    with pytest.raises(GradientMismatch):
        check_grads(lambda p: loss(wrong_when_short(p)), (probabilities(1 - 2**-9, torch.float16),))


def test_input_on_both_sides_of_the_edges_still_widens():
    function = Counted(lambda x: x.flip(0) + 1e4)
    assert gradcheck(function, rnd(3000))
    assert function.calls < 120
