"""Inputs and deliberately wrong functions for the checker's tests."""

import re

import torch

from gradaudit import check

F64, C128 = torch.float64, torch.complex128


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
