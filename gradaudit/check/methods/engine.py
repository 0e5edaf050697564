"""The first-order check. Every order and mode is this check on some function."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import torch

from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.derivatives.forward import Forward
from gradaudit.check.derivatives.reverse import Reverse
from gradaudit.check.differences.directions import Directions
from gradaudit.check.differences.draws import HEAVIEST, LIGHTEST
from gradaudit.check.differences.layout import Layout
from gradaudit.check.differences.problem import OutOfCalls, Problem
from gradaudit.check.judges.judge import Judge
from gradaudit.check.methods.diagonal import diagonal_cost, settle_if_diagonal
from gradaudit.check.methods.entries import compare_entries
from gradaudit.check.methods.probe import Probe
from gradaudit.check.methods.rows import settle_rows

Method = Literal["empty", "probe", "search", "diagonal", "entries", "sums", "reference"]

_CHEAP = 100  # calls: comparing every entry then beats refining a probe
_MODEST = 150  # calls: a block-diagonal comparison then beats it too


def analytic_for(problem: Problem) -> Analytic:
    return Reverse(problem) if problem.options.modes[-1] == "rev" else Forward(problem)


def check_jacobian(analytic: Analytic, judge: Judge) -> Method:
    """Raises unless every entry is within the tolerance. Returns the costliest method that it needed."""
    problem = analytic.problem
    analytic.begin()
    if problem.is_tiny:
        compare_entries(analytic, judge, problem.columns.whole, problem.rows.indices())
        method: Method = "entries"
    else:
        method = _settle(analytic, judge)
        if method != "entries" and (unmoved := judge.unmoved_columns()):
            method = _finish(analytic, judge, _whole_elements(problem.columns, unmoved))
    judge.conclude()
    return method


def largest_hidden_error(analytic: Analytic) -> float:
    """Bounds a single entry's error by one more residual. A light cotangent and noise could each have shrunk it."""
    problem = analytic.problem
    direction = problem.random_direction()
    slope = problem.measure(direction, problem.options.eps / HEAVIEST, problem.columns.whole).slope
    return 2 / LIGHTEST * analytic.project().residual([direction], [slope])


def _settle(analytic: Analytic, judge: Judge) -> Method:
    problem = analytic.problem
    columns = problem.columns
    cost = analytic.cost(columns.size, problem.rows.size)
    probe = Probe(analytic, judge)
    # A probe cannot vouch for atol=0, except that nothing moves at all.
    constant = not problem.point.live
    if (problem.options.atol > 0 or constant) and probe.passes():
        return _check_singles(analytic, judge, probe.directions, "probe")
    judge.probe_failed()
    pending = [index for index, span in enumerate(columns.spans) if span]
    if cost > min(_CHEAP, judge.spare_calls):
        # Shortcuts may cost as much as the entries would, but must leave the calls for those.
        left_over = judge.spare_calls - cost
        allowed, method = min(cost, left_over if left_over >= 0 else judge.spare_calls), None
        with suppress(OutOfCalls), problem.allowing(allowed):
            method = _take_shortcuts(analytic, judge, probe, pending, cost)
        if method:
            return _check_singles(analytic, judge, probe.directions, method)
    return _finish(analytic, judge, [column for index in pending for column in columns.spans[index]])


def _take_shortcuts(analytic: Analytic, judge: Judge, probe: Probe, pending: list[int], cost: int) -> Method | None:
    """Tries the diagonal method and the refined probe. Takes the inputs that the first settles out of `pending`."""
    problem, columns = analytic.problem, analytic.problem.columns
    diagonal = sum(diagonal_cost(analytic, index) for index in pending)
    # The cheapest way goes first: a modest diagonal, the probe, any diagonal, and the probe at any cost.
    modest = (_MODEST, _MODEST) if diagonal <= _MODEST else (0, diagonal)
    for for_diagonal, for_probe in (modest, (cost, cost)):
        spare = min(for_diagonal, cost / 2, max(_MODEST, judge.spare_calls))
        left = [index for index in pending if not settle_if_diagonal(analytic, judge, index, spare)]
        if not left:
            return "diagonal"
        if left != pending:
            pending[:] = left
            probe = Probe(analytic, judge, torch.cat([columns.indices(columns.spans[index]) for index in left]))
        if problem.options.atol > 0 and probe.refine(min(for_probe, cost / 2, judge.spare_calls)):
            return "search" if probe.searched else "probe"
    probe.sample_aside()
    return None


def _check_singles(analytic: Analytic, judge: Judge, directions: Directions, method: Method) -> Method:
    problem = analytic.problem
    singles = analytic.singles(directions.slopes(1)[0])
    if singles.columns:
        compare_entries(analytic, judge, _whole_elements(problem.columns, singles.columns), problem.rows.indices())
    if singles.rows:
        rows = torch.tensor(_whole_elements(problem.rows, singles.rows), device=problem.rows.device)
        if len(left := settle_rows(analytic, judge, rows, directions, columns=None)):
            judge.admit(analytic.cost(len(left), len(rows)), len(left) * len(rows))
            compare_entries(analytic, judge, left.tolist(), rows)
    return method


def _whole_elements(layout: Layout, coordinates: Sequence[int]) -> list[int]:
    return sorted({part for coordinate in coordinates for part in layout.element(coordinate)})


def _finish(analytic: Analytic, judge: Judge, columns: Sequence[int]) -> Method:
    rows = analytic.problem.rows
    judge.admit(analytic.cost(len(columns), rows.size), len(columns) * rows.size)
    compare_entries(analytic, judge, columns, rows.indices())
    return "entries"
