"""Turns measurements into verdicts. A pure function, so saved results can be decided again."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from operator import itemgetter

from gradaudit.common.records import Cause
from gradaudit.scan.evidence import Evidence, Fit
from gradaudit.scan.records import Engine, MarkerRow, Measurement, Patch, Policy, Verdict
from gradaudit.source.reasons import About
from gradaudit.targets.records import Lift, plain_id

_FINE = (Fit.FITS, Fit.SKIPS_ITSELF)


@dataclass(frozen=True)
class Decision:
    marker: MarkerRow
    verdict: Verdict
    note: str = ""
    enables: tuple[str, ...] = ()  # the cases that run after the patch, and did not before
    narrow_to: dict[str, list[str]] = field(default_factory=dict)  # axis -> the values still held
    missing: tuple[str, ...] = ()  # held cases that have no evidence either way
    idle: tuple[str, ...] = ()  # covered, but outside CI's devices or skipping themselves: an edit cannot start them


def decide(markers: Sequence[MarkerRow], evidence: Evidence, policy: Policy) -> list[Decision]:
    """Gives one decision per marker, in the markers' order."""
    decided = {m.key: Decision(m, Verdict.IGNORED, why) for m in markers if (why := _ignored(m, evidence))}
    # A marker ignored only after its cases ran was lifted for them, so it still binds its neighbours.
    groups = [_decide_group(g, evidence, policy) for g in connected([m for m in markers if m.candidate])]
    spent, limit = 0.0, inf if policy.total_budget is None else policy.total_budget
    over = f"fits, but the total budget of {limit:g} s goes to cheaper markers"
    decided = {decision.marker.key: decision for group in groups for decision in group} | decided
    for patch in Patch:
        for seconds, group in sorted(((added_seconds(g, evidence, patch), g) for g in groups), key=itemgetter(0)):
            if spent + seconds <= limit:
                spent += seconds
                continue
            for decision in (decision for decision in group if decision.verdict.patch is patch):
                without_patch = replace(decision, note=over, enables=())
                kept = Decision(decision.marker, Verdict.KEEP, over)
                decided[decision.marker.key] = without_patch if patch is Patch.SWITCH else kept
    return [decided[marker.key] for marker in markers]


def added_seconds(decisions: Iterable[Decision], evidence: Evidence, patch: Patch = Patch.UNSKIP) -> float:
    """Sums what the patch adds to CI, at most."""
    cases = {case for decision in decisions if decision.verdict.patch is patch for case in decision.enables}
    return sum(row.added for case in sorted(cases) if (row := evidence.worst(case, patch.engine)))


def connected(markers: Sequence[MarkerRow]) -> list[list[MarkerRow]]:
    """Groups the markers that share a case, directly or through others. A pin for review holds no other back."""
    on_case = defaultdict(list)
    for marker in (marker for marker in markers if marker.lift is not Lift.FAST_MODE):
        for case in marker.covers:
            on_case[case].append(marker)
    groups, seen = [], set()
    for start in markers:
        if start.key in seen:
            continue
        seen.add(start.key)
        group = [start]
        for marker in group:
            for other in (other for case in marker.covers for other in on_case.pop(case, ())):
                if other.key not in seen:
                    seen.add(other.key)
                    group.append(other)
        groups.append(group)
    return groups


def _ignored(marker: MarkerRow, evidence: Evidence) -> str:
    if marker.action == "xfail":
        return "an expected failure"
    if marker.inert:
        return marker.inert
    if marker.about is About.MIXED and not marker.review:
        return "gives a second reason beside time"
    if marker.about is About.OTHER and not marker.review:
        return "not about time"
    if not marker.candidate:
        return "holds back no gradient check"
    if all(evidence.ran_no_check(case) for case in marker.covers):
        return "holds back no gradient check: its tests ran, and none called gradcheck"
    return ""


def _obstacle(marker: MarkerRow, evidence: Evidence) -> str:
    if marker.action == "fast_mode" and any(map(evidence.stayed_fast, marker.covers)):
        return "its checks ran in fast mode even without it"
    return marker.obstacle


def _decide_group(group: list[MarkerRow], evidence: Evidence, policy: Policy) -> list[Decision]:
    """Decides markers that share cases. A case is freed by all of its markers, or by none."""
    in_ci = {m.key: [case for case in m.covers if evidence.cases[case].device in policy.ci_devices] for m in group}
    fits = {case: evidence.fit(case, Engine.TORCH) for cases in in_ci.values() for case in cases}
    failures = {m.key: next(filter(None, map(evidence.failure, m.covers)), None) for m in group}
    stopping = {m.key: row for m in group if (row := failures[m.key]) and not m.calls}  # a default has other calls
    fixed = {m.key for m in group if _obstacle(m, evidence) or m.key in stopping or _ignored(m, evidence)}
    held = {case for case, fit in fits.items() if fit not in _FINE or evidence.failure(case)}
    held.update(case for key in fixed for case in in_ci[key])
    held.update(case for m in group for case in in_ci[m.key] if plain_id(case) in m.unfreeable)
    while True:
        narrowed = {m.key: _narrowest(m, in_ci[m.key], held) for m in group}
        wider = {case for _, kept in narrowed.values() for case in kept}
        if wider <= held:
            break
        held |= wider
    too_slow = Fit.TOO_SLOW in fits.values()
    ours = {case: evidence.fit(case, Engine.GRADAUDIT) for case in fits}
    # switch.patch can swap markers only where it swaps all of them.
    swappable = not fixed and held == fits.keys() and all(fit in _FINE for fit in ours.values())

    def verdict(marker: MarkerRow) -> Decision:
        cases = in_ci[marker.key]
        if why := _ignored(marker, evidence):
            return Decision(marker, Verdict.IGNORED, why)
        if marker.hides and fits.get(marker.hides + marker.lift.suffix) is not Fit.FITS:
            return Decision(marker, Verdict.BROKEN, f"{marker.hides.rpartition('::')[2]}: passes on a wrong gradient")
        if marker.key in stopping:
            return _failed(marker, stopping[marker.key], evidence)
        slow = any(fits[case] is Fit.TOO_SLOW for case in cases)
        needs_no_edit = marker.lift is Lift.FAST_MODE and slow and all(ours[case] is Fit.FITS for case in cases)
        if (obstacle := _obstacle(marker, evidence)) and not needs_no_edit:
            fit = bool(cases) and all(fits[case] is Fit.FITS for case in cases)
            return Decision(marker, Verdict.UNPROVEN, f"its cases fit, but: {obstacle}" if fit else obstacle)
        if not cases:
            return Decision(marker, Verdict.UNPROVEN, "holds back cases only on devices outside --ci-devices")
        missing = tuple(case for case in cases if fits[case] is Fit.UNKNOWN)
        enables = tuple(case for case in cases if case not in held and fits[case] is Fit.FITS)
        if held.isdisjoint(cases):
            return Decision(marker, Verdict.REVIEW if marker.review else Verdict.REMOVE, enables=enables)
        if not held.issuperset(cases):
            bound = set(_narrowest(marker, cases, {case for case in cases if fits[case] is Fit.TOO_SLOW})[1])
            missing = tuple(case for case in missing if case not in bound)  # the others stay held in any case
            note = f"frees {len(enables)} of {len(cases)} cases"
            if all(ours[case] is Fit.FITS for case in cases if case in held):
                note += ", and the rest fit with gradaudit's checker"
            part = Verdict.REVIEW if marker.review else Verdict.NARROW
            return Decision(marker, part, note, enables=enables, narrow_to=narrowed[marker.key][0], missing=missing)
        if row := failures[marker.key]:
            return _failed(marker, row, evidence)
        if (slow or (too_slow and swappable)) and all(ours[case] in _FINE for case in cases):
            enables = tuple(case for case in cases if swappable and ours[case] is Fit.FITS)
            return Decision(marker, Verdict.SWITCH, obstacle, enables=enables)
        if slow:
            return Decision(marker, Verdict.KEEP, _ours_so_far({case: ours[case] for case in cases}, evidence))
        if missing:
            return Decision(marker, Verdict.UNPROVEN, missing=missing)
        if marker.unfreeable:
            return Decision(marker, Verdict.UNPROVEN, min(marker.unfreeable.values()))
        other = next(m for m in group if m is not marker and not m.covers.keys().isdisjoint(cases))
        stays = Verdict.KEEP if too_slow or any(failures.values()) else Verdict.UNPROVEN
        return Decision(marker, stays, f"its cases fit, but {other.place} holds them too, and stays")

    def idle(marker: MarkerRow) -> tuple[str, ...]:
        return tuple(c for c in marker.covers if c not in fits or Fit.SKIPS_ITSELF in (fits[c], ours[c]))

    return [replace(verdict(marker), idle=idle(marker)) for marker in group]


def _failed(marker: MarkerRow, row: Measurement, evidence: Evidence) -> Decision:
    """A marker for review may be there because its case fails. Only a wrong gradient behind a pass is news."""
    ours = (found for case in marker.covers for found in evidence.rows(case, Engine.GRADAUDIT))
    hidden = next((found for found in ours if found.cause is Cause.WRONG_GRADIENT and found.baseline is not None), None)
    if marker.review and not hidden:
        why = row.message.partition("\n")[0] or row.outcome
        return Decision(marker, Verdict.KEEP, f"{row.plain.rpartition('::')[2]} fails without it: {why}")
    row = hidden if marker.review and hidden else row
    return Decision(
        marker, Verdict.BROKEN, f"{row.plain.rpartition('::')[2]}: {row.outcome} with {row.engine}'s checker"
    )


def _ours_so_far(ours: dict[str, Fit], evidence: Evidence) -> str:
    fits = list(ours.values())
    if Fit.FITS not in fits or Fit.TOO_SLOW in fits:
        return ""
    whys = (evidence.cases[case].message for case, fit in ours.items() if fit is Fit.UNKNOWN)
    why = next((f" ({why})" for why in whys if why), "")
    return f"{fits.count(Fit.FITS)} of {len(fits)} cases fit with gradaudit's checker; the rest did not run{why}"


def _narrowest(marker: MarkerRow, cases: list[str], held: Collection[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Finds the tightest form of the marker that still names every held case, and all the cases that it names."""
    rest = [marker.covers[case] for case in cases if case in held]
    if not rest:
        return {}, []
    values = [{point[axis] for point in rest} for axis in range(len(marker.axes))]

    def named(axes: Collection[int]) -> list[str]:
        return [case for case in cases if all(marker.covers[case][axis] in values[axis] for axis in axes)]

    chosen = [axis for axis in range(len(marker.axes)) if "" not in values[axis]]  # "" cannot be named
    if chosen and not marker.joint_axes:
        chosen = [min(chosen, key=lambda axis: len(named([axis])))]
    kept = named(chosen)
    for axis in chosen.copy():  # leave out an axis that frees nothing, so that the edit stays small
        if len(named([other for other in chosen if other != axis])) == len(kept):
            chosen.remove(axis)
    return {marker.axes[axis]: sorted(values[axis]) for axis in chosen}, kept
