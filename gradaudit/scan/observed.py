"""Brings what the tests showed as they ran to bear on the markers. A pure function, which may be applied again."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from gradaudit.common.records import Outcome
from gradaudit.common.sites import by_place
from gradaudit.scan.records import MarkerRow, Measurement, Results, unmeasured
from gradaudit.source.reasons import About
from gradaudit.targets.records import Lift, Watched, plain_id

_IDLE = "held nothing back in any test that ran here"
_OUTSIDE = "fast mode is set outside the tests"
_SHARED = "fast mode is set in a helper"


def observed(results: Results) -> Results:
    today = {test.id: test for test in results.tests_today}
    markers = [replace(m, covers={plain_id(case): at for case, at in m.covers.items()}) for m in results.markers]
    pins: dict[object, MarkerRow] = {m.key: m for m in markers if m.action == "fast_mode"}
    markers = [_as_it_acts(marker, today, pins) for marker in markers]
    markers = [_with_untaken_branches(marker, today) for marker in markers]
    markers += (marker for marker in _unmarked_fast_mode(today, pins) if marker.key not in pins)
    wrong = {test.id for test in today.values() if any(site.failure for site in test.sites)}
    for index, marker in enumerate(markers):
        if marker.lift is Lift.FAST_MODE and not marker.calls:
            markers[index] = replace(marker, hides=min(wrong.intersection(marker.covers), default=""))
    sites = by_place(site for test in today.values() for site in test.sites)
    return _with_lifted_cases(replace(results, sites=sites), markers)


def _as_it_acts(marker: MarkerRow, today: Mapping[str, Watched], pins: Mapping[object, MarkerRow]) -> MarkerRow:
    """Drops the tests that passed without meeting a guard or a pin, and adds those that met it unforeseen."""
    is_pin = marker.action == "fast_mode"
    if not (marker.gated and marker.candidate) or (is_pin and marker.about is About.TIME):
        return marker

    def may_act(test: Watched | None) -> bool:
        if test is None or not test.outcome.as_expected:
            return True
        if is_pin and not set(test.acted) <= pins.keys():  # it may stand behind a guard
            return True
        return marker.key in test.acted and (test.fast_checks > 0 or not is_pin)

    met = (test.id for test in today.values() if marker.shared and marker.key in test.acted)
    covers = dict.fromkeys(met, ("",) * len(marker.axes)) | marker.covers
    covers = {case: values for case, values in covers.items() if may_act(today.get(case))}
    return replace(marker, covers=covers, inert="" if covers else _IDLE)


def _with_untaken_branches(marker: MarkerRow, today: Mapping[str, Watched]) -> MarkerRow:
    """Keeps a marker in a helper for the calls that no test made here. Nothing is known of what they would check."""
    for branch in marker.branches:
        tests = [today[case] for case in branch.cases if case in today]
        if {test.outcome for test in tests} & {Outcome.PASS, Outcome.NOT_RUN} != {Outcome.PASS}:
            continue  # its cases are still to run, or hold the marker by themselves
        first, _, last, _ = branch.span
        if any(file == branch.file and first <= line <= last for test in tests for file, line in test.lines):
            continue
        why = f"the call at {branch.file}:{first} did not run here, and may need it"
        if marker.calls:
            marker = replace(marker, unfreeable=dict.fromkeys(branch.cases, why) | marker.unfreeable)
        else:
            marker = replace(marker, obstacle=marker.obstacle or why)
    return marker


def _unmarked_fast_mode(today: Mapping[str, Watched], pins: Mapping[object, MarkerRow]) -> Iterator[MarkerRow]:
    """Makes a marker of each site that no pin explains, or where a helper's default hides a wrong gradient."""
    found: dict[tuple[str, int, str], dict[str, str]] = {}
    for test in (test for test in today.values() if test.outcome is Outcome.PASS):
        met = [pins[key] for key in test.acted if key in pins]
        for site in (site for site in test.sites if site.mode == "fast"):
            if not met or (site.failure and all(pin.calls for pin in met)):
                found.setdefault((site.file, site.line, _SHARED if met else _OUTSIDE), {})[test.id] = site.test
    for (file, line, why), cases in found.items():
        yield MarkerRow(
            file=file,
            line=line,
            span=(line, 0, line, 0),
            action="fast_mode",
            subject=next(iter(cases.values())).partition("::")[2].replace("::", "."),
            reason="",
            about=About.OTHER,
            covers=dict.fromkeys(cases, ()),
            obstacle=why,
            review=True,
        )


def _with_lifted_cases(results: Results, markers: Sequence[MarkerRow]) -> Results:
    """Gives each marker for review its own cases: the same tests, with more markers out of the way."""
    known = {row.id: row for row in results.cases}
    new: dict[str, Measurement] = {}
    lifted = []
    for marker in markers:
        lift = marker.lift if marker.candidate else Lift.TIME
        for case in (case for case in marker.covers if case + lift.suffix not in known):
            row = known[case] if known[case].outcome is Outcome.NOT_RUN else unmeasured(known[case])
            mode = "full" if row.mode and lift is Lift.FAST_MODE else row.mode
            new[case + lift.suffix] = replace(row, id=case + lift.suffix, lift=lift, mode=mode)
        lifted.append(replace(marker, covers={case + lift.suffix: at for case, at in marker.covers.items()}))
    return replace(results, markers=lifted).with_measurements(list(new.values()))
