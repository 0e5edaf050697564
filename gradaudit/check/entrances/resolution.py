"""Whether a pass means anything: rounding can swallow a step, in the outputs or inside the function."""

import torch

from gradaudit.check.differences.layout import largest
from gradaudit.check.differences.options import AFAR
from gradaudit.check.differences.problem import Problem
from gradaudit.check.errors import Witness

_TINY = 2**-34  # of an input: a move that float32 cannot hold


def resolving_step(problem: Problem) -> float | None:
    """Finds the least step, from eps up, that shows in the outputs. A lost step would approve a zero gradient."""
    options, precision = problem.options, problem.options.precision
    step = options.eps
    rounding = problem.value.abs() * (precision.unit / 2)
    if largest(rounding).item() <= step * max(options.atol, precision.atol):
        return step
    directions = [problem.random_direction() for _ in range(2)]
    widest = min(precision.widest * max(1, largest(problem.position).item()), problem.room(problem.columns.whole))
    while step <= widest:
        slopes = torch.stack([problem.measure(u, step / 2, problem.columns.whole).slope for u in directions])
        if not (rounding > step * (precision.atol + precision.rtol * slopes.abs().amax(0))).any():
            return step
        step *= precision.ratio
    return None


def takes_other_branch(short: Problem, double: Problem, witness: Witness) -> bool:
    """Whether the witness's output is another function in float64, as where an index is worked out in the dtype."""
    differs = short.value != double.value
    is_exact = 8 * differs.sum() < len(differs) or torch.equal(short.rows.rounded(double.value), double.value)
    if is_exact and differs[short.rows.coordinate(witness.output)]:
        return True  # a function that only selects has no rounding to blame
    return _is_own_slope(short, witness)


def _is_own_slope(problem: Problem, witness: Witness) -> bool:
    """Whether the function's own differences, at two steps, side with a derivative that float64 contradicts."""
    column, row = problem.columns.coordinate(witness.input), problem.rows.coordinate(witness.output)
    near, span = abs(witness.analytic - witness.numeric) / 8, range(column, column + 1)
    for roundings in (2, 4):
        step = roundings * problem.precision.unit * (abs(problem.position[column].item()) or 1)
        if step > problem.room(span) or problem.precision.unit * abs(problem.value[row].item()) > 4 * step * near:
            return False
        moves = (problem.visit(sign * step * problem.columns.unit(column), span) for sign in (1, -1))
        (ahead, after), (behind, before) = moves
        if not abs(((after - before)[row] / (ahead - behind)[column]).item() - witness.analytic) <= near:
            return False
    return True


def rounds_inside(problem: Problem) -> bool:
    """Whether a float64 function goes through float32, as `x.float()` makes it: tiny moves then get lost."""
    direction = problem.random_direction() * problem.position
    whole = problem.columns.whole
    fine, coarse = (
        problem.measure(direction, step, whole).slope for step in (_TINY, min(AFAR, problem.room(whole) / 2))
    )
    return bool(((fine - coarse).abs() > coarse.abs() / 100).sum() * 4 > (coarse != 0).sum())


def is_blind_to_double(problem: Problem) -> bool:
    """Whether a float64 function rounds all that it gets to float32. One that does not seldom costs a call."""
    if not torch.equal(problem.value.float().double(), problem.value):
        return False
    return torch.equal(problem.visit(problem.position * -_TINY, problem.columns.whole)[1], problem.value)
