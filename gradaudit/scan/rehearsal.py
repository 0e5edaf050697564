"""Runs the files that a patch affects, then the whole suite, and blames markers for what newly goes wrong."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gradaudit.scan.stage import FILE_SECONDS, EarlyEnd, Group, Stage, Version
from gradaudit.targets.records import Rehearsed
from gradaudit.workers.slots import LocalSlot

_ONLY_STRICTER = 1 / 4  # the share of the allowance for a patch that frees no test

Objection = tuple[object, str]  # a promise's key, and how it was broken


class Promise(NamedTuple):
    """Cases that a patch changes, and that stand or fall together."""

    key: object
    seconds: Mapping[str, float]  # of each
    starts: bool  # whether code runs that did not before, and not just a stricter check
    imports: bool = False  # whether that includes the top level of a file


class Rehearsal:
    def __init__(
        self,
        slot: LocalSlot,
        root: str,
        before: Version,
        after: Version,
        promises: Sequence[Promise],
        *,
        switches_all: bool = False,
    ):
        """`switches_all` says that the patch reaches every test, and can exempt any by its case."""
        self._switches_all = switches_all
        self._checkout, self._before, self._after, self._promises = slot.pool.checkout, before, after, promises
        self._seconds = {case: seconds for promise in promises for case, seconds in promise.seconds.items()}
        self._started = {case for promise in promises if promise.starts for case in promise.seconds}
        self._ran_before = {case for group in before.schedule for case in group}
        self._stage = Stage(slot, root, self._seconds)
        self.files_not_run = 0  # for lack of time, although they could disturb a freed test or be disturbed by one

    def in_its_files(self, beside: Collection[str] | None = None) -> Iterator[Objection]:
        """Runs the files with changed cases or, of those, the ones that have a case of `beside` too."""
        groups = [group for group in self._after.schedule if not self._seconds.keys().isdisjoint(group)]
        groups = [group for group in groups if beside is None or not set(group).isdisjoint(beside)]
        groups = [[c for c in g if c in self._seconds] if self._started.isdisjoint(g) else g for g in groups]
        for index, rehearsed in enumerate(self._stage.play(self._after, groups, watched=self._started)):
            if isinstance(rehearsed, str):
                yield from self._blame(groups[index], f"its file could not be rehearsed: {rehearsed}")
                continue
            failed = _failures([rehearsed])
            if failed and (failed := self._newly_failed(failed, [groups[index]], self._checkout.changed())):
                yield from self._blame_failures(failed, groups[: index + 1])
            yield from self._leaks(groups[index], rehearsed)

    def in_the_whole_suite(self, allowance: float) -> Iterator[Objection]:
        """Finds what passes between a changed test and all others, as far as the suite gets in so many seconds."""
        groups = self._after.schedule
        unplayed = [g for g in groups if self._started.isdisjoint(g) and not self._seconds.keys() >= set(g)]
        if not self._started:  # so the order of files does not matter, and only a switch reaches other files
            own = [group for group in unplayed if not self._seconds.keys().isdisjoint(group)]
            others = [group for group in unplayed if self._switches_all and self._seconds.keys().isdisjoint(group)]
            groups = unplayed = [*own, *others]
            allowance *= _ONLY_STRICTER
        if not unplayed:
            return
        changed = self._checkout.changed()
        played, stop = self._stage.play_all(Version(self._after.loading, groups), allowance)
        self.files_not_run = sum(group in unplayed for group in groups[len(played) :])
        failed = self._newly_failed(_failures(played), groups, changed)
        if failed and failed.keys().isdisjoint(self._seconds):  # another file's test may just be flaky
            again = _failures(self._stage.play(self._after, _through(failed, groups)))
            failed = {case: why for case, why in failed.items() if case in again}
        if failed:
            yield from self._blame_failures(failed, groups)
        elif stop and self._started and (stop.is_crash or stop.seconds > allowance / 4):
            yield from self._blame_a_stop(stop, groups[: len(played) + 1])

    def _blame_a_stop(self, stop: EarlyEnd, groups: list[Group]) -> Iterator[Objection]:
        """Blames all that ran before a crash or a hang, if that file ends with ease without the patch."""
        suspects = self._owners({case for group in groups for case in group})
        suspects += (promise for promise in self._promises if promise.imports)
        own = self._without_patch(stop.group)
        seconds = FILE_SECONDS if stop.is_crash else stop.seconds / 4
        if suspects and (not own or self._stage.ends(self._before, own, seconds)):
            file = stop.group[0].partition("::")[0]
            yield from ((promise.key, f"with its patch, {file} does not end: {stop.why}") for promise in suspects)

    def _newly_failed(self, failed: dict[str, str], groups: list[Group], changed: list[Path]) -> dict[str, str]:
        """Drops the failures that these groups have without the patch too, unless a changed file may be why."""
        if changed or not (old := failed.keys() & self._ran_before):
            return failed
        without = [own for group in _through(old, groups) if (own := self._without_patch(group))]
        known = _failures(self._stage.play(self._before, without))
        return {case: why for case, why in failed.items() if case not in known}

    def _blame_failures(self, failed: Mapping[str, str], groups: list[Group]) -> Iterator[Objection]:
        """Blames a changed case for its own failure. For the first other one, it looks among those before it."""
        whys = {case: f"with its patch, {case} fails: {text}".partition("\n")[0] for case, text in failed.items()}
        victim, why = next(iter(whys.items()))
        if self._switches_all and victim not in self._seconds:  # it makes a check that the inventory did not foresee
            yield from whys.items()
            return
        if victim in self._seconds:
            for case, own in whys.items():
                is_a_sequel = case != victim and case in self._started and case in _through([victim], groups)[-1]
                if not is_a_sequel:
                    yield from self._blame([case], own)
            return
        *earlier, last = _through([victim], groups)
        groups = [*earlier, last[: last.index(victim) + 1]]
        if self._fails_with([], groups):  # so it is no freed case's run that harms it, but a file's import
            suspects = [promise for promise in self._promises if promise.imports] or self._promises
        else:
            suspects = self._narrowed(self._owners({case for group in groups for case in group}), groups)
        yield from ((promise.key, why) for promise in suspects or self._owners(last) or self._promises)

    def _narrowed(self, suspects: Sequence[Promise], groups: list[Group]) -> Sequence[Promise]:
        """Halves the suspects, for as long as the freed cases of one half make the very last case fail."""
        middle = len(suspects) // 2
        halves = (suspects[:middle], suspects[middle:]) if middle else ()
        guilty = (half for half in halves if self._fails_with(half, groups))
        return [promise for half in guilty for promise in self._narrowed(half, groups)] or suspects

    def _fails_with(self, promises: Sequence[Promise], groups: list[Group]) -> bool:
        """Whether the very last case fails when only these promises' cases are freed, and only their files run."""
        victim, own = groups[-1][-1], {case for promise in promises for case in promise.seconds}
        needed = [group for group in groups if victim in group or not own.isdisjoint(group)]
        kept = [[case for case in group if case in own or case not in self._seconds] for group in needed]
        return victim in _failures(self._stage.play(self._after, kept))

    def _leaks(self, group: Group, rehearsed: Rehearsed) -> Iterator[Objection]:
        """Finds state that freed cases leave to other files, and that the suite does not leave without them."""
        if not rehearsed.changed_by:
            return
        # In a file that runs nothing today, any other test shows what the suite's own fixtures leave.
        stand_ins = [*self._without_patch(self._stage.ended), *(other[0] for other in self._before.schedule)]
        others = self._without_patch(group) or stand_ins[:1]
        # Now its libraries are loaded, which change state too.
        (again,) = self._stage.play(self._after, [group], watched=self._started)
        without = self._stage.play(self._before, [others], watched=())[0] if others else ""
        usual = {} if isinstance(without, str) else without.left
        rehearsed = rehearsed if isinstance(again, str) else again
        for name, case in rehearsed.changed_by.items():
            if usual.get(name) != rehearsed.left.get(name):
                yield from self._blame([case], f"could break later tests: {case} leaves {name} changed")

    def _without_patch(self, group: Group) -> Group:
        return [case for case in group if case in self._ran_before]

    def _owners(self, cases: Collection[str]) -> list[Promise]:
        return [promise for promise in self._promises if not promise.seconds.keys().isdisjoint(cases)]

    def _blame(self, cases: Collection[str], why: str) -> list[Objection]:
        return [(promise.key, why) for promise in self._owners(cases)]


def _failures(played: Iterable[Rehearsed | str]) -> dict[str, str]:
    """Gives the message of each case that failed, in order."""
    endings = (item for group in played if not isinstance(group, str) for item in group.endings.items())
    return {case: ending.message for case, ending in endings if not ending.outcome.ran_well}


def _through(cases: Collection[str], groups: list[Group]) -> list[Group]:
    """Cuts off the groups after the last that has one of the cases."""
    return groups[: max(index for index, group in enumerate(groups) if not set(group).isdisjoint(cases)) + 1]
