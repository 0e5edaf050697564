"""Kernels that take one short dtype only."""

from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from gradaudit import Inconclusive, check_grads
from gradaudit.check.differences.secant import quick, thorough
from tests.check.kit import BF16, F32, F64, attention, heads, kernel, mismatch, rnd, scaled, spoil

SHORT = st.sampled_from([F32, torch.float16, BF16])
FORMULAS = st.sampled_from([F.silu, F.relu, lambda x: x.softmax(-1), lambda x: F.layer_norm(x, x.shape[-1:])])


def without_last_tile(g):
    return torch.cat([g[:, :-3], 0 * g[:, -3:]], 1)


@settings(max_examples=25)
@given(FORMULAS, SHORT, st.integers(0, 99), st.sampled_from([scaled(1.05), scaled(0.95), spoil(without_last_tile)]))
def test_fault_is_caught_and_its_twin_passes(formula, dtype, seed, fault):
    x = rnd(24, 35, dtype=dtype, seed=seed)
    assert check_grads(kernel(dtype, formula), [x]).derivatives[0].resolution < 0.05
    assert mismatch(kernel(dtype, lambda x: formula(fault(x))), [x]).input_name == "args[0]"


@pytest.mark.parametrize("term", ["mean", "deviation"])
def test_missing_term_of_a_wide_normalisation(term):
    def norm(x):
        mean, deviation = x.mean(-1, keepdim=True), x.std(-1, keepdim=True)
        return (x - mean.detach()) / deviation if term == "mean" else (x - mean) / deviation.detach()

    assert mismatch(kernel(BF16, norm), [rnd(4, 4096, dtype=BF16)])


@pytest.mark.parametrize("reference", [None, F.scaled_dot_product_attention])
def test_attention_is_settled_in_thirty_passes(reference):
    passes = []
    derivative = check_grads(attention(1.0, passes), heads(), reference=reference).derivatives[0]
    assert len(passes) <= 30 and derivative.resolution < 0.03
    assert ("not single entries" in derivative.strictness) == (reference is None)
    assert "1.05 times" in str(mismatch(attention(1.05), heads(), reference=reference))


def test_scalar_loss():
    x = rnd(64, 100, dtype=BF16)
    assert check_grads(kernel(BF16, lambda x: x.square().mean()), [x])
    assert mismatch(kernel(BF16, lambda x: scaled(1.05)(x).square().mean()), [x])


def test_kinks_inside_are_no_fault():
    inputs = [rnd(4, 100, dtype=BF16), rnd(100, 100, dtype=BF16)]
    assert check_grads(kernel(BF16, lambda x, w: (x @ w / 10).relu() + x), inputs)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_jumps_are_not_taken_for_a_slope(dtype):
    with suppress(Inconclusive):
        assert check_grads(kernel(dtype, lambda x: (9 * x).remainder(1)), [rnd(50, 50, dtype=dtype)])


@pytest.mark.parametrize(
    "formula",
    [lambda x: x // 0.01, lambda x: (50 * x).floor_(), lambda x: (50 * x).long().float()],
)
def test_staircase_finer_than_the_step_is_no_mismatch(formula):
    with pytest.raises(Inconclusive):
        check_grads(kernel(BF16, lambda x: formula(x.detach()) + x), [rnd(40, 50, dtype=BF16)])


def test_staircase_is_named_and_excuses_no_fault():
    x = rnd(40, 50, dtype=BF16)
    with pytest.raises(Inconclusive, match="jumps of floor"):
        check_grads(kernel(BF16, lambda x: x + (50 * x).floor() / 50), [x])
    assert mismatch(kernel(BF16, lambda x: scaled(1.1)(x) + x.floor() / 1000), [x])


@pytest.mark.parametrize("seed", range(12))
def test_tie_is_never_called_a_mismatch(seed):
    x = torch.full((20,), 8.0, dtype=torch.float16, requires_grad=True)
    with suppress(Inconclusive):
        check_grads(kernel(x.dtype, lambda x: x[[0, -1]].max(0).values.expand(6)), [x], seed=seed)


def test_single_wrong_entry_still_shows_in_float32():
    weights = torch.ones(3000)
    weights[1234] = 1.1
    error = mismatch(kernel(F32, lambda x: spoil(lambda g: g * weights)(x) / 2), [rnd(3000, dtype=F32)])
    assert error.witness.input.index == (1234,)


def test_slope_that_rounding_hides_is_inconclusive():
    with pytest.raises(Inconclusive, match="reference="):
        check_grads(kernel(BF16, lambda x: scaled(0)(x) + 1e4), [rnd(200, dtype=BF16)])


def test_ties_of_a_short_format_are_stepped_off():
    x = rnd(4, 2, dtype=BF16).detach().repeat(1, 2).requires_grad_()
    assert "tie" in check_grads(lambda x: x.max(-1).values, [x]).notes[0]


@settings(max_examples=20)
@given(st.lists(st.floats(-3, 3), min_size=3, max_size=3), st.sampled_from([quick(), thorough(1), thorough(10**6)]))
def test_stencil_less_its_bias_is_exact_for_a_cubic(coefficients, stencil):
    nodes = torch.tensor(stencil.nodes, dtype=F64)
    values = sum(c * nodes ** (power + 1) for power, c in enumerate(coefficients))
    assert ((stencil.slope - stencil.bias) @ values).item() == pytest.approx(coefficients[0], abs=1e-9)
