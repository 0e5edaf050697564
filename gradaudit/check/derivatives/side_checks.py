"""What a derivative owes besides the right Jacobian."""

import warnings
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from gradaudit.check.derivatives.forward import jvp
from gradaudit.check.differences.layout import dense, largest
from gradaudit.check.differences.passes import Gradients, Tensors
from gradaudit.check.differences.problem import Problem
from gradaudit.check.differences.sparse import is_sparse
from gradaudit.check.errors import with_advice
from gradaudit.check.torch_private import legacy_vmap, with_undefined_gradient


def check_zero_cotangents(problem: Problem, *, undefined: bool, kinds: bool) -> None:
    """Raises unless zeros give zeros.

    With `undefined`, so must leaving out every cotangent, or any one of several. With `kinds`, each gradient must have
    its input's dtype, device, size and layout.
    """
    point, options, live = problem.point, problem.options, problem.point.live
    if not live:
        return

    def from_zeros(cut: Sequence[int]) -> Gradients:
        problem.count_call()
        zeros = [point.outputs[i].new_zeros(point.outputs[i].shape) for i in live]
        return point.backward(lambda ys: [with_undefined_gradient(ys[i]) if i in cut else ys[i] for i in live], zeros)

    gradients = from_zeros(())
    if kinds:
        _check_kinds(problem, gradients)
    if _any_nonzero([gradients], problem):
        size = largest(problem.columns.flatten(gradients)).item()
        if not (options.masked and size <= 1e-8):
            raise options.mismatch(
                f"The backward is not multiplied by grad_output: a cotangent of zeros gives {size:.3g}."
            )
    if not undefined:
        return
    singly = [[index] for index in live if len(live) > 1]
    advice = "Treat None like zeros there, or pass check_undefined_grad=False to gradcheck."
    try:
        nonzero = _any_nonzero(map(from_zeros, (live, *singly)), problem)
    except RuntimeError as error:
        raise with_advice(options.mismatch("The backward cannot handle undefined output grads."), advice) from error
    if nonzero:
        raise with_advice(options.mismatch("Undefined output grads give a gradient that is not zero."), advice)


def _any_nonzero(results: Iterable[Gradients], problem: Problem) -> bool:
    counts = [dense(g).count_nonzero() for gradients in results for g in gradients if g is not None]
    if len(counts) > 1:
        counts = [torch.stack([count.to(problem.columns.device) for count in counts]).any()]
    return any(counts)


def _check_kinds(problem: Problem, gradients: Gradients) -> None:
    for name, tensor, gradient in zip(problem.point.input_names, problem.point.inputs, gradients, strict=True):
        if gradient is None:
            continue
        kinds: list[tuple[str, object, object]] = [
            ("dtype", gradient.dtype, tensor.dtype),
            ("device", gradient.device, tensor.device),
            ("size", gradient.shape, tensor.shape),
        ]
        if gradient.layout is not torch.strided:
            kinds.append(("layout", gradient.layout, tensor.layout))
            if is_sparse(gradient):  # with equal sizes, dense_dim follows
                kinds.append(("sparse_dim", gradient.sparse_dim(), tensor.sparse_dim()))
        for kind, found, wanted in kinds:
            if found != wanted:
                raise problem.options.mismatch(f"The gradient of {name} has {kind} {found}, not {wanted}.")


def check_undefined_tangents(problem: Problem) -> None:
    """Raises unless an input without a tangent counts as one whose tangent is zero."""
    point = problem.point
    inputs = [x.detach() for x in point.inputs]
    for index, name in enumerate(point.input_names):
        tangents = [problem.draws.like(x) for x in inputs]
        zero, missing = (
            jvp(point.function, inputs, [*tangents[:index], own, *tangents[index + 1 :]])
            for own in (torch.zeros_like(tangents[index]), None)
        )
        for output, a, b in zip(point.output_names, zero, missing, strict=True):
            if a is not None and b is not None and not torch.allclose(a, b):
                raise problem.options.mismatch(
                    f"The tangent of {output} changes when that of {name} is undefined instead of zero."
                )


def check_batched_cotangents(problem: Problem) -> None:
    inputs = problem.point.inputs
    for output, name in zip(problem.point.outputs, problem.point.output_names, strict=True):

        def reverse(cotangent: Tensor, output: Tensor = output) -> Tensors:
            found = torch.autograd.grad(output, inputs, cotangent, retain_graph=True, allow_unused=True)
            return or_zeros(found, inputs)

        if output.requires_grad:
            _check_batched(problem, reverse, output, f"the backward of {name}", "check_batched_grad")


def check_batched_tangents(problem: Problem) -> None:
    point = problem.point
    inputs = [x.detach() for x in point.inputs]
    for index, name in enumerate(point.input_names):

        def forward(tangent: Tensor, index: int = index) -> Tensors:
            tangents = [tangent if i == index else None for i in range(len(inputs))]
            return or_zeros(jvp(point.function, inputs, tangents), point.outputs)

        if point.outputs:
            _check_batched(problem, forward, inputs[index], f"the jvp in {name}", "check_batched_forward_grad")


def or_zeros(derivatives: Gradients, tensors: Sequence[Tensor]) -> Tensors:
    return tuple(
        torch.zeros(like.shape, dtype=like.dtype, device=like.device) if found is None else found
        for found, like in zip(derivatives, tensors, strict=True)
    )


def _check_batched(problem: Problem, linear: Callable[[Tensor], Tensors], like: Tensor, what: str, option: str) -> None:
    pair = [problem.draws.like(like) for _ in range(2)]
    batch = torch.stack(pair)
    looped = [torch.stack(results) for results in zip(*map(linear, pair), strict=True)]
    advice = f"Make it work under vmap, or pass {option}=False."
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            batched = legacy_vmap(linear, batch)
    except RuntimeError as error:
        raise problem.options.mismatch(f"Computing batched gradients, {what} raised: {error}\n{advice}") from error
    if not all(torch.allclose(dense(a), dense(b)) for a, b in zip(batched, looped, strict=True)):
        raise problem.options.mismatch(f"Computing batched gradients, {what} differs from a loop. {advice}")
