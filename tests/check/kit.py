"""Inputs and deliberately wrong functions for the checker's tests."""

import re

import pytest
import torch
import torch.nn.functional as F

from gradaudit import check

F64, C128, F32, BF16 = torch.float64, torch.complex128, torch.float32, torch.bfloat16


def rnd(*shape, dtype=F64, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, dtype=dtype, generator=generator).to(device).requires_grad_()


def val(data, dtype=F64):
    return torch.tensor(data, dtype=dtype, requires_grad=True)


def custom(forward, backward, jvp=None):
    """A Function of any number of tensors. `backward` gets the inputs and then the cotangents."""

    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, *cotangents):
            return backward(*ctx.saved_tensors, *cotangents)

    if jvp:
        Op.jvp = staticmethod(lambda ctx, *tangents: jvp(*ctx.saved_tensors, *tangents))
    return Op.apply


def spoil(change):
    """The identity, with `change` applied to its gradient and to its tangent."""
    return custom(torch.clone, lambda x, g: change(g), lambda x, t: change(t))


def scaled(factor):
    return spoil(lambda g: g * factor)


halved = custom(torch.square, lambda x, g: g * x)


def kernel(dtype, formula, passes=None):
    """Takes this dtype only, and computes the formula in float32. Each pass adds an item to `passes`."""
    passes = [] if passes is None else passes

    def forward(*inputs):
        passes.append("forward")
        if inputs[0].dtype != dtype:
            raise TypeError("unsupported dtype")
        return formula(*(x.float() for x in inputs)).to(dtype)

    def backward(*tensors):
        passes.append("backward")
        with torch.enable_grad():
            *wide, g = (x.detach().float().requires_grad_() for x in tensors)
            return tuple(each.to(dtype) for each in torch.autograd.grad(formula(*wide), wide, g))

    return custom(forward, backward)


def attention(factor, passes=None):
    """Takes bfloat16 only. The gradient of its queries is off by the factor."""
    return kernel(BF16, lambda q, k, v: F.scaled_dot_product_attention(scaled(factor)(q), k, v), passes)


def heads():
    return [rnd(1, 2, 128, 64, dtype=BF16, seed=seed) for seed in range(3)]


def mismatch(*args, **options):
    with pytest.raises(check.GradientMismatch) as caught:
        check.check_grads(*args, **options)
    return caught.value


def unmaterialized(forward, backward, jvp=None):
    """Like `custom`, but undefined cotangents and tangents arrive as None, and no inputs are handed on."""

    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.set_materialize_grads(False)
            return forward(*inputs)

    Op.backward = staticmethod(lambda ctx, *cotangents: backward(*cotangents))
    Op.jvp = staticmethod(lambda ctx, *tangents: jvp(*tangents))
    return Op.apply


def shown(error):
    """Its message, with each file's folder and line left out."""
    return re.sub(r"\S*/(\w+\.py):\d+", r"\1", str(error))


class Counted:
    def __init__(self, function):
        self.function = function
        self.calls = 0

    def __call__(self, *inputs):
        self.calls += 1
        return self.function(*inputs)


def agreed(function, inputs, entry="gradcheck", **options):
    """The checker's verdict, after asserting that it is full mode's."""
    ours = getattr(check, entry)(function, inputs, raise_exception=False, **options)
    assert ours == getattr(torch.autograd, entry)(function, inputs, raise_exception=False, **options)
    return ours
