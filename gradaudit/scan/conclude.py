"""From results to verdicts and tried patches."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from gradaudit.common.files import read_unchanged, site_packages
from gradaudit.common.records import Outcome
from gradaudit.scan.decide import Decision, decide
from gradaudit.scan.evidence import Evidence
from gradaudit.scan.records import Results, Verdict
from gradaudit.scan.trial import Trial, Tried
from gradaudit.source.patch import Changes, touch
from gradaudit.source.users import Users
from gradaudit.targets.interface import EditAction, Order
from gradaudit.targets.records import TargetSpec
from gradaudit.workers.slots import LocalSlot

_ACTIONS: dict[Verdict, EditAction] = {Verdict.REMOVE: "remove", Verdict.NARROW: "narrow", Verdict.SWITCH: "switch"}
_CLASH = "no patch yet, since unskip.patch edits the next line; apply that, and scan again"


@dataclass(frozen=True)
class Conclusion:
    results: Results
    evidence: Evidence
    decisions: list[Decision]
    root: Path | None  # where the scanned sources are on this machine; without them there is no patch
    unskip: Changes
    switch: Changes
    emptied: Sequence[str] = ()  # the CI commands that a patch leaves without a test
    changed: Sequence[str] = ()  # the files that changed while cases ran

    @property
    def decided(self) -> list[Decision]:
        return self.having(*(verdict for verdict in Verdict if verdict is not Verdict.IGNORED))

    @property
    def edits(self) -> list[Decision]:
        return [d for d in self.decisions if d.verdict.frees]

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
        return Conclusion(
            results, evidence, decide(results.markers, evidence, results.policy), root=None, unskip={}, switch={}
        )
    kind, markers, users = results.target_kind, results.markers, Users(root)
    unswitched = dict.fromkeys(files, why) if (why := kind.switch_obstacle(users)) else {}
    trial = Trial(slots=slots, kind=kind, spec=_moved(results, root), root=str(root), evidence=evidence)
    trials: dict[object, Tried] = {}  # so that a patch is not rehearsed again for the other's faults
    while True:
        decisions = [_unless(unswitched, decision) for decision in decide(markers, evidence, results.policy)]
        unskips = [d for d in decisions if d.verdict.frees]
        switches = [d for d in decisions if d.verdict is Verdict.SWITCH and d.enables and kind.has_switch_patch]
        shared = {d.marker.file for d in unskips} & {d.marker.file for d in switches}
        patches, emptied = [], []
        refused: dict[object, str] = {}
        for chosen in (unskips, switches):
            needed = partial(_import_needed, users, root, files, shared, chosen is switches)
            changes, problems = _edit(partial(kind.rewrite, files, needed=needed), chosen)
            if (key := tuple(changes.items())) not in trials:
                trials[key] = trial.of(chosen, changes) if changes else Tried()
            refused |= problems or trials[key].objections
            emptied += trials[key].emptied
            patches.append(changes)
        if refused:
            markers = [replace(m, obstacle=refused[m.key]) if m.key in refused else m for m in markers]
        elif clashes := [file for file in shared if touch(patches[0][file], patches[1][file])]:
            unswitched |= dict.fromkeys(clashes, _CLASH)
        else:
            return Conclusion(results, evidence, decisions, root, patches[0], patches[1], emptied)


def _with_measured_in_scope(results: Results) -> Results:
    """Brings every measured marker into the report: evidence that came after a filtered scan can free it."""
    measured = {row.id for row in results.cases if row.outcome is not Outcome.NOT_RUN}
    markers = [m if m.in_scope or measured.isdisjoint(m.covers) else replace(m, in_scope=True) for m in results.markers]
    return replace(results, markers=markers)


def _unless(unswitched: Mapping[str, str], decision: Decision) -> Decision:
    """Keeps a marker out of switch.patch if `unswitched` has a reason for its file."""
    if decision.verdict is Verdict.SWITCH and decision.marker.file in unswitched:
        return dataclasses.replace(decision, note=unswitched[decision.marker.file], enables=())
    return decision


def _import_needed(
    users: Users, root: Path, files: dict[str, bytes], shared: set[str], switching: bool, file: str, name: str
) -> bool:
    """Whether an import must stay. In a file that both patches edit, neither may touch one that the other needs."""
    if file in shared and (switching or name == "pytest" or b"import pytest" not in files[file]):
        return True
    return users.import_from(name, root / file)


def _edit(write: Callable[[list[Order]], Changes], decisions: Sequence[Decision]) -> tuple[Changes, dict[object, str]]:
    try:
        return write([Order(d.marker, _ACTIONS[d.verdict], d.narrow_to) for d in decisions]), {}
    except (SyntaxError, KeyError):
        halves = (decisions[::2], decisions[1::2]) if len(decisions) > 1 else ()
        found = {key: why for half in halves for key, why in _edit(write, half)[1].items()}
        return {}, found or {d.marker.key: "is written in a way that cannot be edited safely" for d in decisions}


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
