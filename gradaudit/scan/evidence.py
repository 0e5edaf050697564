"""What the measurements show about each case: whether it fits the budget."""

from collections import defaultdict
from collections.abc import Iterable
from enum import Enum, auto

from gradaudit.common.records import Cause, Outcome
from gradaudit.scan.records import Engine, Measurement


class Fit(Enum):
    BROKEN = auto()
    TOO_SLOW = auto()  # or too large
    FITS = auto()
    SKIPS_ITSELF = auto()  # a test that skips for want of a GPU, and fits with one
    UNKNOWN = auto()


def judge(row: Measurement, budget: float) -> Fit:
    if row.outcome.failed:
        return Fit.BROKEN
    if row.outcome is Outcome.OUT_OF_MEMORY:
        return Fit.TOO_SLOW
    if row.outcome is Outcome.TIMEOUT:
        return Fit.TOO_SLOW if row.added >= budget else Fit.UNKNOWN
    if row.added > budget and (row.outcome.as_expected or row.from_log):
        return Fit.TOO_SLOW
    if not row.outcome.as_expected or not row.seconds:
        return Fit.UNKNOWN
    if row.from_log:
        return Fit.FITS if row.outcome is Outcome.PASS and row.worst <= budget / 2 else Fit.UNKNOWN
    return Fit.FITS if len(row.seconds) >= row.runs_needed else Fit.UNKNOWN


def _badness(row: Measurement) -> tuple[bool, bool, bool, float]:
    counts = row.outcome is not Outcome.SKIPPED or row.in_doubt
    return row.outcome.failed, counts, row.outcome is Outcome.OUT_OF_MEMORY or row.in_doubt, row.worst


class Evidence:
    """All measurements, by case and engine. Where they differ, the worst wins."""

    def __init__(self, rows: Iterable[Measurement], budget: float) -> None:
        self.budget = budget
        self.cases: dict[str, Measurement] = {}
        self._rows: dict[tuple[str, Engine], list[Measurement]] = defaultdict(list)
        self._by_op: dict[str, list[str]] = defaultdict(list)
        self._failures: dict[str, Measurement] = {}
        for row in rows:
            self.add(row)

    def add(self, row: Measurement) -> None:
        if self.cases.setdefault(row.id, row) is row:
            self._by_op[row.op].append(row.id)
        if row.outcome is not Outcome.NOT_RUN:
            self._rows[row.id, row.engine].append(row)
        if row.outcome.failed:
            self._failures.setdefault(row.id, row)

    def rows(self, case: str, engine: Engine) -> list[Measurement]:
        return self._rows.get((case, engine), [])

    def worst(self, case: str, engine: Engine) -> Measurement | None:
        rows = self.rows(case, engine)
        return rows[0] if len(rows) == 1 else max(rows, key=_badness, default=None)

    def fit(self, case: str, engine: Engine) -> Fit:
        rows = self.rows(case, engine)
        if not rows:
            return Fit.UNKNOWN
        if all(row.cause is Cause.SKIPS_WITHOUT_GPU for row in rows):
            twins = self._by_op.get(self.cases[case].op, ())
            if any(self._own_fit(self.rows(twin, engine)) is Fit.FITS for twin in twins):
                return Fit.SKIPS_ITSELF
        return self._own_fit(rows)

    def _own_fit(self, rows: list[Measurement]) -> Fit:
        fits = [judge(row, self.budget) for row in rows]
        for bad in (Fit.BROKEN, Fit.TOO_SLOW):
            if bad in fits:
                return bad
        if any(row.in_doubt for row in rows):
            return Fit.UNKNOWN
        proven = {row.environment for row, fit in zip(rows, fits, strict=True) if fit is Fit.FITS}
        # A machine that was stopped at a smaller budget may be the worst; only its own word clears it.
        stopped = {row.environment for row in rows if row.outcome is Outcome.TIMEOUT}
        return Fit.FITS if proven and stopped <= proven else Fit.UNKNOWN

    def failure(self, case: str) -> Measurement | None:
        """Finds a failure of the case under either engine."""
        return self._failures.get(case)

    def stayed_fast(self, case: str) -> bool:
        rows = self.rows(case, Engine.TORCH)
        return any(row.outcome is Outcome.PASS and row.fast_checks and not row.full_checks for row in rows)

    def ran_no_check(self, case: str) -> bool:
        """Whether the case ran to its end without one call of gradcheck."""
        rows = [row for engine in Engine for row in self.rows(case, engine)]
        return bool(rows) and all(r.outcome is Outcome.PASS and r.full_checks == r.fast_checks == 0 for r in rows)
