"""Runs files of cases as an ordinary run does: in one process and in order, within limits of time."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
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

Group = list[str]  # the cases of one file


class Version(NamedTuple):
    """The target with or without the patch."""

    loading: Loading[Target]
    schedule: list[Group]


class EarlyEnd(NamedTuple):
    """Where a run of the whole schedule ended early."""

    group: Group
    why: str
    seconds: float  # that the group was given
    is_crash: bool


class Stage:
    def __init__(self, slot: LocalSlot, root: str, seconds: Mapping[str, float]) -> None:
        """`seconds` are those of the cases that the patch changes."""
        self._slot, self._root, self._seconds = slot, root, seconds
        self._deadline = clock.now() + TOTAL_SECONDS + 2 * sum(seconds.values())
        self._libraries: dict[str, None] = {}
        self.ended: list[str] = []  # the cases that are known to end in time

    def play(
        self, version: Version, groups: list[Group], watched: Collection[str] | None = None
    ) -> list[Rehearsed | str]:
        """Gives how each group went, or why it did not end. After one that did not, a new process goes on.

        With `watched`, it also tells what state each group leaves, and which of those cases changed it.
        """
        played: list[Rehearsed | str] = []
        while len(played) < len(groups):
            if clock.now() > self._deadline:
                return played + ["the time for rehearsing ran out"] * (len(groups) - len(played))
            with self._process(version) as (worker, journal):
                for group in groups[len(played) :]:
                    seconds = FILE_SECONDS + self._own_seconds(group)
                    played.append(self._one(worker, journal, group, watched, seconds, goes_on=group is not groups[-1]))
                    if isinstance(played[-1], str) or clock.now() > self._deadline:
                        break
        return played

    def play_all(self, version: Version, allowance: float) -> tuple[list[Rehearsed], EarlyEnd | None]:
        """Plays the whole schedule, for so many seconds beyond those of the changed cases."""
        played: list[Rehearsed] = []
        self._deadline += 4 * allowance  # for this run, and for those that look into a failure
        left = allowance
        with self._process(version) as (worker, journal):
            for group in version.schedule:
                left = max(left + self._own_seconds(group), 1e-3)
                start = clock.now()
                rehearsed = self._one(worker, journal, group, None, left, goes_on=group is not version.schedule[-1])
                if isinstance(rehearsed, str):
                    return played, EarlyEnd(
                        group, rehearsed, left, is_crash=not worker.alive and clock.now() - start < left
                    )
                played.append(rehearsed)
                left -= rehearsed.seconds
        return played, None

    def ends(self, version: Version, group: Group, seconds: float) -> bool:
        with self._process(version) as (worker, journal):
            return not isinstance(self._one(worker, journal, group, None, seconds, goes_on=False), str)

    def _own_seconds(self, group: Group) -> float:
        return 2 * sum(self._seconds.get(case, 0.0) for case in group)

    @contextmanager
    def _process(self, version: Version) -> Iterator[tuple[Worker[Target], Path]]:
        """Gives a fresh worker that has the checkout to itself, and the journal of the files that it makes."""
        with self._slot.lease(Recipe(version.loading)) as worker:
            worker.call(serving.preload, LOAD_LIMITS, *self._libraries)
            with self._slot.pool.checkout.turn(self._root, worker.close, alone=True) as turn:
                yield worker, turn.journal
                worker.dismiss()

    def _one(
        self,
        worker: Worker[Target],
        journal: Path,
        group: Group,
        watched: Collection[str] | None,
        seconds: float,
        *,
        goes_on: bool,
    ) -> Rehearsed | str:
        limits = Limits(seconds=seconds + _GRACE, memory=psutil.virtual_memory().available)
        own = None if watched is None else set(group).intersection(watched)
        try:
            rehearsed, libraries = worker.call(
                rehearsing.rehearse, limits, group, own, goes_on=goes_on, seconds=seconds, journal=journal
            )
        except WorkerLost as lost:
            return lost.message
        except RuntimeError as error:  # such as `pytest.exit` in a test
            return last_line(str(error))
        self._libraries.update(dict.fromkeys(libraries))
        ended = [case for case, ending in rehearsed.endings.items() if ending.outcome is not Outcome.TIMEOUT]
        self.ended += ended
        return rehearsed if len(ended) == len(group) else f"{group[len(ended)]} had not ended after {seconds:.0f} s"
