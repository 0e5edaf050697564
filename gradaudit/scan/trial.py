"""Tries a patch before it is offered: loads the target with the patched files, compares, and rehearses."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path

import psutil
from msgspec.structs import replace

from gradaudit.common.errors import InputError
from gradaudit.scan.decide import Decision
from gradaudit.scan.evidence import Evidence
from gradaudit.scan.measure import Job, measure
from gradaudit.scan.records import Engine, Results, Verdict
from gradaudit.scan.rehearsal import Objection, Promise, Rehearsal
from gradaudit.scan.stage import Version
from gradaudit.scan.worker.survey import Picture, picture
from gradaudit.source.patch import Changes
from gradaudit.source.users import Users
from gradaudit.targets.interface import Routing, Target
from gradaudit.targets.kinds import kind_of
from gradaudit.targets.records import Lift, TargetSpec, Watched, plain_id
from gradaudit.workers.pool import LOAD_LIMITS, Recipe
from gradaudit.workers.process import WorkerLost
from gradaudit.workers.serving import Loading
from gradaudit.workers.slots import LocalSlot


@dataclass(frozen=True)
class Offer:
    """What one patch is to do."""

    decisions: Sequence[Decision]
    routing: Routing = field(default_factory=Routing)
    routed: Sequence[Watched] = ()  # the tests that `routing` sends to our checker

    @property
    def files(self) -> set[str]:
        markers = [decision.marker for decision in self.decisions]
        calls = (call.file for marker in markers for call in marker.calls)
        return {*(marker.file for marker in markers), *calls, *(file for file, _ in self.routing.marked)}

    @property
    def keys(self) -> list[object]:
        """Gives what to object to if the patch fails as a whole."""
        return [decision.marker.key for decision in self.decisions] or [self.routing]


@dataclass
class Tried:
    # By marker, case or routing: how the patch broke its promise.
    objections: dict[object, str] = field(default_factory=dict)
    emptied: list[str] = field(default_factory=list)  # the CI commands that it leaves without a test


@dataclass(kw_only=True)
class Trial:
    slots: Sequence[LocalSlot]  # one for each device
    results: Results
    spec: TargetSpec
    root: str
    evidence: Evidence
    files_not_run: int = 0  # once the whole suite has proved too long, it is not tried again

    def of(self, offer: Offer, changes: Changes) -> Tried:
        enabled = (*(case for d in offer.decisions for case in d.enables), *(test.id for test in offer.routed))
        devices = {self.evidence.cases[case].device for case in enabled}
        loadings = [self.results.target_kind.ordinary_loading(self.spec, patch) for patch in ({}, changes)]
        tried, imported, found = Tried(), set[str](), list[Objection]()
        for slot in [slot for slot in self.slots if slot.device in devices] or self.slots[:1]:
            try:
                before, after = _pictures(slot, loadings)
            except (InputError, WorkerLost) as error:
                keys = [offer.routing] if any(offer.routing) else offer.keys
                return Tried(dict.fromkeys(keys, f"its patch could not be tried: {error}"))
            imported |= after.imported
            tried.emptied = [title for title, job in before.jobs.items() if job.cases and not after.jobs[title].cases]
            old, new = Version(loadings[0], before.schedule), Version(loadings[1], after.schedule)
            promises = list(self._promises(offer, before))
            rehearsal = Rehearsal(slot, self.root, old, new, promises, switches_all=bool(offer.routing.config))
            stages = (
                _broken_promises(offer, self._excused(offer), before, after),
                _left_without_a_job(offer, before, after),
                self._weakened(offer, slot, old.loading, before),
                rehearsal.in_its_files(),
                self._in_the_whole_suite(rehearsal),
                self._under_pytest(promises, changes, slot),
            )
            found += next(filter(None, map(list, stages)), [])
        why = "its patch could not be tried: another copy of the file was imported"
        files = {d.marker.key: d.marker.file for d in offer.decisions if d.marker.file in changes}
        found[:0] = [(key, why) for key, file in files.items() if file not in imported]
        tried.objections = dict(reversed(found))
        return tried

    def on_top(self, offer: Offer, earlier: Changes, both: Changes) -> Tried:
        """Rehearses a patch that holds alone after the earlier ones, in the files where those free tests."""
        kind, found = self.results.target_kind, list[Objection]()
        loadings = [kind.ordinary_loading(self.spec, patch) for patch in ({}, earlier, both)]
        for slot in self.slots if self.results.tests else ():
            try:
                today, before, after = _pictures(slot, loadings)
            except (InputError, WorkerLost) as error:
                return Tried(dict.fromkeys(offer.keys, f"it could not be tried after the other patches: {error}"))
            ran = {case for group in today.schedule for case in group}
            freed = [case for group in before.schedule for case in group if case not in ran]
            promises = list(self._promises(offer, before))
            if offer.routing.config:  # it sends those to our checker too
                promises += (Promise(case, {case: self.results.policy.budget}, starts=False) for case in freed)
            old, new = Version(loadings[1], before.schedule), Version(loadings[2], after.schedule)
            rehearsal = Rehearsal(slot, self.root, old, new, promises)
            if freed:
                found += list(rehearsal.in_its_files(beside=freed)) or self._in_the_whole_suite(rehearsal)
        return Tried(dict(reversed(found)))

    def _in_the_whole_suite(self, rehearsal: Rehearsal) -> Iterator[Objection]:
        if not self.files_not_run:
            found = list(rehearsal.in_the_whole_suite(self.results.policy.rehearsal))
            self.files_not_run = 0 if found else rehearsal.files_not_run
            yield from found

    def _under_pytest(self, promises: Sequence[Promise], changes: Changes, slot: LocalSlot) -> Iterator[Objection]:
        """Rehearses a database's freed cases, with the others of their ops, as the project's own tests run them."""
        if not (spec := self.results.target_kind.as_tests(self.spec, Users(Path(self.root)))):
            return
        loadings = [kind_of(spec).ordinary_loading(spec, patch) for patch in ({}, changes)]
        try:
            pictures = _pictures(slot, loadings)
        except (InputError, WorkerLost) as error:
            yield from ((promise.key, f"its patch could not be tried: {error}") for promise in promises)
            return
        known = self.evidence.cases
        ops = {known[case].op for promise in promises for case in promise.seconds}
        cases = {test: test.partition("[")[2].rpartition("]")[0] for test in pictures[1].states}
        tests = {test for test, case in cases.items() if case in known and known[case].op in ops}
        schedules = ([own for group in each.schedule if (own := [t for t in group if t in tests])] for each in pictures)
        before, after = map(Version, loadings, schedules)
        as_tests = [
            p._replace(seconds={t: p.seconds[cases[t]] for t in tests if cases[t] in p.seconds}) for p in promises
        ]
        yield from Rehearsal(slot, self.root, before, after, as_tests).in_its_files()

    def _promises(self, offer: Offer, before: Picture) -> Iterator[Promise]:
        """Gives one for each marker. The cases of a helper's default, and routed tests, can fail one by one."""
        for decision in offer.decisions:
            marker, patch = decision.marker, decision.verdict.patch
            assert patch
            rows = {case: self.evidence.worst(case, patch.engine) for case in decision.enables}
            seconds = {case: row.worst if row else 0.0 for case, row in rows.items()}
            if marker.calls:
                yield from (Promise(case, {plain_id(case): own}, starts=False) for case, own in seconds.items())
            else:
                plain = {plain_id(case): own for case, own in seconds.items()}
                imports = not plain.keys() <= before.states.keys()
                yield Promise(marker.key, plain, starts=marker.action != "fast_mode", imports=imports)
        yield from (Promise(test.id, {test.id: test.seconds_ours}, starts=False) for test in offer.routed)

    def _weakened(self, offer: Offer, slot: LocalSlot, today: Loading[Target], before: Picture) -> Iterator[Objection]:
        """Finds what is called slow because it asks for torch's slow mode: with it, a test makes more full checks."""
        for decision in offer.decisions if self.results.tests else ():
            rows = (self.evidence.worst(case, Engine.TORCH) for case in decision.enables)
            fast = (row for row in rows if row and row.fast_checks and row.device == slot.device)
            row = next((row for row in fast if row.plain in before.states), None)
            if row and decision.marker.action == "skip":
                job = Job(
                    loading=today,
                    reuses_workers=False,
                    case=replace(row, lift=Lift.NOTHING),
                    engine=Engine.TORCH,
                    seconds=self.results.policy.budget,
                    memory=psutil.virtual_memory().available,
                    root=self.root,
                    runs=1,
                )
                if (measure(slot, job)[0].full_checks or 0) > (row.full_checks or 0):
                    yield decision.marker.key, f"it asks for full mode: without it, {row.plain} would run in fast mode"

    def _excused(self, offer: Offer) -> set[str]:
        """Finds the cases whose state cannot be foretold: idle or routed ones, and those that two patches hold."""
        skips = [marker for marker in self.results.markers if marker.candidate and marker.action == "skip"]
        for_time = {plain_id(case) for marker in skips if not marker.review for case in marker.covers}
        for_review = {plain_id(case) for marker in skips if marker.review for case in marker.covers}
        routed = {test.id for test in self.results.tests if (test.file, test.line) in offer.routing.marked}
        return {plain_id(case) for d in offer.decisions for case in d.idle} | routed | (for_time & for_review)


def _broken_promises(offer: Offer, excused: Collection[str], before: Picture, after: Picture) -> Iterator[Objection]:
    promised = [(d, plain_id(case)) for d in offer.decisions for case in d.enables]
    for name in (name for name, text in before.settings.items() if after.settings[name] != text):
        loaded_anew = [d.marker.key for d, case in promised if case not in before.states]
        yield from ((key, f"could break other tests: importing it changes {name}") for key in loaded_anew or offer.keys)
    scheduled = {case for group in after.schedule for case in group}
    expected = dict(before.states)
    for decision, case in promised:
        if state := expected.get(case) or after.states.get(case):  # a module that skips itself has no cases
            frees = decision.marker.action == "skip" and not decision.marker.gated
            unpins = decision.marker.action == "fast_mode" and not (decision.marker.review and decision.marker.gated)
            expected[case] = state._replace(
                held=state.held and not frees,
                pinned=state.pinned and not unpins,
                ours=state.ours or decision.verdict is Verdict.SWITCH,
            )
            if frees and scheduled and case not in scheduled and case not in excused:
                yield decision.marker.key, f"its patch failed a trial: {case} would still be held back"
    for case in sorted((before.states.keys() | after.states.keys()).difference(excused)):
        old, new = expected.get(case), after.states.get(case)
        if new == old or (new and new.held and (old is None or old.held)):
            continue
        blamed = [d for d, own in promised if own == case]
        what = "would still be held back" if blamed else "would change, and was not measured to fit"
        blamed = blamed or [d for d in offer.decisions if case + d.marker.lift.suffix in d.marker.covers]
        blamed = blamed or [d for d in offer.decisions if d.marker.file.endswith(case.partition("::")[0])]
        for key in [decision.marker.key for decision in blamed] or offer.keys:
            yield key, f"its patch failed a trial: {case} {what}"


def _left_without_a_job(offer: Offer, before: Picture, after: Picture) -> Iterator[Objection]:
    """Finds the cases that CI selects today, as by their mark, and that none of its commands would select."""
    for decision, (title, job) in product(offer.decisions, before.jobs.items()):
        for case in sorted(job.cases.intersection(map(plain_id, decision.enables))):
            if not any(other.stands_in_for(job, case) for other in after.jobs.values()):
                yield decision.marker.key, f"without it, no CI job would run {case} as {title} does"


def _pictures(slot: LocalSlot, loadings: Sequence[Loading[Target]]) -> list[Picture]:
    with ThreadPoolExecutor() as threads:
        return list(threads.map(partial(_picture, slot), loadings))


def _picture(slot: LocalSlot, loading: Loading[Target]) -> Picture:
    with slot.lease(Recipe(loading)) as worker:
        return worker.call(picture, LOAD_LIMITS)
