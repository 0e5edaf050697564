"""The first-order check. Every order and mode is this check on some function."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Literal

from gradaudit.check.analytic import Analytic
from gradaudit.check.diagonal import settle_if_diagonal
from gradaudit.check.forward import Forward
from gradaudit.check.layout import Layout
from gradaudit.check.problem import Problem
from gradaudit.check.referee import Referee
from gradaudit.check.reverse import Reverse
from gradaudit.check.search import Search

Method = Literal["empty", "probe", "search", "diagonal", "entries"]

LONG = 10.0  # seconds: a longer comparison is announced
_SMALL = 1024  # entries
_FEW = 4  # columns
_log = logging.getLogger("gradaudit")


def analytic_for(problem: Problem) -> Analytic:
    return Reverse(problem) if problem.options.modes[-1] == "rev" else Forward(problem)


def check_jacobian(analytic: Analytic) -> Method:
    """Raises unless every entry is within the tolerance. Returns the costliest method that it needed."""
    referee = Referee(analytic)
    method = _settle(analytic, referee)
    problem = analytic.problem
    if problem.wide_steps and not problem.is_tiny:  # the probe's step does not move these inputs
        elements = map(problem.columns.element, problem.wide_steps)
        method = _finish(analytic, referee, list(set(elements)))
    referee.conclude()
    return method


def _settle(analytic: Analytic, referee: Referee) -> Method:
    problem = analytic.problem
    columns = problem.columns
    if problem.is_tiny:
        _compare_entries(analytic, referee, columns.whole)
        return "entries"
    pending, search = [columns.whole], None
    # A probe cannot vouch for atol=0, except that nothing moves at all.
    if problem.options.atol > 0 or not any(output.requires_grad for output in problem.point.outputs):
        search = Search(analytic, referee)
        pending = search.run(pending, descents=3)
        if not pending:
            return "search" if search.descents else "probe"
    method: Method = "search"
    for index in sorted({index for span in pending for index in columns.touched(span)}):
        if settle_if_diagonal(analytic, referee, index):
            method, pending = "diagonal", _without(pending, columns.spans[index])
    if search is not None and search.descents:
        pending = search.run(pending, descents=math.inf)
    return _finish(analytic, referee, pending) if pending else method


def _finish(analytic: Analytic, referee: Referee, pending: list[range]) -> Method:
    remaining = sorted(column for span in pending for column in span)
    _announce(analytic, referee, len(remaining))
    _compare_entries(analytic, referee, remaining)
    return "entries"


def _without(spans: list[range], done: range) -> list[range]:
    before = (range(span.start, min(span.stop, done.start)) for span in spans)
    after = (range(max(span.start, done.stop), span.stop) for span in spans)
    return [span for span in (*before, *after) if span]


def _announce(analytic: Analytic, referee: Referee, columns: int) -> None:
    problem = analytic.problem
    calls = analytic.cost(columns)
    seconds, in_time = problem.forecast(calls)
    exceeded = "max_calls" if calls > problem.options.max_calls else "" if in_time else "time_limit"
    if not exceeded and seconds <= LONG:
        return
    referee.conclude()
    news = (
        f"Probing could not settle the check, and comparing {columns * problem.rows.size:,} entries "
        f"one by one takes {calls:,} calls, about {seconds:,.1f} s."
    )
    if exceeded:
        raise problem.options.inconclusive(f"{news} Raise {exceeded}, or use smaller inputs.")
    _log.warning(news)


def _compare_entries(analytic: Analytic, referee: Referee, columns: Sequence[int]) -> None:
    """Full mode's comparison, a tile at a time."""
    problem = analytic.problem
    if len(columns) * problem.rows.size <= _SMALL:
        rows, block = problem.rows.whole, None
        # Most faults show in the first few columns, so those are judged before the rest are measured.
        for some in _chunks(columns, len(columns) if problem.is_tiny else _FEW, problem.columns):
            numeric = problem.numeric(columns[some])
            if block is None:
                block = analytic.block(columns, rows)
            referee.compare(columns[some], rows, block if problem.is_tiny else block[some], numeric)
        return
    width, height = analytic.tile(len(columns))
    for some in _chunks(columns, width, problem.columns):
        chunk = columns[some]
        numeric = problem.numeric(chunk)
        for lines in _chunks(problem.rows.whole, height, problem.rows):
            rows = problem.rows.whole[lines]
            referee.compare(chunk, rows, analytic.block(chunk, rows), numeric[:, lines])
        del numeric


def _chunks(coordinates: Sequence[int], size: int, layout: Layout) -> Iterator[slice]:
    """Slices of about this size that do not cut a complex element in two."""
    start = 0
    while start < len(coordinates):
        stop = min(start + size, len(coordinates))
        stop += layout.element(coordinates[stop - 1]).stop - 1 - coordinates[stop - 1]
        yield slice(start, stop)
        start = stop
