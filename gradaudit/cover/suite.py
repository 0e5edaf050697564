"""Runs the suite once, in its own order. After a test that kills its worker, another goes on with the next."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import psutil

from gradaudit.common.words import summarize
from gradaudit.cover import journal
from gradaudit.render.terminal import Progress
from gradaudit.targets.records import TargetSpec
from gradaudit.workers.pool import LOAD_LIMITS, Recipe
from gradaudit.workers.process import Limits, WorkerLost
from gradaudit.workers.remote import RemoteModule
from gradaudit.workers.slots import LocalSlot

if TYPE_CHECKING:
    from gradaudit.cover.worker import session
else:
    session = RemoteModule("gradaudit.cover.worker.session")


@dataclass(frozen=True)
class WatchedLoading:
    """Collects the suite with its backwards watched. Replays need that too, for the classes that tests define."""

    spec: TargetSpec
    root: Path
    also: tuple[str, ...]
    folder: Path  # for the journal and the snapshots
    traces: Path  # for the journal of the files that the suite makes

    def load(self, serve: Callable[["session.WatchedSuite"], NoReturn]) -> NoReturn:
        from gradaudit.cover.worker.session import open_suite

        open_suite(serve, self)


def run_suite(
    slot: LocalSlot, loading: WatchedLoading, timeout: float, progress: Progress, problems: list[str]
) -> None:
    """Fills the journal as it goes, and the empty `problems` with what kept tests from running to their end."""
    with slot.lease(Recipe(loading)) as worker:
        total, uncollected = worker.call(session.collected, LOAD_LIMITS)
    problems += uncollected
    first, lost = 0, []
    while first < total:
        offset, beats = journal.length(loading.folder), count(first)
        limits = Limits(
            seconds=timeout,
            memory=psutil.virtual_memory().available,
            on_heartbeat=lambda: progress("Running the tests", next(beats), total),  # noqa: B023
        )
        with slot.lease(Recipe(loading)) as worker:
            try:
                why = worker.call(session.run, limits, first)
            except WorkerLost as error:
                why = error.message
            worker.close()  # tests have left their state in it
        if not why:
            break
        started = [event for event in journal.events(loading.folder, offset) if isinstance(event, journal.Started)]
        lost.append(f"{started[-1].test if started else 'a test'} ({why})")
        first = (started[-1].number if started else first) + 1
        problems[len(uncollected) :] = [f"Did not run to its end: {summarize(lost)}"]
