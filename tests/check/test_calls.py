"""What `check_grads` finds in a call, and the kinds of backward pass that it can run."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradaudit import check_grads
from tests.check.kit import F32, F64, custom, halved, mismatch, rnd

SQUARES = pytest.mark.parametrize("square", [torch.square, halved], ids=["right", "wrong"])


def assert_verdict(square, function, args, name):
    if square is halved:
        assert name in mismatch(function, args).witness.input.name
    else:
        assert any(name in each for each in check_grads(function, args).inputs)


class Squared(nn.Linear):
    def __init__(self, square):
        torch.manual_seed(0)
        super().__init__(4, 4, dtype=F64)
        self.square = square

    def forward(self, x):
        return F.linear(x, self.square(self.weight))


@dataclass(frozen=True, slots=True)
class Batch:
    values: torch.Tensor


class Holder:
    def __init__(self, square):
        self.square, self.scales = square, {"a": rnd(4, seed=1)}

    def scale(self, x):
        return x * self.square(self.scales["a"])


@SQUARES
def test_module_among_the_arguments(square):
    assert_verdict(square, lambda module, x: module(x), (Squared(square), rnd(3, 4)), "args[0].weight")


@SQUARES
def test_dataclass_in_and_out(square):
    assert_verdict(square, lambda x, b: Batch(x * square(b.values)), (rnd(3), Batch(rnd(3, seed=1))), "args[1].values")


@SQUARES
def test_tensors_behind_a_bound_method(square):
    assert_verdict(square, Squared(square).forward, (rnd(3, 4),), "weight")
    holder = Holder(square)
    before = holder.scales["a"]
    assert_verdict(square, holder.scale, (rnd(4),), "self.scales['a']")
    assert holder.scales["a"] is before and before.grad is None


@SQUARES
def test_what_a_partial_binds(square):
    x, w = rnd(3, 4), rnd(4, seed=1)
    assert_verdict(square, partial(lambda module, x: module(x), Squared(square)), (x,), "fn.args[0].weight")
    assert_verdict(square, partial(checkpoint, Squared(square).forward, use_reentrant=True), (x,), "weight")
    bound = partial(lambda x, w: x * square(w), w=w)
    assert_verdict(square, bound, (x,), "fn.keywords['w']")
    assert bound.keywords["w"] is w and w.grad is None


@SQUARES
def test_callables_among_the_arguments(square):
    for function in (Squared(square).forward, partial(Squared(square))):
        assert_verdict(square, lambda f, x: f(x), (function, rnd(3, 4)), "weight")


def test_reference_keeps_the_constants_that_it_binds():
    w = rnd(4, 4).detach()
    assert check_grads(
        partial(F.linear, weight=w), (rnd(3, 4),), reference=partial(lambda x, weight: x @ weight, weight=w.T)
    )


@pytest.mark.parametrize("reentrant", [False, True])
@SQUARES
def test_checkpointed_block(square, reentrant):
    class Checkpointed(Squared):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    module = Checkpointed(square).float()
    assert_verdict(square, module, (rnd(3, 4, dtype=F32),), "weight")
    assert module.weight.grad is None


@SQUARES
def test_backward_that_calls_the_module_again(square):
    class Adjoint(Squared):
        def forward(self, x):
            def backward(x, weight, g):
                with torch.enable_grad():
                    x = x.detach().requires_grad_()
                    return torch.autograd.grad(Squared.forward(self, x), (x, self.weight), g)

            return custom(lambda x, _: Squared.forward(self, x), backward)(x, self.weight)

    assert_verdict(square, Adjoint(square), (rnd(3, 4),), "weight")


@SQUARES
def test_graph_that_serves_only_once(square):
    class Once(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.buffers = [x.cos()]
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            return g * ctx.buffers.pop()

    assert_verdict(square, lambda x: Once.apply(square(x)), (rnd(20),), "args[0]")


def test_compiled_function_that_has_had_a_backward():
    def plain(x):
        return (x @ x.T).sin().softmax(-1)

    compiled, x = torch.compile(plain, backend="aot_eager"), rnd(4, 4)
    compiled(x).sum().backward()
    assert check_grads(compiled, (x,)) and check_grads(compiled, (x,), reference=plain)


@pytest.mark.parametrize(
    "run", [lambda f, x: f(x), partial(checkpoint, use_reentrant=True)], ids=["plain", "reentrant"]
)
def test_other_tensors_that_require_grad_are_named(run):
    gain, unused = rnd(3, seed=1), rnd(2)
    report = check_grads(lambda x: run(lambda y: y * gain * len(unused), x), (rnd(3),))
    assert report.unchecked == ("gain of shape [3]",) and gain.grad is None
    assert "Not checked, though it requires grad and feeds the outputs: gain" in str(report)
