"""Settles a few rows of the Jacobian apart from the rest.

A row that is known entry by entry has a tolerance for each. Its large entries allow a large residual, and its zeros
can be moved on their own, which must leave the output exactly as it was.
"""

import itertools

import torch
from torch import Tensor

from gradaudit.check.derivatives.analytic import Analytic, gaps
from gradaudit.check.differences.directions import Directions
from gradaudit.check.differences.layout import only
from gradaudit.check.judges.judge import Judge
from gradaudit.check.methods.bounds import BOUNDS, LOOSEST
from gradaudit.check.methods.entries import compare_entries

_ENTRIES = 2**23  # that are held at once
_FEW = 6  # columns: comparing their entries is cheaper than probing them
_BAND = 32  # entries are probed together if their tolerances differ by less than this factor
_TRIAL = 200  # calls, after which probing must show that it pays
_ROWS_PER_CALL = 16  # keeping the books on so many rows costs a probe about as much as a cheap call
_STRIKES = 2  # searches that may end at a right entry; after those, most entries are taken to be slightly off


def settle_rows(analytic: Analytic, judge: Judge, rows: Tensor, measured: Directions, columns: Tensor | None) -> Tensor:
    """Raises for a wrong entry in these rows and columns. Returns the columns that probing could not settle.

    `measured` has directions over those columns that are known already.
    """
    problem = analytic.problem
    rows, left = problem.rows.elements(rows), []
    for some in rows.split(2 * max(1, _ENTRIES // problem.columns.size // 2)):
        left.append(_Rows(analytic, judge, problem.rows.elements(some), columns).settle(measured))
    return problem.columns.elements(torch.cat(left).unique())


class _Rows:
    def __init__(self, analytic: Analytic, judge: Judge, rows: Tensor, columns: Tensor | None) -> None:
        self._analytic, self._judge, self._problem = analytic, judge, analytic.problem
        self._rows, self._columns = rows, columns
        self._known = analytic.rows(rows)

    def settle(self, measured: Directions) -> Tensor:
        options, known = self._problem.options, self._known
        count = max(number for number in BOUNDS if number <= len(measured))
        slopes = [slope[self._rows] for slope in measured.slopes(count)]
        residual = self._residual(measured.vectors, slopes)
        if residual.max().item() <= BOUNDS[count] * options.atol:
            return self._rows[:0]
        self._tolerance = options.tolerance(known).nan_to_num_(0, 0)
        self._loosest = self._tolerance.amax(1)
        self._open = torch.ones_like(known, dtype=torch.bool)
        if self._columns is not None:
            self._open &= only(self._open[0], self._columns)
        self._close(None, residual, count)
        if len(broken := (self._open & ~known.isfinite()).any(0).nonzero()[:_FEW, 0]):
            self._compare(broken)
        strikes, start, at_first = 0, self._problem.calls, int(self._open.count_nonzero())
        for probes in itertools.count():
            spent = self._problem.calls - start + probes * len(self._rows) // _ROWS_PER_CALL
            if strikes >= _STRIKES or not self._open.any() or not self._pays(spent, at_first):
                break
            row = int(self._open.sum(1).argmax())
            columns = self._band(row)
            if len(columns) <= _FEW:
                self._compare(columns)
            elif directions := self._probe(row, columns):
                self._compare(columns[known[row, columns].abs().argmax()][None])  # most faults spoil many entries
                self._compare(self._search(row, columns, directions))
                strikes += 1
        return self._open.any(0).nonzero()[:, 0]

    def _pays(self, spent: int, at_first: int) -> bool:
        """Whether probing, at its pace so far, will close the open entries sooner than comparing them would."""
        if spent < _TRIAL:
            return True
        left = int(self._open.count_nonzero())
        return spent * left <= (at_first - left) * self._analytic.cost(int(self._open.any(0).sum()), len(self._rows))

    def _band(self, row: int) -> Tensor:
        """Picks the row's open columns with the tightest tolerances: its zeros first."""
        tolerance = self._tolerance[row].masked_fill(~self._open[row], torch.inf)
        zeros = self._open[row] & (self._known[row] == 0)
        return (zeros if zeros.any() else tolerance <= _BAND * tolerance.min()).nonzero()[:, 0]

    def _probe(self, row: int, columns: Tensor) -> Directions | None:
        """Closes these columns of the row, and of others where it can. Else gives the directions that it tried."""
        directions = Directions(self._problem, accept_kinks=self._judge.accepts_kinks, columns=columns, rows=self._rows)
        tightest = self._tolerance[row, columns].min().item()
        for refined in (False, True):
            if refined:
                target = torch.full_like(self._rows, torch.inf, dtype=torch.float64)
                directions.refine(target.index_fill_(0, self._rows.new_tensor(row), BOUNDS[3] * tightest))
            for count in BOUNDS:
                slopes = directions.slopes(count)
                residual = self._residual(directions.vectors, slopes, directions.error)
                self._close(columns, residual, count)
                if not self._open[row, columns].any():
                    return None
                if residual[row] > (LOOSEST if refined else BOUNDS[4]) * tightest:
                    break
        return directions

    def _search(self, row: int, columns: Tensor, directions: Directions) -> Tensor:
        """Halves the columns toward the residual of the first direction. One half's follows from the other's."""
        line, own = self._known[row : row + 1], self._rows[row : row + 1]

        def miss(along: Directions, slope: Tensor) -> float:
            misses = torch.cat([product - slope for product in self._analytic.products(line, own, along.vectors[0])])
            return misses[misses.abs().nan_to_num(torch.inf).argmax()].item()

        total = miss(directions, directions.slopes(1)[0][row])
        while len(columns) > 1:
            first, second = columns.tensor_split(2)
            along = directions.within(first, own)
            share = miss(along, along.slopes(1)[0])
            # A share that is all or nothing of the total owes little to rounding or to a kink.
            if not min(abs(share), abs(total - share)) <= abs(total) / 16:
                along.refine(abs(total) / 16 if abs(total) < torch.inf else self._problem.options.atol)
                share = miss(along, along.slopes(1)[0])
            in_first = not abs(share) < abs(total - share) if abs(total) < torch.inf else not abs(share) < torch.inf
            columns, total = (first, share) if in_first else (second, total - share)
        return columns

    def _residual(self, vectors: list[Tensor], slopes: list[Tensor], error: Tensor | None = None) -> Tensor:
        """Gives each row's worst. A slope with a wide error bar vouches for little, even if it happens to agree."""
        pairs = zip(vectors, slopes, strict=False)
        found = [
            gaps(product, slope)
            for u, slope in pairs
            for product in self._analytic.products(self._known, self._rows, u)
        ]
        return torch.stack(found if error is None else [*found, error / 64]).amax(0)

    def _close(self, columns: Tensor | None, residual: Tensor, count: int) -> None:
        least = residual / BOUNDS[count]  # the tightest tolerance that it vouches for
        (rows,) = (~(least > self._loosest)).nonzero().T
        stays = self._tolerance[rows] < least[rows, None]
        if columns is not None:
            stays |= ~only(stays.new_ones(stays.shape[1]), columns)
        self._open[rows] &= stays

    def _compare(self, columns: Tensor) -> None:
        columns = self._problem.columns.elements(columns)
        if len(rows := self._problem.rows.elements(self._rows[self._open[:, columns].any(1)])):
            compare_entries(self._analytic, self._judge, columns.tolist(), rows)
        self._open[:, columns] = False
