"""Certifies a Jacobian from a few random directions.

Where plain differences are too poor for that, each output gets its own best step. Rows that are still too noisy
together are split into blocks, which hold less noise each, and the few worst are settled apart.
"""

import math

import torch
from torch import Tensor

from gradaudit.check.derivatives.analytic import Analytic, Projection
from gradaudit.check.differences.directions import Directions
from gradaudit.check.judges.judge import Judge
from gradaudit.check.methods.bounds import BOUNDS, LOOSEST, MOST_DIRECTIONS
from gradaudit.check.methods.entries import compare_entries
from gradaudit.check.methods.rows import settle_rows

_TARGET = 0.004  # of atol: error bars of this size together let two or three directions pass
_ASIDE = 2.0  # of atol: a row with a wider error bar would spoil any block
_EXPLAINED = 3  # error bars: a larger residual is not noise
_SPREAD = 1.5  # the residual that error bars of 1 together are expected to leave
_DIRECTION, _ROW = 10, 2  # about the calls for one more direction, and for a row that is set aside
_MOST_NOISIEST = 96
_STRIKES = 3  # suspects that may turn out right; after those, most rows are taken to be slightly off


class Probe:
    def __init__(self, analytic: Analytic, judge: Judge, columns: Tensor | None = None) -> None:
        self._analytic, self._judge, self._columns = analytic, judge, columns
        self._problem, self._atol = analytic.problem, analytic.problem.options.atol
        self.directions = Directions(self._problem, accept_kinks=judge.accepts_kinks, columns=columns)
        self.searched = False  # whether any row was looked at on its own
        self._blocks: list[Tensor] | None = None  # rows that are still to be certified together
        self._aside: list[Tensor] = []
        self._unprobed: list[tuple[Tensor, Tensor]] = []  # columns and rows that only their entries can settle
        self._at_jumps: list[tuple[Tensor, Tensor]] = []  # the same, but left until a search has had its chance
        self._strikes = 0

    def passes(self) -> bool:
        """Whether plain differences certify it."""
        return self._residual(self._analytic.project(), fewest=2) is None

    def refine(self, spare_calls: float) -> bool:
        """Whether better differences certify it. Stops, to be resumed, before work of more than the spare calls."""
        if self._blocks is None:
            self._begin()
        assert self._blocks is not None
        while self._blocks and self._strikes < _STRIKES and self._backlog() <= spare_calls:
            if not self._advance(self._blocks.pop(), spare_calls):
                return False
        if self._blocks or self._backlog() > spare_calls:
            return False
        if self._aside:
            self._settle(torch.cat(self._aside))
            self._aside = []
        self._unprobed += self._at_jumps
        self._at_jumps = []
        while self._unprobed and self._backlog() <= spare_calls:
            columns, rows = self._unprobed.pop()
            self._judge.admit(self._analytic.cost(len(columns), len(rows)), len(columns) * len(rows))
            compare_entries(self._analytic, self._judge, columns.tolist(), rows)
        return not self._unprobed

    def sample_aside(self) -> None:
        """Settles the first and last of the rows that were set aside, which shows a gross fault early."""
        if self._aside:
            self._settle(torch.cat(self._aside)[[0, -1]].unique())

    def _begin(self) -> None:
        layout, directions, whole = self._problem.rows, self.directions, self._analytic.project()
        rows = layout.indices()
        directions.refine(math.inf)  # a gross fault needs no wide steps
        slopes = directions.slopes(1)
        assert directions.error is not None
        if self._is_unexplained(whole.residual(directions.vectors[:1], slopes), whole.noise(directions.error)):
            rows = self._without_suspect(rows, whole)
        directions.refine(_TARGET * self._atol)
        directions.slopes(1)
        if (jumps := directions.jumps()) is not None:
            # At a tie, one of the inputs that move together can hide the others. Only entries vouch for such a row.
            inputs = self._problem.columns
            columns = inputs.indices() if self._columns is None else self._columns
            self._at_jumps = [(columns, layout.elements(jumps.nonzero()[:, 0]))]
        self._blocks = []
        self._queue(self._without_noisiest(rows))

    def _without_noisiest(self, rows: Tensor) -> Tensor:
        """Sets aside the rows that cost less on their own than the further directions that they would need."""
        assert self.directions.error is not None
        squares = (self.directions.error[rows] / self._atol).square_().clamp_(max=_ASIDE**2)
        worst, places = squares.topk(min(_MOST_NOISIEST, len(rows)))
        left = (squares.sum() - torch.cat([worst.new_zeros(1), worst.cumsum(0)])).tolist()
        costs = []
        for count, bound in BOUNDS.items():
            aside = next((n for n, noise in enumerate(left) if noise <= (bound / _SPREAD) ** 2), None)
            if aside is not None:
                costs.append((count * _DIRECTION + aside * _ROW, aside))
        if not (number := min(costs, default=(0, 0))[1]):
            return rows
        self._aside.append(rows[places[:number]])
        return rows[torch.ones_like(rows, dtype=torch.bool).index_fill_(0, places[:number], False)]

    def _queue(self, rows: Tensor) -> None:
        """Queues the rows as a block, without those that are too noisy."""
        assert self._blocks is not None and self.directions.error is not None
        noisy = ~(self.directions.error[rows] <= _ASIDE * self._atol)
        if len(rows) - noisy.sum() <= MOST_DIRECTIONS // 2 < self._problem.rows.size:
            noisy.fill_(True)
        if noisy.any():
            self._aside.append(rows[noisy])
        if not noisy.all():
            self._blocks.append(rows[~noisy])

    def _advance(self, rows: Tensor, spare_calls: float) -> bool:
        """Certifies a block or makes smaller ones of it, unless those would take more than the spare calls."""
        projection = self._analytic.project(None if len(rows) == self._problem.rows.size else rows)
        residual = self._residual(projection, fewest=1)
        if residual is None:
            return True
        errors = self.directions.error
        assert self._blocks is not None and errors is not None
        if not errors[rows].max() <= _ASIDE * self._atol:  # a later direction has met more noise
            self._queue(rows)
        elif self._is_unexplained(residual, projection.noise(errors)):
            self._queue(self._without_suspect(rows, projection))
        else:
            # Each block gets an equal share of the squared errors, so that the noisiest rows end up alone.
            squares, order = errors[rows].square().sort(descending=True)
            pieces = max(2.0, (2 * residual / (LOOSEST * self._atol)) ** 2)
            shares = (squares.cumsum(0) - squares).mul_(pieces / squares.sum()).floor_()
            sizes = shares.unique_consecutive(return_counts=True)[1]
            if len(sizes) == 1 or self._backlog() + sizes.clamp(max=MOST_DIRECTIONS).sum() > spare_calls:
                self._blocks.append(rows)
                return False
            for part in rows[order].split(sizes.tolist()):
                self._queue(part.sort().values)
        return True

    def _residual(self, projection: Projection, fewest: int) -> float | None:
        """Adds directions until the residual is small enough for their number. Gives it if it never can be."""
        for count, bound in BOUNDS.items():
            if count >= fewest:
                slopes = self.directions.slopes(count)
                residual = projection.residual(self.directions.vectors[:count], slopes)
                if count > 1 and residual <= bound * self._atol:
                    return None
                if residual > LOOSEST * self._atol:
                    break
        return residual

    def _is_unexplained(self, residual: float, noise: float) -> bool:
        return residual > LOOSEST * self._atol and residual > _EXPLAINED * noise

    def _without_suspect(self, rows: Tensor, projection: Projection) -> Tensor:
        """Settles the row that is most to blame for a residual, and gives the others."""
        directions = self.directions
        row = projection.worst_row(directions.vectors[: len(directions)], directions.slopes(len(directions)))
        suspects = self._problem.rows.indices(self._problem.rows.element(row))
        self._strikes += 1 if self._settle(suspects) else _STRIKES
        return rows[~torch.isin(rows, suspects)]

    def _settle(self, rows: Tensor) -> bool:
        self.searched = True
        left = settle_rows(self._analytic, self._judge, rows, self.directions, self._columns)
        if len(left):
            self._unprobed.append((left, self._problem.rows.elements(rows)))
        return not len(left)

    def _backlog(self) -> int:
        """Counts the least calls for what has been put off."""
        entries = sum(self._analytic.cost(len(columns), len(rows)) for columns, rows in self._unprobed)
        return sum(map(len, self._aside)) + entries
