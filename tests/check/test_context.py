"""Faults that show only in context. `gradcheck` keeps torch's verdict on them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from gradaudit import check_grads
from gradaudit.tensors.strides import Arrangement, arranged
from tests.check.kit import BF16, F32, F64, agreed, custom, mismatch, rnd


def into_cotangent(g):
    g = g.contiguous()
    g.data.mul_(2)
    return g / 2


def top_ten(g):
    kept = g.flatten().abs().topk(10).indices
    return g * torch.zeros(g.numel(), dtype=g.dtype).index_fill(0, kept, 1).view(g.shape)


FAULTS = {
    "trusts the layout": (lambda g: g.as_strided(g.shape, (g.shape[1], 1)), "not contiguous"),
    "trusts the inner stride": (lambda g: g.as_strided(g.shape, (g.stride(0), 1)), "not contiguous"),
    "views it": (lambda g: g.view(-1).view(g.shape), "not contiguous"),
    "stores into it": (into_cotangent, "stores into its grad_output"),
    "keeps the largest": (top_ten, "not linear"),
    "drops tiny ones": (lambda g: g * (g.abs() > 1e-7), "not linear"),
    "clips huge ones": (lambda g: g.clamp(-1e3, 1e3), "not linear"),
    "skips rows by their first tile": (lambda g: g * g[:, :32].ne(0).any(-1, keepdim=True), "not linear"),
}


def square(change):
    return custom(torch.square, lambda x, g: 2 * x * change(g))


@pytest.mark.parametrize("dtype", [F64, BF16])
@pytest.mark.parametrize("name", FAULTS)
def test_fault_in_the_handling_of_cotangents(name, dtype):
    change, words = FAULTS[name]
    assert words in str(mismatch(square(change), [rnd(8, 33, dtype=dtype)]))
    assert words in str(mismatch(square(change), [rnd(8, 33, dtype=dtype)], reference=torch.square))


@pytest.mark.parametrize("dtype", [F64, BF16, torch.float16])
def test_backward_that_makes_its_cotangent_contiguous_is_right(dtype):
    assert check_grads(square(lambda g: g.contiguous().view(-1).view(g.shape)), [rnd(8, 33, dtype=dtype)])


@pytest.mark.parametrize("name", ["trusts the layout", "drops tiny ones", "clips huge ones", "keeps the largest"])
def test_gradcheck_keeps_torchs_verdict(name):
    function = square(FAULTS[name][0])
    assert agreed(function, rnd(2, 5))


def test_gradcheck_fails_a_backward_that_skips_rows_as_full_mode_does():
    assert not agreed(square(FAULTS["skips rows by their first tile"][0]), rnd(8, 33))


@pytest.mark.parametrize("announced", [False, True])
def test_forward_that_stores_into_its_input(announced):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x.data.mul_(2)
            if announced:
                ctx.mark_dirty(x)
            return x if announced else x.clone()

        backward = staticmethod(lambda ctx, g: 2 * g)

    if announced:
        assert check_grads(Doubled.apply, [rnd(5)])
    else:
        assert "stores into its input args[0]" in str(mismatch(Doubled.apply, [rnd(5)]))


def test_backward_runs_outside_autocast():
    inputs = rnd(8, 8, dtype=F32), rnd(8, 8, dtype=F32, seed=1)
    careless = custom(torch.matmul, lambda a, b, g: (g @ b.T, a.T @ g))
    careful = custom(torch.matmul, lambda a, b, g: (g.to(b.dtype) @ b.T, a.T @ g.to(a.dtype)))
    with torch.autocast("cpu", BF16):
        assert "outside autocast" in str(mismatch(careless, inputs))
        assert check_grads(careful, inputs)


@pytest.mark.parametrize("autocast", [False, True])
def test_bias_before_batch_norm_is_right(autocast):
    torch.manual_seed(0)
    with torch.autocast("cpu", BF16, enabled=autocast):
        assert check_grads(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)), [rnd(4, 3, 16, 16, dtype=F32)])


@settings(max_examples=40)
@given(st.lists(st.integers(1, 4), max_size=4), st.sampled_from(Arrangement))
def test_arranged_tensor_keeps_its_values_and_bears_a_careless_read(shape, how):
    values = rnd(*shape).detach()
    if how is Arrangement.EXPANDED and shape:
        values = values[..., :1].expand(shape).contiguous()
    found = arranged(values, how)
    assert torch.equal(found, values)
    assert found.as_strided((found.numel(),), (1,)).isfinite().all()
