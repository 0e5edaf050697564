"""Runs the files that a patch affects, in one process and in order, and blames markers for what newly goes wrong."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from gradaudit.common import clock
from gradaudit.common.records import Outcome
from gradaudit.common.words import last_line
from gradaudit.targets.interface import Target
from gradaudit.targets.records import Rehearsed
from gradaudit.workers import serving
from gradaudit.workers.pool import LOAD_LIMITS, Recipe
from gradaudit.workers.process import Limits, Worker, WorkerLost
from gradaudit.workers.remote import RemoteModule
from gradaudit.workers.serving import Loading
from gradaudit.workers.slots import LocalSlot

if TYPE_CHECKING:
    from gradaudit.scan.worker import rehearsing
else:
    rehearsing = RemoteModule("gradaudit.scan.worker.rehearsing")

FILE_SECONDS = 120  # for one file, beyond twice the measured time of its freed cases
TOTAL_SECONDS = 900  # for one patch, likewise
_GRACE = 5
_MOST_BYSTANDERS = 500  # other tests that are run in the files where checks only get stricter

Group = list[str]  # the cases of one file
Objection = tuple[object, str]  # a promise's key, and how it was broken


class Promise(NamedTuple):
    """Cases that a patch changes, and that stand or fall together."""

    key: object
    seconds: Mapping[str, float]  # of each
    starts: bool  # whether code runs that did not before, and not just a stricter check


class Version(NamedTuple):
    """The target with or without the patch."""

    loading: Loading[Target]
    schedule: list[Group]


@dataclass(kw_only=True)
class Rehearsal:
    slot: LocalSlot
    root: str
    before: Version
    after: Version
    promises: Sequence[Promise]
    _libraries: dict[str, None] = field(default_factory=dict)
    _ended: list[str] = field(default_factory=list)  # the cases that are known to end in time

    def objections(self) -> Iterator[Objection]:
        self.seconds = {case: seconds for promise in self.promises for case, seconds in promise.seconds.items()}
        self._started = {case for promise in self.promises if promise.starts for case in promise.seconds}
        self._deadline = clock.now() + TOTAL_SECONDS + 2 * sum(self.seconds.values())
        self._ran_before = {case for group in self.before.schedule for case in group}
        groups = [group for group in self.after.schedule if not self.seconds.keys().isdisjoint(group)]
        only_stricter = sum(len(group) for group in groups if self._started.isdisjoint(group))
        if only_stricter > _MOST_BYSTANDERS + len(self.seconds):
            groups = [[c for c in g if c in self.seconds] if self._started.isdisjoint(g) else g for g in groups]
        for index, rehearsed in enumerate(self._play(self.after, groups)):
            if isinstance(rehearsed, str):
                yield from self._blame(groups[index], f"its file could not be rehearsed: {rehearsed}")
            else:
                yield from self._failures(groups[: index + 1], rehearsed)
                yield from self._leaks(groups[index], rehearsed)

    def _failures(self, groups: list[Group], rehearsed: Rehearsed) -> Iterator[Objection]:
        """Looks into the failures of the last group."""
        failed = {case: ending.message for case, ending in rehearsed.endings.items() if not ending.outcome.ran_well}
        # If cases have changed files, a failure without the patch may be their doing too.
        if failed.keys() & self._ran_before and not self.slot.pool.checkout.changed():
            (without,) = self._play(self.before, [self._without_patch(groups[-1])])
            known = {} if isinstance(without, str) else without.endings
            failed = {case: why for case, why in failed.items() if case not in known or known[case].outcome.ran_well}
        if not failed:
            return
        whys = {case: f"with its patch, {case} fails: {text}".partition("\n")[0] for case, text in failed.items()}
        victim, why = next(iter(whys.items()))
        if victim in self.seconds:
            for case in (case for case in whys if case == victim or case not in self._started):
                yield from self._blame([case], whys[case])
            return
        neighbours = self._owners(groups[-1])
        groups = [*groups[:-1], groups[-1][: groups[-1].index(victim) + 1]]
        suspects = self._owners({case for group in groups for case in group})
        yield from ((promise.key, why) for promise in self._narrowed(suspects or neighbours, groups))

    def _narrowed(self, suspects: list[Promise], groups: list[Group]) -> list[Promise]:
        """Halves the suspects, for as long as the freed cases of one half make the very last case fail."""
        middle, victim = len(suspects) // 2, groups[-1][-1]
        for half in (suspects[middle:], suspects[:middle]) if middle else ():
            own = {case for promise in half for case in promise.seconds}
            needed = [group for group in groups if victim in group or not own.isdisjoint(group)]
            kept = [[case for case in group if case in own or case not in self.seconds] for group in needed]
            last = self._play(self.after, kept)[-1]
            if not isinstance(last, str) and not last.endings[victim].outcome.ran_well:
                return self._narrowed(half, groups)
        return suspects

    def _leaks(self, group: Group, rehearsed: Rehearsed) -> Iterator[Objection]:
        """Finds state that freed cases leave to other files, and that the suite does not leave without them."""
        if not rehearsed.changed_by:
            return
        # In a file that runs nothing today, any other test shows what the suite's own fixtures leave.
        stand_ins = [*self._without_patch(self._ended), *(other[0] for other in self.before.schedule)]
        others = self._without_patch(group) or stand_ins[:1]
        (again,) = self._play(self.after, [group])  # now with its libraries loaded, which change state too
        without = self._play(self.before, [others])[0] if others else ""
        usual = {} if isinstance(without, str) else without.left
        rehearsed = rehearsed if isinstance(again, str) else again
        for name, case in rehearsed.changed_by.items():
            if usual.get(name) != rehearsed.left.get(name):
                yield from self._blame([case], f"could break later tests: {case} leaves {name} changed")

    def _without_patch(self, group: Group) -> Group:
        return [case for case in group if case in self._ran_before]

    def _owners(self, cases: Collection[str]) -> list[Promise]:
        return [promise for promise in self.promises if not promise.seconds.keys().isdisjoint(cases)]

    def _blame(self, cases: Collection[str], why: str) -> list[Objection]:
        return [(promise.key, why) for promise in self._owners(cases)]

    def _play(self, version: Version, groups: list[Group]) -> list[Rehearsed | str]:
        """Gives how each group went, or why it did not end. After one that did not, a new process goes on."""
        played: list[Rehearsed | str] = []
        while len(played) < len(groups):
            if clock.now() > self._deadline:
                return played + ["the time for rehearsing ran out"] * (len(groups) - len(played))
            with self.slot.lease(Recipe(version.loading)) as worker:
                worker.call(serving.preload, LOAD_LIMITS, *self._libraries)
                with self.slot.pool.checkout.turn(self.root, worker.close, alone=True) as turn:
                    for group in groups[len(played) :]:
                        played.append(self._play_one(worker, group, turn.journal, goes_on=group is not groups[-1]))
                        if isinstance(played[-1], str) or clock.now() > self._deadline:
                            break
                    worker.dismiss()
        return played

    def _play_one(self, worker: Worker[Target], group: Group, journal: Path, *, goes_on: bool) -> Rehearsed | str:
        freed = self._started.intersection(group)
        seconds = FILE_SECONDS + 2 * sum(self.seconds.get(case, 0.0) for case in group)
        limits = Limits(seconds=seconds + _GRACE, memory=psutil.virtual_memory().available)
        try:
            rehearsed, libraries = worker.call(
                rehearsing.rehearse, limits, group, freed, goes_on=goes_on, seconds=seconds, journal=journal
            )
        except WorkerLost as lost:
            return lost.message
        except RuntimeError as error:  # such as `pytest.exit` in a test
            return last_line(str(error))
        self._libraries.update(dict.fromkeys(libraries))
        ended = [case for case, ending in rehearsed.endings.items() if ending.outcome is not Outcome.TIMEOUT]
        self._ended += ended
        return rehearsed if len(ended) == len(group) else f"{group[len(ended)]} had not ended after {seconds:.0f} s"
