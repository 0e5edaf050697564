"""Full mode's comparison of entries, a tile at a time."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.differences.layout import Layout
from gradaudit.check.judges.judge import Judge

_SMALL = 1024  # entries
_FEW = 4  # columns


def compare_entries(analytic: Analytic, judge: Judge, columns: Sequence[int], rows: Tensor) -> None:
    """Compares these columns and rows, both of which hold whole complex elements in order."""
    problem = analytic.problem
    if len(columns) * len(rows) <= _SMALL:
        block = None
        # Most faults show in the first few columns, so those are judged before the rest are measured.
        for some in _chunks(columns, len(columns) if problem.is_tiny else _FEW, problem.columns):
            numeric = _numeric(judge, columns[some], rows)
            if block is None:
                block = analytic.block(columns, rows)
            judge.compare(columns[some], rows, block[some], numeric)
        return
    width, height = analytic.tile(len(columns), len(rows))
    lines = list(_chunks(rows.tolist(), height, problem.rows))
    for some in _chunks(columns, width, problem.columns):
        chunk = columns[some]
        numeric = _numeric(judge, chunk, rows)
        for part in lines:
            judge.compare(chunk, rows[part], analytic.block(chunk, rows[part]), numeric[:, part])
        del numeric


def _numeric(judge: Judge, columns: Sequence[int], rows: Tensor) -> Tensor:
    """Measures these columns, one in each row of the result."""
    problem = judge.problem
    block, unit = problem.rows.zeros(len(columns), len(rows)), problem.columns.zeros()
    for line, column in zip(block.unbind(), columns, strict=True):
        one = unit[column].fill_(1)
        slope = judge.numeric(unit, judge.step_for(column), range(column, column + 1))
        line.copy_(slope if len(rows) == len(slope) else slope[rows])
        one.zero_()
    return block


def _chunks(coordinates: Sequence[int], size: int, layout: Layout) -> Iterator[slice]:
    """Gives slices of about this size that do not cut a complex element in two."""
    start = 0
    while start < len(coordinates):
        stop = min(start + size, len(coordinates))
        stop += layout.element(coordinates[stop - 1]).stop - 1 - coordinates[stop - 1]
        yield slice(start, stop)
        start = stop
