"""From results to verdicts and tried patches."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from gradaudit.common.files import read_unchanged, site_packages
from gradaudit.common.records import Cause, Outcome
from gradaudit.scan.decide import Decision, added_seconds, decide
from gradaudit.scan.evidence import Evidence
from gradaudit.scan.records import Engine, MarkerRow, Measurement, Patch, Results, Verdict, unmeasured
from gradaudit.scan.routing import route
from gradaudit.scan.trial import Offer, Trial, Tried
from gradaudit.source.patch import Changes, clashes, together
from gradaudit.source.users import Users
from gradaudit.targets.interface import Order, Routing
from gradaudit.targets.records import TargetSpec
from gradaudit.workers.slots import LocalSlot

_CLASH = "no patch yet, since another patch edits the next line; apply that, and scan again"
_UNSAFE = "is written in a way that cannot be edited safely"


@dataclass(frozen=True)
class Conclusion:
    results: Results
    evidence: Evidence
    decisions: list[Decision]
    root: Path | None  # where the scanned sources are on this machine; without them there is no patch
    patches: Mapping[Patch, Changes] = field(default_factory=dict)  # those that change anything
    routing: Routing = field(default_factory=Routing)  # of switch.patch
    emptied: Sequence[str] = ()  # the CI commands that a patch leaves without a test
    files_not_run: int = 0  # with the patches, since the suite takes too long
    changed: Sequence[str] = ()  # the files that changed while cases ran

    @property
    def decided(self) -> list[Decision]:
        return self.having(*(verdict for verdict in Verdict if verdict is not Verdict.IGNORED))

    @property
    def failures(self) -> list[Measurement]:
        """Finds the failed runs, without those that a marker for review may be there for."""
        broken = {case for decision in self.having(Verdict.BROKEN) for case in decision.marker.covers}
        return [row for row in self.results.cases if row.outcome.failed and (row.id == row.plain or row.id in broken)]

    def edits(self, patch: Patch) -> list[Decision]:
        return [d for d in self.decisions if d.verdict.patch is patch]

    def having(self, *verdicts: Verdict) -> list[Decision]:
        return [d for d in self.decisions if d.verdict in verdicts and d.marker.in_scope]


def conclude(results: Results, slots: Sequence[LocalSlot]) -> Conclusion:
    """Decides, and tries the patches. An edit that breaks its promise is dropped, and all decided again.

    There is one slot for each device.
    """
    results = _with_measured_in_scope(results)
    evidence = Evidence(results.cases, results.policy.budget)
    root, files = _find_sources(results)
    if root is None:
        return Conclusion(results, evidence, decide(results.markers, evidence, results.policy), root=None)
    drafter = _Drafter(results, evidence, root, files)
    trial = Trial(slots=slots, results=results, spec=_moved(results, root), root=str(root), evidence=evidence)
    trials: dict[object, Tried] = {}  # so that a patch is not rehearsed again for another's faults
    while True:
        decisions = drafter.decide()
        offers = drafter.offers(decisions)
        patches, emptied = {}, list[str]()
        for patch, offer in offers.items():
            changes, objections = drafter.write(offers, patch)
            if changes:
                patches[patch], key = changes, tuple(changes.items())
                tried = trials[key] = trials.get(key) or trial.of(offer, changes)
                objections, emptied = tried.objections, [*emptied, *tried.emptied]
            drafter.note(patch, objections)
        if drafter.take_objections() or drafter.defers_clashes(patches):
            continue
        for patch, earlier in _stacks(patches):
            both = together([earlier, patches[patch]])
            key = tuple(both.items())
            trials[key] = trials.get(key) or trial.on_top(offers[patch], earlier, both)
            drafter.note(patch, trials[key].objections)
        if not drafter.take_objections():
            routing, not_run = offers[Patch.SWITCH].routing, trial.files_not_run if patches else 0
            return Conclusion(results, evidence, decisions, root, patches, routing, emptied, not_run)


def _stacks(patches: Mapping[Patch, Changes]) -> Iterator[tuple[Patch, Changes]]:
    """Gives each patch that may follow others, with what those make of the files."""
    earlier: list[Changes] = []
    for patch, changes in patches.items():
        if not any(clashes(other, changes) for other in earlier):
            if earlier:
                yield patch, together(earlier)
            earlier.append(changes)


class _Drafter:
    """Writes the patches, and remembers what has been objected to."""

    def __init__(self, results: Results, evidence: Evidence, root: Path, files: dict[str, bytes]) -> None:
        self._results, self._evidence, self._root, self._files = results, evidence, root, files
        self._kind, self._users, self._markers = results.target_kind, Users(root), results.markers
        self._no_switch = self._kind.switch_obstacle(self._users)
        self._routes = self._kind.routes_tests and Engine.GRADAUDIT in results.engines and not self._no_switch
        self._unrouted: set[str] = set()
        self._clashing: set[str] = set()  # the files that switch.patch must leave to the others
        self._objections: list[tuple[Patch, object, str]] = []

    def decide(self) -> list[Decision]:
        decisions = decide(self._markers, self._evidence, self._results.policy)
        for index, decision in enumerate(decisions):
            why = self._no_switch or (_CLASH if decision.marker.file in self._clashing else "")
            if decision.verdict is Verdict.SWITCH and why:
                decisions[index] = dataclasses.replace(decision, note=why, enables=())
        return decisions

    def offers(self, decisions: list[Decision]) -> dict[Patch, Offer]:
        offers = {patch: Offer([d for d in decisions if d.verdict.patch is patch]) for patch in Patch}
        switches = [d for d in offers[Patch.SWITCH].decisions if d.enables and self._kind.has_switch_patch]
        edited = [d for d in switches if not (self._kind.routes_tests and _is_left_in_place(d.marker))]
        offers[Patch.SWITCH] = Offer(edited)
        if self._routes:
            routing, sent = route(self._results, decisions, self._unrouted, self._clashing)
            spent = sum(added_seconds(offer.decisions, self._evidence, patch) for patch, offer in offers.items())
            total = self._results.policy.total_budget
            if total is None or spent + sum(test.seconds_ours - test.seconds for test in sent) <= total:
                offers[Patch.SWITCH] = Offer(edited, routing, sent)
        return offers

    def write(self, offers: Mapping[Patch, Offer], patch: Patch) -> tuple[Changes, dict[object, str]]:
        """Gives the patch or, by marker, why there is none."""
        others = set().union(*(offer.files for other, offer in offers.items() if other is not patch))

        def needed(file: str, name: str) -> bool:
            """Whether an import must stay. No patch may touch one that another patch of the file needs."""
            is_free = patch is Patch.UNSKIP and name != "pytest" and b"import pytest" in self._files[file]
            return (file in others and not is_free) or self._users.import_from(name, self._root / file)

        def edit(decisions: Sequence[Decision], routing: Routing) -> tuple[Changes, dict[object, str]]:
            try:
                return self._kind.rewrite(self._files, map(_order, decisions), routing, needed), {}
            except (SyntaxError, KeyError):
                halves = (decisions[::2], decisions[1::2]) if len(decisions) > 1 or any(routing) else ()
                found = {key: why for half in halves for key, why in edit(half, Routing())[1].items()}
                blamed = [routing] if any(routing) else [d.marker.key for d in decisions]
                return {}, found or dict.fromkeys(blamed, _UNSAFE)

        return edit(offers[patch].decisions, offers[patch].routing)

    def defers_clashes(self, patches: Mapping[Patch, Changes]) -> bool:
        others = (changes for patch, changes in patches.items() if patch is not Patch.SWITCH)
        found = {file for changes in others for file in clashes(patches.get(Patch.SWITCH, {}), changes)}
        self._clashing |= found
        return bool(found)

    def note(self, patch: Patch, objections: Mapping[object, str]) -> None:
        self._objections += [(patch, key, why) for key, why in objections.items()]

    def take_objections(self) -> bool:
        """Rules out what was objected to: a marker, one case of a helper's default, one routed test, or a routing."""
        found, self._objections = self._objections, []
        for patch, key, why in found:
            if isinstance(key, Routing) and key.config:
                self._results = replace(self._results, config="")
            elif isinstance(key, Routing):
                self._routes = False
            elif isinstance(key, str) and patch is Patch.SWITCH:
                self._unrouted.add(key)
            elif isinstance(key, str):
                row = unmeasured(self._evidence.cases[key])
                self._evidence.add(replace(row, outcome=Outcome.SKIPPED, cause=Cause.FLAKY, message=why))
            else:
                self._markers = [replace(m, obstacle=why) if m.key == key else m for m in self._markers]
        return bool(found)


def _is_left_in_place(marker: MarkerRow) -> bool:
    return marker.review and (marker.action == "fast_mode" or marker.shared)


def _order(decision: Decision) -> Order:
    if decision.verdict is Verdict.SWITCH:
        return Order(decision.marker, "switch", {})
    return Order(decision.marker, "narrow" if decision.narrow_to else "remove", decision.narrow_to)


def _with_measured_in_scope(results: Results) -> Results:
    """Brings every measured marker into the report: evidence that came after a filtered scan can free it."""
    measured = {row.id for row in results.measured}
    markers = [m if m.in_scope or measured.isdisjoint(m.covers) else replace(m, in_scope=True) for m in results.markers]
    return replace(results, markers=markers)


def _find_sources(results: Results) -> tuple[Path | None, dict[str, bytes]]:
    """Finds the scanned files, unchanged: around the current folder, where they were, or among installed packages."""
    recorded, cwd = Path(results.root), Path.cwd()
    around = [cwd, *cwd.parents]
    places = [recorded, *around] if cwd == Path(results.target.cwd) or site_packages(recorded) else [*around, recorded]
    for root in [*places, *map(Path, filter(None, sys.path))] if results.sources else []:
        if files := read_unchanged(root, results.sources):
            return root, files
    return None, {}


def _moved(results: Results, root: Path) -> TargetSpec:
    """Names the target as it is named on this machine."""
    spec, old = results.target, Path(results.root)
    inside = Path(spec.cwd).is_relative_to(old)
    cwd = root / Path(spec.cwd).relative_to(old) if inside else Path(spec.cwd)
    name, *more = (
        str(root / Path(name).relative_to(old)) if name and Path(name).is_relative_to(old) else name
        for name in (spec.name, *spec.more)
    )
    return replace(spec, name=name, more=tuple(more), cwd=str(cwd if cwd.is_dir() else Path.cwd()))
