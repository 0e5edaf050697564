"""The shapes of a backward that differs from its forward's derivative on purpose, or may.

Each function is given a call, as a rule in one input. It gives a note if it measures its shape, and else "".
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradaudit.check import GradientMismatch, Inconclusive
from gradaudit.cover.worker.rerun import Rerun, nearby, noise
from gradaudit.tensors.structure import Structure

_NUDGES = 12  # entries that are moved, at each of two points
_MOST_MOVING = 1 / 8  # of them, in a forward that counts as flat: a quantiser's scale follows its largest entry
_SEEDS = 48
_METRIC_PROBES = 12
_SLACK = 0.01  # of an approximation
_SOLVERS_SLACK = 0.1
_LEAST_TESTS = 8  # of values, in a forward that counts as iterating
_TINY = 2.0**-32  # a factor that scales exactly
_UNIT_RUNS = (4, 3, 2)  # quaternions, directions and plane rotations


def unread_input(rerun: Rerun) -> str:
    """Finds a forward that no value of the input changes, though it gets a gradient. Rounding changes somewhere."""
    (x,) = rerun.inputs
    others = (scale * noise(x, 0) for scale in (1, -1, 1e4, -1e4))
    if rerun.gradients[0].any() and all(map(rerun.gives_the_same, others)):
        return (
            f"The forward does not read {rerun.name}, and the backward gives it a gradient. "
            "Another argument may hold a copy or a result of it, which a replay cannot move."
        )
    return ""


def flat_forward(rerun: Rerun) -> str:
    """Finds a forward that is flat. Looks at the mirrored values too, since a ReLU is flat on one side."""
    (x,) = rerun.inputs
    changes: list[bool] = []
    for point in (nearby(x), -nearby(x)):
        with suppress(Exception):  # outside the domain
            changes += _changes(rerun.at(point))
        if sum(changes) > 2 * _NUDGES * _MOST_MOVING:
            break
    if changes and sum(changes) <= len(changes) * _MOST_MOVING:
        return f"The forward is flat in {rerun.name}, and the backward is not."
    return ""


def _changes(rerun: Rerun) -> list[bool]:
    """Tells, of some entries that get a gradient, whether moving one changes any output."""
    (x,), (gradient,) = rerun.inputs, rerun.gradients
    places = gradient.flatten().nonzero().flatten()
    if not len(places) or not all(y.isfinite().all() for y in rerun.outputs):
        return []
    found = []
    for pick in torch.randint(len(places), [_NUDGES], generator=torch.Generator().manual_seed(0)):
        moved = x.flatten().clone()
        moved[places[pick]] += _step(x) * max(moved[places[pick]].abs(), x.abs().mean())
        found.append(not rerun.gives_the_same(moved.view(x.shape)))
    return found


def _step(x: Tensor) -> float:
    """Gives a relative step that a forward sees, even if it goes through float32."""
    return {torch.float32: 1e-3, torch.float16: 2**-8, torch.bfloat16: 2**-6}.get(x.dtype, 1e-4)


def identity_forward(rerun: Rerun) -> str:
    """Finds a forward that is the identity. Looks at far larger values too, which a clamp would change."""
    (x,) = rerun.inputs
    far = 100 * noise(x, 0)
    for y, far_y, cotangent in zip(rerun.outputs, rerun.run(far), rerun.cotangents, strict=True):
        if torch.equal(y, x) and torch.equal(far_y, far):
            if torch.equal(gradient := rerun.gradients[0], cotangent):
                return ""
            factor = (gradient * cotangent.conj()).sum().real / cotangent.abs().square().sum()
            if not torch.allclose(gradient, factor * cotangent, rtol=1e-2):
                return "The forward is the identity, and the backward alters the gradient."
            if not gradient.any():
                return "The forward is the identity, and the backward stops the gradient."
            what = "reverses the gradient, multiplying it" if factor < 0 else "scales the gradient"
            return f"The forward is the identity, and the backward {what} by {factor:.3g}."
    return ""


def tangent_space(rerun: Rerun) -> str:
    """Finds a gradient with fewer coordinates than the point, padded with a zero, as libraries of rotations give."""
    (x,), (gradient,) = rerun.inputs, rerun.gradients
    if _lies_on_a_sphere(x) and gradient.any() and not gradient[..., -1].any():
        return f"Part of {rerun.name} has unit norm and its gradient ends in a zero, so it may lie in a tangent space."
    for index, y in enumerate(rerun.outputs):
        if _lies_on_a_sphere(y) and gradient.any():
            cotangents = [torch.zeros_like(output) for output in rerun.outputs]
            cotangents[index][..., -1] = 1
            if not rerun.pulled(cotangents)[0].any():
                return (
                    "Part of the output has unit norm and the backward never reads the last coordinate, "
                    "so gradients may lie in a tangent space."
                )
    return ""


def _lies_on_a_sphere(x: Tensor) -> bool:
    """Whether the same few neighbouring coordinates have unit norm in every short row. Tests round them."""
    if not (x.ndim and x.numel() and x.shape[-1] <= 16):
        return False
    rows = x.abs().square().reshape(-1, x.shape[-1])
    sums = (rows.unfold(1, run, 1).sum(-1) for run in _UNIT_RUNS if run <= rows.shape[1])
    return any(((total - 1).abs() < 1e-3).all(0).any() for total in sums)


def straight_through(rerun: Rerun) -> str:
    """Finds a backward that is right where the output moves, and elsewhere hands on or stops the cotangent."""
    (x,), (gradient,) = rerun.inputs, rerun.gradients
    if len(rerun.outputs) != 1 or rerun.outputs[0].shape != x.shape:
        return ""
    (y,), (cotangent,) = rerun.outputs, rerun.cotangents
    flat = rerun.run(x + _step(x) * (x.abs() + x.abs().mean() + 1e-3) * noise(x, 0).sgn())[0] == y
    handed_on = ((gradient == cotangent) | (gradient == 0))[flat].all() and gradient[flat].any()
    moving = replace(rerun, after=lambda outputs: [outputs[0].masked_fill(flat, 0)])
    if handed_on and not isinstance(moving.check(), GradientMismatch):
        return (
            f"Where the forward is flat in {rerun.name}, the backward hands the gradient on. "
            "That is a straight-through estimator, or a missing mask."
        )
    return ""


def binary_input(rerun: Rerun) -> str:
    """Finds a forward that jumps at an input of only 0 and 1. Any gradient for spikes or a mask is a choice."""
    (x,) = rerun.inputs
    if not ((x == 0) | (x == 1)).all() or not rerun.gradients[0].any():
        return ""
    jumps = [_distance(rerun.run(x + step * (1 - 2 * x)), rerun.outputs) for step in (1e-2, 1e-5)]
    if jumps[1] > jumps[0] / 2:
        return f"{rerun.name} holds only 0 and 1, and the forward jumps there, so any gradient is a choice."
    return ""


def _distance(first: list[Tensor], second: list[Tensor]) -> float:
    return sum((a - b).abs().sum().item() for a, b in zip(first, second, strict=True))


def added_penalty(rerun: Rerun) -> str:
    """Finds a backward that adds the gradient of a regulariser, which shows for a cotangent of zero."""
    (extra,) = rerun.pulled([torch.zeros_like(y) for y in rerun.outputs])
    without = partial(_hooked, lambda gradient: gradient - extra)
    if (extra != extra.flatten()[0]).any() and replace(rerun, before=without).check() is None:
        return "The backward adds a term that does not depend on the incoming gradient, and is right apart from that."
    return ""


def _hooked(change: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Gives a copy whose gradient is changed on its way back."""
    if (x := x.clone()).requires_grad:
        x.register_hook(lambda gradient: None if gradient is None else change(gradient))
    return x


def zeros_for_none(rerun: Rerun) -> str:
    snapshot = rerun.snapshot
    if rerun.chosen[0] not in snapshot.differentiated and len(snapshot.inputs) > 1 and not rerun.gradients[0].any():
        return f"The backward gives zeros for {rerun.name}, which no test differentiates. They may stand for None."
    return ""


def ignored_outputs(rerun: Rerun) -> str:
    def is_heeded(index: int) -> bool:
        alone = [cotangent * (place == index) for place, cotangent in enumerate(rerun.cotangents)]
        return bool(rerun.pulled(alone)[0].any())

    heeded = list(filter(is_heeded, range(len(rerun.outputs))))
    if 0 < len(heeded) < len(rerun.outputs) and not replace(rerun, after=lambda ys: [ys[i] for i in heeded]).check():
        return (
            "The backward ignores the gradient of one of its outputs, and is right for the rest. "
            "If that output is only a by-product, pass it to ctx.mark_non_differentiable."
        )
    return ""


def free_rotation(rerun: Rerun) -> str:
    """Finds a gradient that is right but for a rotation, up to which a matrix's root or basis is defined."""
    squared = replace(rerun, after=lambda outputs: [y @ y.mH if y.ndim > 1 else y for y in outputs])
    if (
        any(y.ndim > 1 and y.shape[-1] > 1 for y in rerun.outputs)
        and squared.gradients[0].any()
        and not squared.check()
    ):
        return "The gradient is right only for losses that do not change when the output's columns are rotated."
    return ""


def random_estimate(rerun: Rerun) -> str:
    """Finds a gradient that draws random numbers and has no clear bias. It need be right only on average."""
    (x,) = rerun.inputs
    again = rerun.pulled(rerun.cotangents, seed=1)[0]
    repeats = torch.equal(again, rerun.gradients[0]) and rerun.gives_the_same(seed=1)
    if repeats or not again.any() or not again.isfinite().all():
        return ""
    direction = torch.stack([rerun.pulled(rerun.cotangents, seed)[0] for seed in range(2, 10)]).mean(0)
    step = direction * _step(x) * x.abs().max() / direction.abs().max()
    analytic, numeric = torch.zeros(2, _SEEDS, dtype=torch.float64)
    for seed in range(_SEEDS):
        analytic[seed] = _dot(rerun.pulled(rerun.cotangents, seed + 10), [step])
        ahead, behind = (_dot(rerun.run(x + sign * step, seed=seed + 10), rerun.cotangents) for sign in (1, -1))
        numeric[seed] = (ahead - behind) / 2
    gaps = analytic - numeric
    if gaps.mean().abs() > max(6 * gaps.std() / _SEEDS**0.5, 0.05 * numeric.mean().abs()):
        return ""
    return "The gradient is a random estimate. It differs for one seed, and shows no clear bias over many."


def _dot(first: list[Tensor], second: list[Tensor]) -> float:
    return sum((a * b.conj()).sum().real.item() for a, b in zip(first, second, strict=True))


def approximation(rerun: Rerun) -> str:
    if _check_within(rerun, _SLACK, rerun.gradients) is None:
        return f"The gradient of {rerun.name} is off by under {_SLACK:.0%}, as a solver's tolerance or a series may be."
    return ""


def _check_within(rerun: Rerun, slack: float, gradients: list[Tensor]) -> Exception | None:
    largest = max(gradient.abs().max().item() for gradient in gradients)
    entry = largest / sum(y.numel() for y in rerun.outputs) ** 0.5
    return rerun.check(rtol=slack, atol=max(1e-5, slack * entry))


def unconverged_forward(rerun: Rerun) -> str:
    """Finds a forward that iterates until a test is met. The backward is that of the limit, which it stops short of."""
    with _ValueTests() as tests:
        rerun.run()
    if tests.count < _LEAST_TESTS:
        return ""
    # What is left of the iteration is as large for an input with little effect as for any other.
    whole = replace(rerun, chosen=tuple(sorted({*rerun.chosen, *rerun.snapshot.differentiated})))
    if isinstance(_check_within(rerun, _SOLVERS_SLACK, whole.gradients), Inconclusive | None):
        return (
            f"The forward branches on its values as a solver does, and the gradient of {rerun.name} "
            f"shows no difference over {_SOLVERS_SLACK:.0%} of the call's largest. It may stop short of converging."
        )
    return ""


class _ValueTests(TorchFunctionMode):
    """Counts how often Python reads a tensor's value."""

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func in (Tensor.__bool__, Tensor.__float__, Tensor.item)
        return func(*args, **kwargs or {})


def solver_tolerance(rerun: Rerun) -> str:
    """Finds a backward that is linear only to a tolerance, and shows no difference for one ordinary cotangent."""
    (gradient,), others = rerun.gradients, [noise(v, 1) for v in rerun.cotangents]
    tiny = rerun.pulled([_TINY * v for v in rerun.cotangents])[0] / _TINY
    rest = rerun.pulled([v + w for v, w in zip(rerun.cotangents, others, strict=True)])[0] - rerun.pulled(others)[0]
    lost, unadded = ((each - gradient).abs().max() / gradient.abs().max() for each in (tiny, rest))
    if not (lost > _SLACK or 1e3 * torch.finfo(gradient.dtype).eps < unadded <= _SLACK):
        return ""
    factors: list[Tensor] = []

    def set_aside(factor: Tensor | None) -> Tensor | None:
        if factor is None:
            return None
        factors.append(factor)
        return torch.ones_like(factor)

    def loss(outputs: list[Tensor]) -> list[Tensor]:
        terms = [(y * v.conj()).real.sum() for y, v in zip(outputs, rerun.cotangents, strict=True)]
        if (total := torch.stack(terms).sum()).requires_grad:
            total.register_hook(set_aside)
        return [total]

    # The backward only ever sees the one cotangent. The checker's factor is applied to its result.
    steady = replace(rerun, before=partial(_hooked, lambda found: found * factors[-1]), after=loss)
    error = steady.check(rtol=_SLACK, atol=max(1e-5, _SLACK * gradient.abs().max().item()))
    if error is None or isinstance(error, Inconclusive):
        return (
            "The backward loses tiny parts of the incoming gradient, as a solver's tolerance or a threshold makes it. "
            "Apart from that it shows no difference."
        )
    return ""


def natural_gradient(rerun: Rerun) -> str:
    """Finds a gradient under another metric, `M J^T u`: `J M J^T` is symmetric and positive. Takes all inputs.

    A wrong factor or a missing projection has that form too, but for each input alone. A metric couples them.
    So does a linear op that is undone where it should be transposed, which is a fault.
    The gradient itself has that form, with `M = I`, so both the coupling and the metric must stand clear of noise.
    """
    vectors = [[noise(y, 7 * seed + k) for k, y in enumerate(rerun.outputs)] for seed in range(_METRIC_PROBES)]
    pulls = list(map(rerun.pulled, vectors))

    def form(moving: Collection[int]) -> Tensor:
        rows = []
        for pull in pulls:
            step = 1e-6 * min(x.abs().max() / g.abs().max() for x, g in zip(rerun.inputs, pull, strict=True) if x.any())
            pairs = list(enumerate(zip(rerun.inputs, pull, strict=True)))
            ahead, behind = (rerun.run(*(x + s * g * (i in moving) for i, (x, g) in pairs)) for s in (step, -step))
            rows.append([(_dot(ahead, v) - _dot(behind, v)) / float(step) for v in vectors])
        return torch.tensor(rows, dtype=torch.float64)

    everything = range(len(rerun.inputs))
    doubled = rerun.run(*(2 * x for x in rerun.inputs))
    if all(torch.allclose(a, 2 * b) for a, b in zip(doubled, rerun.outputs, strict=True)):
        return ""
    whole = form(everything)

    def gap(first: Tensor, second: Tensor) -> float:
        return ((first - second).abs().max() / whole.abs().max()).item()

    plain = torch.tensor([[2 * _dot(a, b) for b in pulls] for a in pulls], dtype=torch.float64)  # for `M = I`
    is_metric = gap(whole, whole.T) <= 1e-4 and (whole.diagonal() > 0).all() and gap(whole, plain) > _SLACK
    if is_metric and any(gap(alone := form([i]), alone.T) > 1e-3 for i in everything):
        return "The backward gives the gradient under another metric, as a natural gradient does."
    return ""


def may_be_transposed(rerun: Rerun, structure: Structure) -> bool:
    """Whether a gradient that is right along symmetric steps may hide a missing transpose.

    It cannot if it is symmetric itself, or if the forward reads one triangle or refuses any other matrix.
    """
    (x,) = rerun.inputs
    if structure.pattern not in ("symmetric", "positive definite") or Structure("symmetric").holds(rerun.gradients[0]):
        return False
    step = _step(x) * x.abs().max() * noise(x, 0)
    try:
        return not any(rerun.gives_the_same(x + half) for half in (step.triu(1), step.tril(-1)))
    except Exception:
        return False


SURROGATES = (identity_forward, flat_forward)
EXCUSES = (
    zeros_for_none,
    straight_through,
    added_penalty,
    random_estimate,
    approximation,
    solver_tolerance,
    unconverged_forward,
)
# These hand the backward other cotangents, which would cure a fault that lies in their layout.
EXCUSES_OF_VALUES = (ignored_outputs, free_rotation)
