"""Narrows a doubt down to one entry, or clears the columns around it."""

from functools import partial

from gradaudit.check.analytic import Analytic
from gradaudit.check.probe import Probe
from gradaudit.check.referee import Referee

_ENTRIES_PER_COLUMN = 3
_STUBBORN_COLUMNS = 3  # so many columns that are off, yet within rtol, mean that most are


class Search:
    def __init__(self, analytic: Analytic, referee: Referee) -> None:
        self._analytic = analytic
        self._referee = referee
        self._probe = Probe(analytic)
        self._stubborn = 0
        self.descents = 0

    def run(self, spans: list[range], descents: float) -> list[range]:
        """Returns the spans still unsettled when it stops paying, or after so many descents in all."""
        problem = self._analytic.problem
        cost = min(self._analytic.cost(problem.columns.size), 4 * problem.options.max_calls)
        pending, unsettled = list(spans), []
        while pending and self._stubborn < _STUBBORN_COLUMNS and not (self.descents and problem.calls > cost / 4):
            lead = self._probe.doubt(pending[-1])
            if lead is not None and (self._probe.dispensable or self.descents >= descents):
                break
            span = pending.pop()
            if lead is not None:
                self.descents += 1
                element, left_behind = problem.columns.descend(span, partial(self._probe.score, lead))
                pending += left_behind
                if not self._settle(element):
                    self._stubborn += 1
                    unsettled.append(element)
        return pending + unsettled

    def _settle(self, columns: range) -> bool:
        """Puts the worst entries of one input element to the referee, until the rest can be certified."""
        numeric = self._analytic.problem.numeric(columns)
        for _ in range(_ENTRIES_PER_COLUMN):
            if self._probe.clears(columns, numeric):
                return True
            rows = self._analytic.suspects(columns, numeric)
            block = self._analytic.block(columns, rows)
            self._referee.compare(columns, rows, block, numeric[:, rows.start : rows.stop])
            if len(rows) == numeric.shape[1]:
                return True
            numeric[:, rows.start : rows.stop] = block
        return False
