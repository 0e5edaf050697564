"""Tries a patch before it is offered: loads the target with the patched files, compares, and rehearses."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from gradaudit.common.errors import InputError
from gradaudit.scan.decide import Decision
from gradaudit.scan.evidence import Evidence
from gradaudit.scan.records import Engine, Verdict
from gradaudit.scan.rehearsal import Objection, Rehearsal, Version
from gradaudit.scan.worker.survey import Picture, picture
from gradaudit.source.patch import Changes
from gradaudit.targets.interface import Kind, Target
from gradaudit.targets.records import State, TargetSpec
from gradaudit.workers.pool import LOAD_LIMITS, Recipe
from gradaudit.workers.process import WorkerLost
from gradaudit.workers.serving import Loading
from gradaudit.workers.slots import LocalSlot


@dataclass
class Tried:
    objections: dict[object, str] = field(default_factory=dict)  # by marker: how the patch broke its promise
    emptied: list[str] = field(default_factory=list)  # the CI commands that it leaves without a test


@dataclass(frozen=True, kw_only=True)
class Trial:
    slots: Sequence[LocalSlot]  # one for each device
    kind: Kind
    spec: TargetSpec
    root: str
    evidence: Evidence

    def of(self, decisions: Sequence[Decision], changes: Changes) -> Tried:
        devices = {self.evidence.cases[case].device for decision in decisions for case in decision.enables}
        loadings = [self.kind.ordinary_loading(self.spec, patch) for patch in ({}, changes)]
        tried, imported, found = Tried(), set[str](), list[Objection]()
        for slot in [slot for slot in self.slots if slot.device in devices] or self.slots[:1]:
            try:
                with ThreadPoolExecutor() as threads:
                    before, after = threads.map(partial(_picture, slot), loadings)
            except (InputError, WorkerLost) as error:
                return Tried({d.marker.key: f"its patch could not be tried: {error}" for d in decisions})
            imported |= after.imported
            tried.emptied = [job for job, selects in before.jobs.items() if selects and not after.jobs.get(job)]
            versions = Version(loadings[0], before.schedule), Version(loadings[1], after.schedule)
            found += list(_broken_promises(decisions, before, after)) or self._rehearse(slot, decisions, *versions)
        why = "its patch could not be tried: another copy of the file was imported"
        found[:0] = [(decision, why) for decision in decisions if decision.marker.file not in imported]
        tried.objections = {decision.marker.key: why for decision, why in reversed(found)}
        return tried

    def _rehearse(
        self, slot: LocalSlot, decisions: Sequence[Decision], before: Version, after: Version
    ) -> list[Objection]:
        seconds: dict[str, float] = {}
        for decision in decisions:
            engine = Engine.GRADAUDIT if decision.verdict is Verdict.SWITCH else Engine.TORCH
            seconds |= {
                case: row.worst if (row := self.evidence.worst(case, engine)) else 0 for case in decision.enables
            }
        rehearsal = Rehearsal(
            slot=slot, root=self.root, before=before, after=after, decisions=decisions, seconds=seconds
        )
        return list(rehearsal.objections())


def _broken_promises(decisions: Sequence[Decision], before: Picture, after: Picture) -> Iterator[Objection]:
    promised = {case: d.verdict is Verdict.SWITCH for d in decisions for case in d.enables}
    for name in (name for name, text in before.settings.items() if after.settings[name] != text):
        loaded_anew = [d for d in decisions if before.states.keys().isdisjoint(d.enables)]
        yield from ((d, f"could break other tests: importing it changes {name}") for d in loaded_anew or decisions)
    scheduled = {case for group in after.schedule for case in group}
    for decision in decisions if scheduled else ():
        for case in (case for case in decision.enables if case in after.states and case not in scheduled):
            yield decision, f"its patch failed a trial: {case} would still be held back"
    idle = {case for d in decisions for case in d.idle}
    for case in sorted((before.states.keys() | after.states.keys()) - idle):
        old, new = before.states.get(case), after.states.get(case)
        like = old or new  # a module that skips itself has no cases
        expected = State("runs", like.xfail, like.ours or promised[case]) if like and case in promised else old
        if new == expected or (old is None and new and new.status == "held"):
            continue
        what = "would still be held back" if case in promised else "would change, and was not measured to fit"
        blamed = [d for d in decisions if case in d.marker.covers]
        blamed = blamed or [d for d in decisions if d.marker.file.endswith(case.partition("::")[0])]
        yield from ((decision, f"its patch failed a trial: {case} {what}") for decision in blamed or decisions)


def _picture(slot: LocalSlot, loading: Loading[Target]) -> Picture:
    with slot.lease(Recipe(loading)) as worker:
        return worker.call(picture, LOAD_LIMITS)
