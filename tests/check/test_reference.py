"""`check_grads` against a plain implementation."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradaudit import GradientMismatch, OpInfo, SampleInput, check_grads
from gradaudit.ops.checking import check_op
from tests.check.kit import BF16, F32, F64, attention, custom, heads, mismatch, rnd, scaled, spoil, val


def quantise(x, ends_pass=True):
    level = 2 * x + ((2 * x).round() - 2 * x).detach()
    inside = level.abs() <= 3 if ends_pass else level.abs() < 3
    return torch.where(inside, level, level.detach().clamp(-3, 3)) / 2


@pytest.mark.parametrize("dtype", [F64, F32, BF16])
def test_surrogate_gradient(dtype):
    x = rnd(64, dtype=dtype)
    assert check_grads(lambda x: quantise(x.clone()), [x], reference=quantise).derivatives[0].method == "reference"
    witness = mismatch(lambda x: quantise(x, ends_pass=False), [x], reference=quantise).witness
    assert (witness.analytic, witness.numeric) == (0, 1)


@pytest.mark.parametrize("dtype", [F64, F32, BF16])
def test_fault_on_one_exact_value(dtype):
    open_ended = custom(lambda x: x.clamp(-1, 1), lambda x, g: g * (x.abs() < 1))
    closed = custom(lambda x: x.clamp(-1, 1), lambda x, g: g * (x.abs() <= 1))
    assert mismatch(open_ended, [val([0.3, 1.0, 2.0], dtype)], reference=closed).witness.input.index == (1,)


def test_two_percent_shows_in_bfloat16():
    reference = F.scaled_dot_product_attention
    assert check_grads(attention(1.0), heads(), reference=reference).derivatives[0].resolution < 0.015
    assert "1.02 times" in str(mismatch(attention(1.02), heads(), reference=reference))


def test_scale_shows_below_atol():
    x = rnd(20_000, dtype=F32)
    assert mismatch(lambda x: scaled(1.01)(x).square().mean() / 100, [x], reference=lambda x: x.square().mean() / 100)


def test_one_entry_is_held_to_its_own_tolerance():
    weights = torch.ones(300, dtype=F64)
    weights[7] = 1.002
    function = spoil(lambda g: g * weights)
    error = mismatch(lambda x: function(x.expand(300)), [val([0.5])], reference=lambda x: x.expand(300))
    assert error.witness.output.index == (7,)


def test_outputs_are_compared():
    assert "output differs from the reference's" in str(mismatch(lambda x: x + 0.01, [rnd(5)], reference=torch.clone))
    assert "[5]" in str(mismatch(torch.sum, [rnd(5)], reference=torch.clone))


@pytest.mark.parametrize("modes", [("fwd",), ("rev", "rev"), ("rev", "fwd")])
def test_any_order_and_mode(modes):
    cosine = custom(torch.cos, lambda x, g: -g * x.sin() * (1 + (modes[-1] == "rev")), lambda x, t: t * x.sin())
    sine = custom(torch.sin, lambda x, g: g * cosine(x), lambda x, t: t * x.cos() * (1 + (modes == ("fwd",))))
    options = {"reference": torch.sin, "order": len(modes), "modes": modes}
    assert mismatch(sine, [rnd(6, dtype=F32)], **options).modes == modes
    assert check_grads(lambda x: (x - torch.pi / 2).cos(), [rnd(6, dtype=F32)], **options)


def test_clipping_is_right_only_where_the_reference_clips():
    clip = spoil(lambda g: g.clamp(-100, 100))
    assert check_grads(clip, [rnd(20)], reference=clip)
    assert mismatch(torch.clone, [rnd(20)], reference=clip)


def test_module_as_a_reference_gets_the_same_parameters():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).to(BF16)
    assert len(check_grads(module, [rnd(6, 8, dtype=BF16)], reference=copy.deepcopy(module)).inputs) == 5


def test_reference_must_be_a_function():
    with pytest.raises(TypeError, match="reference must be"):
        check_grads(torch.sin, [rnd(2)], reference=rnd(2))
    with pytest.raises(TypeError, match="reference must be"):
        OpInfo("sin", lambda make: [], reference="sin")


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_opinfo_is_checked_against_its_reference(dtype):
    def check(function):
        op = OpInfo("quantise", lambda make: [SampleInput(make(64, low=-2, high=2))], op=function, reference=quantise)
        check_op(op, "gradgrad", "cpu", dtype, fast=False)

    check(quantise)
    with pytest.raises(GradientMismatch, match="sample 0"):
        check(lambda x: quantise(x, ends_pass=False))
