"""Which case to run next, so that a scan spends only what its verdicts need."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, zip_longest

from gradaudit.common.records import Outcome
from gradaudit.ops.dtypes import LOW_DTYPES
from gradaudit.scan.decide import Decision, connected, decide
from gradaudit.scan.evidence import Evidence, Fit, judge
from gradaudit.scan.records import Engine, MarkerRow, Measurement, Policy, Verdict
from gradaudit.targets.records import Case, Lift, plain_id


class Plan:
    """Orders the cases for one engine, and drops those that earlier results have made pointless."""

    def __init__(self, markers: Sequence[MarkerRow], evidence: Evidence, policy: Policy, engine: Engine) -> None:
        self._evidence, self._policy, self._engine = evidence, policy, engine
        self._markers = [marker for marker in markers if marker.candidate]
        self._on: dict[str, list[MarkerRow]] = defaultdict(list)
        for marker in self._markers:
            for case in marker.covers:
                self._on[case].append(marker)
        self._closed: set[object] = set()
        # By marker, the values on each axis that it must go on naming whatever else is measured.
        self._stays: dict[object, list[set[str]]] = {}
        for case in self._on:
            for row in evidence.rows(case, engine):
                self.record(row)

    def order(self, cases: Collection[str]) -> list[Case]:
        """Puts the likely-slowest case of every marker first, then the next of every marker, and so on."""
        known = self._evidence.cases

        def slowest_first(ids: Iterable[str]) -> list[str]:
            def cost(case: str) -> tuple[float, float]:
                row = self._evidence.worst(case, Engine.TORCH)
                return row.worst if row else 0.0, known[case].weight

            return sorted((case for case in ids if case in cases), key=cost, reverse=True)

        rounds = zip_longest(*(slowest_first(marker.covers) for marker in self._markers))
        ordered = dict.fromkeys(chain(filter(None, chain.from_iterable(rounds)), slowest_first(known)))
        return [known[case] for case in ordered]

    def needs(self, case: Case) -> bool:
        return case.id not in self._on or any(self._open(marker, case.id) for marker in self._on[case.id])

    def record(self, row: Measurement) -> None:
        fit = judge(row, self._policy.budget)
        for marker in self._on.get(row.id, ()):
            if fit is Fit.BROKEN and not marker.calls:
                self._closed.add(marker.key)
            elif fit in (Fit.TOO_SLOW, Fit.BROKEN) and row.device in self._policy.ci_devices:
                stays = self._stays.setdefault(marker.key, [set() for _ in marker.axes])
                for values, value in zip(stays, marker.covers[row.id], strict=True):
                    values.add(value)

    def _open(self, marker: MarkerRow, case: str) -> bool:
        if marker.key in self._closed:
            return False
        if marker.key not in self._stays:
            return True
        stays = zip(self._stays[marker.key], marker.covers[case], strict=True)
        narrowable = self._engine is Engine.TORCH or bool(marker.calls)  # otherwise `switch` is all or nothing
        return narrowable and any(value not in values and "" not in values for values, value in stays)


def has_run(evidence: Evidence, case: str, engine: Engine, limit: float) -> bool:
    """Whether an interrupted scan has run it already."""
    return any(row.outcome is not Outcome.TIMEOUT or row.added >= limit for row in evidence.rows(case, engine))


def held_back(markers: Sequence[MarkerRow], cases: Iterable[Case]) -> set[str]:
    """Finds the cases under a marker that a scan decides, and their twins in low precision."""
    held = {case for marker in markers if marker.candidate for case in marker.covers}
    cases = list(cases)
    doubles = {(c.op, c.check, c.device, c.dtype) for c in cases if c.id in held and c.lift is Lift.TIME}
    return held | {c.id for c in cases if (c.op, c.check, c.device, LOW_DTYPES.get(c.dtype)) in doubles}


def only_pinned(markers: Sequence[MarkerRow]) -> set[str]:
    """Finds the cases that run today, in fast mode."""
    held = {plain_id(c) for m in markers if m.action == "skip" and m.candidate for c in m.covers}
    pins = (marker for marker in markers if marker.action == "fast_mode")
    return {case for pin in pins for case in pin.covers if plain_id(case) not in held}


def for_our_checker(markers: Sequence[MarkerRow], evidence: Evidence, policy: Policy) -> set[str]:
    """Finds what did not fit with torch's checker, and the rest of each marker that could switch.

    A case that fails only without fast mode gets a second opinion.
    """
    hidden = {c for c, row in evidence.cases.items() if row.lift is Lift.FAST_MODE and evidence.failure(c)}
    slow = {case for case in evidence.cases if evidence.fit(case, Engine.TORCH) is Fit.TOO_SLOW}
    kept = {d.marker.key for d in decide(markers, evidence, policy) if _may_switch(d)}
    groups = connected([marker for marker in markers if marker.key in kept])
    covered = [{case for marker in group for case in marker.covers} for group in groups]
    stopped = {
        c for marker in markers if not marker.calls and not hidden.isdisjoint(marker.covers) for c in marker.covers
    }
    return (slow.union(*(cases for cases in covered if not cases.isdisjoint(slow))) - stopped) | hidden


def _may_switch(decision: Decision) -> bool:
    """A pin for review stays in place under the switch, so nothing that forbids its edit matters."""
    is_pin = decision.verdict is Verdict.UNPROVEN and decision.marker.lift is Lift.FAST_MODE
    return decision.verdict is Verdict.KEEP or is_pin
