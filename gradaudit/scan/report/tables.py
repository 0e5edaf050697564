"""The tables of a scan."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from string import ascii_uppercase

from gradaudit.common.records import Cause, Outcome
from gradaudit.common.words import count, duration
from gradaudit.ops.checks import CHECKS
from gradaudit.render.document import machines
from gradaudit.render.table import Table, Unquoted, shorten
from gradaudit.scan.decide import Decision
from gradaudit.scan.evidence import Evidence
from gradaudit.scan.records import Engine, MarkerRow, Measurement, Results, Verdict
from gradaudit.scan.report.notes import note
from gradaudit.source.reasons import About
from gradaudit.targets.records import Lift

_FOLD_OVER = 40
_CHECK_ORDER = {name: place for place, name in enumerate(CHECKS)}


def machine_labels(results: Results) -> dict[str, str]:
    used = {row.environment for row in results.cases}
    keys = [key for key in results.environments if key in used]
    return {key: ascii_uppercase[n % 26] + str(n // 26 or "") for n, key in enumerate(keys)}


def seconds(row: Measurement) -> str:
    if row.outcome is Outcome.TIMEOUT:
        return f"about {duration(row.forecast).removesuffix(' s')}" if row.forecast else f"> {row.worst:.3g}"
    if row.outcome.as_expected and row.seconds:
        return f"{row.worst:.3f} xfail" if row.outcome is Outcome.XFAIL else f"{row.worst:.3f}"
    return f"{row.worst:.3f} unconfirmed" if row.cause is Cause.UNCONFIRMED and row.seconds else str(row.outcome)


def worst_of(marker: MarkerRow, evidence: Evidence, engine: Engine) -> Measurement | None:
    rows = filter(None, (evidence.worst(case, engine) for case in marker.covers))
    timed = [row for row in rows if row.outcome.as_expected or row.outcome is Outcome.TIMEOUT]
    return max(timed, key=lambda row: row.forecast or row.worst, default=None)


class Tables:
    def __init__(self, results: Results, evidence: Evidence) -> None:
        self._results, self._evidence = results, evidence
        self._labels = machine_labels(results)

    def markers(self, decisions: Iterable[Decision]) -> Table:
        order, devices = list(Verdict), self._results.policy.ci_devices
        decisions = sorted(decisions, key=lambda decision: order.index(decision.verdict))
        engines = [
            e for e in Engine if e is Engine.TORCH or any(worst_of(d.marker, self._evidence, e) for d in decisions)
        ]
        rows = [
            [
                Unquoted(d.verdict),
                d.marker.place,
                d.marker.subject,
                shorten(d.marker.reason, 90),
                Unquoted(sum(self._evidence.cases[case].device in devices for case in d.marker.covers)),
                *(self._worst(d.marker, engine) for engine in engines),
                note(d, self._results, self._evidence),
            ]
            for d in decisions
        ]
        times = [f"Worst, {engine}" for engine in engines] if len(engines) > 1 else ["Worst"]
        return Table("Markers", ["Verdict", "Place", "On", "Reason", "Cases", *times, "Note"], rows)

    def ignored(self, decisions: Sequence[Decision]) -> Table:
        first = sorted(decisions, key=lambda d: d.marker.about is About.OTHER)
        rows = [
            [Unquoted(d.verdict), d.marker.place, d.marker.subject, shorten(d.marker.reason, 90), d.note] for d in first
        ]
        title = f"{count(len(rows), 'marker')} left alone"
        return Table(title, ["Verdict", "Place", "On", "Reason", "Why"], rows, folded=True)

    def failures(self, failed: Iterable[Measurement]) -> Table:
        rows = [[row.plain, Unquoted(row.engine), self._with_machine(row.outcome, row), row.message] for row in failed]
        return Table("Failures", ["Case", "Checker", "Outcome", "Message"], rows)

    def empty_passes(self) -> Table:
        found = {}
        watched = {test.id for test in self._results.tests_today if test.checks}  # whose sites tell more
        rows = (row for row in self._results.cases if row.plain not in watched)
        for row in rows if self._results.target_kind.reporting.empty_passes else ():
            if row.outcome is Outcome.PASS and row.full_checks == row.fast_checks == 0:
                found[row.plain] = Unquoted("no gradient check ran")
            elif row.outcome is Outcome.PASS and row.zero_checks == (row.full_checks or 0) + (row.fast_checks or 0) > 0:
                found[row.plain] = Unquoted("the Jacobian was all zero in every check")
        return Table("Passes that may prove little", ["Case", "Why"], list(found.items()))

    def times(self) -> Iterator[Table]:
        groups: dict[tuple[str, str, str, Engine, bool], dict[str, Measurement]] = defaultdict(dict)
        for row in self._results.cases:
            if worst := self._evidence.worst(row.id, row.engine):
                groups[row.check, row.device, row.mode, row.engine, row.lift is Lift.SKIPS][row.id] = worst
        known = {(c.op, c.check, c.device, c.dtype) for c in self._evidence.cases.values()}
        for key in sorted(groups, key=lambda key: (key[3] != "torch", _CHECK_ORDER.get(key[0], -1), key)):
            check, device, mode, engine, unskipped = key
            rows = sorted(groups[key].values(), key=lambda row: row.op)
            used = {row.environment for row in rows}
            title = f"Seconds for {check or 'tests'} on {device}"
            if engine is Engine.GRADAUDIT:
                title += ", gradaudit's checker"
            elif mode:
                title += f", {mode} mode"
            if unskipped:
                title += ", under markers for review"
            if len(used) == 1 < len(self._labels):
                title += f", machine {self._labels[rows[0].environment]}"
            cells = {row.id: self._with_machine(seconds(row), row, needed=len(used) > 1) for row in rows}
            header, body = _by_dtype(rows, cells, known) if any(row.dtype for row in rows) else _by_test(rows, cells)
            yield Table(title, header, body, numbers_from=1, folded=len(body) > _FOLD_OVER)

    def machines(self) -> Table:
        return machines({label: self._results.environments[key] for key, label in self._labels.items()})

    def _worst(self, marker: MarkerRow, engine: Engine) -> Unquoted:
        row = worst_of(marker, self._evidence, engine)
        return self._with_machine(f"{seconds(row).removesuffix(' xfail')} s", row) if row else Unquoted()

    def _with_machine(self, text: str, row: Measurement, *, needed: bool = True) -> Unquoted:
        return Unquoted(f"{text} ({self._labels[row.environment]})" if needed and len(self._labels) > 1 else text)


def _by_dtype(
    rows: list[Measurement], cells: dict[str, Unquoted], known: set[tuple[str, str, str, str]]
) -> tuple[list[str], list[list[str]]]:
    dtypes = sorted({row.dtype for row in rows})
    measured = {(row.op, row.dtype): cells[row.id] for row in rows}

    def cell(op: str, dtype: str) -> Unquoted:
        return measured.get(
            (op, dtype), Unquoted("not run" if (op, rows[0].check, rows[0].device, dtype) in known else "-")
        )

    return ["Op", *dtypes], [[op, *(cell(op, dtype) for dtype in dtypes)] for op in dict.fromkeys(r.op for r in rows)]


def _by_test(rows: list[Measurement], cells: dict[str, Unquoted]) -> tuple[list[str], list[list[str]]]:
    if all(row.from_log for row in rows):
        return ["Test", "Seconds"], [[row.op, cells[row.id]] for row in rows]
    counts = {row.id: [Unquoted("" if n is None else n) for n in (row.full_checks, row.fast_checks)] for row in rows}
    return ["Test", "Seconds", "Full checks", "Fast checks"], [[row.op, cells[row.id], *counts[row.id]] for row in rows]


def marker_list(results: Results) -> Table:
    kinds = {"skip": "skip", "guard": "guard", "fast_mode": "fast-mode pin", "xfail": "expected failure"}
    abouts = {About.TIME: "time", About.MIXED: "time and more", About.OTHER: "other"}
    cases = {row.id: row for row in results.cases}

    def covered(marker: MarkerRow) -> str:
        rows = [cases[case] for case in marker.covers]
        if marker.inert:
            return "nothing"
        if not rows or not marker.gradients:
            return "no gradient check"
        checks = sorted({row.check for row in rows} - {""}, key=_CHECK_ORDER.__getitem__)
        scope = [checks if len(checks) < 3 else [f"{len(checks)} checks"]]
        scope += [sorted({getattr(row, axis) for row in rows} - {""}) for axis in ("device", "dtype") if checks]
        return "; ".join([count(len(rows), "case"), *(", ".join(part) for part in scope if part)])

    shown = sorted((m for m in results.markers if m.in_scope), key=lambda m: list(About).index(m.about))
    rows = [[m.place, kinds[m.action], abouts[m.about], m.subject, covered(m), shorten(m.reason, 120)] for m in shown]
    return Table("Markers", ["Place", "Kind", "About", "On", "Covers", "Reason"], rows)
