"""Whether a pass means anything: rounding can swallow a step, and a coarse tolerance a whole derivative."""

import torch

from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.differences.layout import largest
from gradaudit.check.differences.problem import Problem


def resolving_step(problem: Problem) -> float | None:
    """Finds the least step, from eps up, that shows in the outputs. A lost step would approve a zero gradient."""
    options, precision = problem.options, problem.options.precision
    step = options.eps
    rounding = problem.value.abs() * (precision.unit / 2)
    if largest(rounding).item() <= step * max(options.atol, precision.atol):
        return step
    directions = [problem.draws.weights(problem.columns.size) for _ in range(2)]
    widest = min(precision.widest * max(1, largest(problem.position).item()), problem.room(problem.columns.whole))
    while step <= widest:
        slopes = torch.stack([problem.measure(u, step / 2, problem.columns.whole).slope for u in directions])
        if not (rounding > step * (precision.atol + precision.rtol * slopes.abs().amax(0))).any():
            return step
        step *= precision.ratio
    return None


def is_off_as_a_whole(analytic: Analytic) -> bool:
    """Whether sums of many entries show a gross error, as they can where a short format's atol exceeds each entry."""
    problem = analytic.problem
    step = problem.options.eps / 2
    directions = [problem.draws.weights(problem.columns.size) for _ in range(4)]
    slopes = [problem.measure(u, step, problem.columns.whole).slope for u in directions]
    size = torch.stack(slopes).square().mean(0).sqrt()
    rounding = problem.options.precision.unit / step * (problem.value.abs() + size * problem.position.abs().mean())
    projection = analytic.project()
    projection.residual(directions, slopes)  # so that each direction meets as many cotangents
    residuals = sorted(projection.residual([u], [slope]) for u, slope in zip(directions, slopes, strict=True))
    return residuals[1] > 2 * projection.noise(size / 4 + rounding)
