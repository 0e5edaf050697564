"""Compares a derivative in a short format with the same derivative in float64, which has been checked."""

from dataclasses import replace

import torch
from torch import Tensor

from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.differences.layout import descend, largest, only
from gradaudit.check.differences.options import HALF, SINGLE, Precision, precision_of
from gradaudit.check.differences.problem import Point, Problem, cancellation
from gradaudit.check.judges.judge import mismatch
from gradaudit.check.methods.engine import analytic_for

_NEIGHBOURS = 8


def working_precision(point: Point) -> Precision:
    """Gives the precision that kernels may use: cuDNN can compute float32 in TF32, which has float16's digits."""
    precision = precision_of(point.inputs + point.outputs)
    return HALF if precision is SINGLE and any(t.is_cuda for t in point.inputs) else precision


def same_function(short: Point, double: Point) -> bool:
    """Whether widening left the outputs as they were. It changes the draws of some random ops."""
    if [o.shape for o in short.outputs] != [o.shape for o in double.outputs]:
        return False
    drift = 8 * working_precision(short).drift
    return all(
        a.numel() == 0 or bool((a - b).abs().max() <= drift * b.abs().max().clamp(min=1))
        for a, b in zip(short.outputs, double.outputs, strict=True)
    )


def compare_with_double(short: Analytic, double: Analytic) -> None:
    problem, source = short.problem, short.source
    options, drift = problem.options, working_precision(problem.point).drift
    weights = [problem.draws.weights(source.size) for _ in range(3)]
    weights[2] = (weights[2] > 0).double()
    doubts: list[int] = []
    for drawn in weights:
        vector = source.flatten(source.split(drawn))  # rounded, so that both sides get the same numbers
        found, wanted = short.apply(vector, source.whole), double.apply(vector, source.whole)
        sizes = wanted.abs()
        for span in filter(None, short.target.spans):
            part = sizes[span.start : span.stop]
            part += part.square().mean().sqrt()
        gap = (found - wanted).abs()
        # A derivative that is zero comes out as what rounding leaves of the others.
        residue = options.precision.margin * options.precision.unit * largest(wanted)
        excess = (gap / (drift * sizes + residue + options.atol)).nan_to_num(torch.inf)
        excess[doubts] = 0  # one ill-conditioned value must not shield the others
        index = int(excess.argmax())
        if excess[index] <= 1:
            continue
        doubts.append(index)
        floor = cancellation(problem) + 2 * drift * largest(wanted).item()
        if excess[index] > 2 and gap[index] > floor and _persists(short, double, vector, index):
            raise _witness(short, double, vector, index)
    if doubts:
        raise options.inconclusive(
            f"The derivative is right in float64, but its value for {short.target.place(doubts[0])} is off in "
            "the given dtypes, by an amount that rounding or overflow could explain. Check at another point."
        )


def _persists(short: Analytic, double: Analytic, vector: Tensor, index: int) -> bool:
    """Whether the error stays when the inputs move by a few roundings. One that rounding causes does not."""
    problem = short.problem
    scale = problem.position * (4 * working_precision(problem.point).unit)
    errors = []
    directions = [problem.draws.weights(problem.columns.size) for _ in range(_NEIGHBOURS)]
    for direction in (problem.columns.zeros(), *directions):
        move = scale * direction
        # A probability must stay one: on a GPU, a kernel's refusal is fatal.
        leaves = (problem.position.abs() <= 1) & ((problem.position + move).abs() > 1)
        moved = problem.columns.flatten(problem.columns.split(problem.position + move.where(~leaves, -move)))
        try:
            found, wanted = (
                _moved_to(side.problem, moved).apply(vector, short.source.whole) for side in (short, double)
            )
        except (RuntimeError, ValueError):  # the point is at the edge of the function's domain
            return False
        errors.append(found[index] - wanted[index])
    return bool(largest(torch.stack(errors) - errors[0]) < errors[0].abs() / 4)


def _moved_to(problem: Problem, position: Tensor) -> Analytic:
    inputs = tuple(tensor.detach().requires_grad_() for tensor in problem.columns.split(position))
    point = replace(problem.point, inputs=inputs, outputs=problem.point.function(*inputs))
    return analytic_for(Problem(point, problem.options))


def _witness(short: Analytic, double: Analytic, vector: Tensor, index: int) -> Exception:
    def score(indices: Tensor) -> Tensor:
        weights, span = only(vector, indices), range(int(indices[0]), int(indices[-1]) + 1)
        return (short.apply(weights, span)[index] - double.apply(weights, span)[index]).abs()

    element = short.source.element(descend(short.source.indices(short.source.whole), score))
    pairs = {c: (short.line(c)[index].item(), double.line(c)[index].item()) for c in element}
    coordinate = max(pairs, key=lambda c: abs(pairs[c][0] - pairs[c][1]))
    column, row = (coordinate, index) if short.source is short.problem.columns else (index, coordinate)
    return mismatch(short.problem, column, row, *pairs[coordinate])
