"""Adds its causes to a mismatch."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from gradaudit.check.causes import excuses
from gradaudit.check.causes.blame import blame
from gradaudit.check.causes.discrepancy import Discrepancy
from gradaudit.check.causes.nans import maker_of_nan
from gradaudit.check.causes.patterns import Patterns
from gradaudit.check.causes.stairs import staircase
from gradaudit.check.causes.symmetry import broken_symmetry
from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.differences.secant import reach
from gradaudit.check.errors import Explanation, GradientMismatch, Topic, with_causes

_Found = TypeVar("_Found")


def attempt(search: Callable[[], _Found]) -> _Found | None:
    """Runs a search for a cause. The function may not bear its calls, and that must not hide the failure."""
    try:
        return search()
    except Exception:
        return None


def explained(
    error: GradientMismatch, analytic: Analytic, discrepancy: Discrepancy, truth: Analytic | None = None
) -> GradientMismatch:
    """Says where the fault lies and what it looks like."""
    problem, causes = analytic.problem, list[Explanation]()
    if truth is None and (stairs := attempt(lambda: staircase(analytic, discrepancy))):
        return with_causes(error, stairs)
    if analytic.is_reverse:
        blamed = partial(blame, problem, discrepancy)
        causes = attempt(partial(blamed, lift=True)) or attempt(partial(blamed, lift=False)) or []
    if pattern := attempt(lambda: Patterns(analytic, truth, discrepancy).find()):
        causes.append(Explanation(Topic.PATTERN, pattern))
    return with_causes(error, *causes)


def explained_entry(error: GradientMismatch, analytic: Analytic) -> GradientMismatch:
    """Explains a witness against finite differences, for which the gradient may not be to blame."""
    problem, witness = analytic.problem, error.witness
    if error.causes:
        return error
    with problem.allowing(math.inf):
        if state := attempt(lambda: excuses.kept_state(problem)):
            return with_causes(error, state)
        if witness is None:
            return error
        column, row = problem.columns.coordinate(witness.input), problem.rows.coordinate(witness.output)
        index, gap = problem.columns.owner(column), witness.analytic - witness.numeric
        if math.isnan(witness.analytic) and analytic.is_reverse:
            return with_causes(error, *attempt(lambda: maker_of_nan(problem, problem.rows.unit(row), index)) or ())
        excuse = attempt(lambda: broken_symmetry(analytic, index) or excuses.noise(analytic, row, abs(gap)))
        if excuse:
            return with_causes(error, excuse)
        size = problem.precision.stride * (reach(problem)[column].item() or 1.0)
        discrepancy = Discrepancy(index, size * problem.columns.unit(column), problem.rows.unit(row), size * gap)
        error = explained(error, analytic, discrepancy)
        if not error.is_about(Topic.PATTERN, Topic.DETACH) and (
            early := attempt(lambda: excuses.stops_early(analytic))
        ):
            return with_causes(error, early)
        return error
