"""The inventory: runs each test that may reach a checker once, in order, a run of neighbours to each worker."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gradaudit.common.records import Outcome
from gradaudit.common.words import last_line
from gradaudit.scan.measure import GRACE
from gradaudit.targets.interface import Target
from gradaudit.targets.records import Watched
from gradaudit.workers.pool import Recipe
from gradaudit.workers.process import Limits, Worker, WorkerLost
from gradaudit.workers.remote import RemoteModule
from gradaudit.workers.serving import Loading
from gradaudit.workers.slots import LocalSlot

if TYPE_CHECKING:
    from gradaudit.scan.worker import timing, watching
else:
    timing = RemoteModule("gradaudit.scan.worker.timing")
    watching = RemoteModule("gradaudit.scan.worker.watching")

_MOST_TO_A_WORKER = 128


@dataclass(frozen=True, kw_only=True)
class WatchJob:
    loading: Loading[Target]
    tests: tuple[Watched, ...]
    seconds: float  # the limit of each test
    memory: int
    root: str


def split(tests: Iterable[Watched], slots: int) -> Iterator[tuple[Watched, ...]]:
    """Splits them into runs of neighbours, short enough that every slot has work."""
    tests = tuple(tests)
    size = max(1, min(_MOST_TO_A_WORKER, len(tests) // (4 * slots)))
    return (tests[start : start + size] for start in range(0, len(tests), size))


def watch(slot: LocalSlot, job: WatchJob) -> tuple[list[Watched], dict[str, str]]:
    """Also gives the hashes of the project's files that the tests imported."""
    watcher, seen = _Watcher(slot, job), list[Watched]()
    while len(seen) < len(job.tests):
        *passed, last = watcher.until_one_fails(job.tests[len(seen) :], audits=True)
        if last.outcome.failed:  # the auditor's own calls may be to blame, or an earlier test
            (plain,) = watcher.until_one_fails((job.tests[len(seen) + len(passed)],), audits=False)
            last = last if plain.outcome.failed else replace(plain, sites=tuple(s for s in last.sites if s.runs))
        seen += [*passed, last]
    return seen, watcher.sources


class _Watcher:
    def __init__(self, slot: LocalSlot, job: WatchJob) -> None:
        self._slot, self._job, self._alone = slot, job, False
        self.sources: dict[str, str] = {}

    def until_one_fails(self, tests: tuple[Watched, ...], *, audits: bool) -> list[Watched]:
        slot, seen = self._slot, []
        with (
            slot.lease(Recipe(self._job.loading, timing.warm)) as worker,
            slot.pool.checkout.turn(self._job.root, worker.close, alone=self._alone) as turn,
        ):
            for test, following in zip(tests, [*(test.id for test in tests[1:]), None], strict=True):
                seen.append(self._run(worker, test, following, turn.journal, audits=audits))
                if not seen[-1].outcome.ran_well:
                    break
            worker.dismiss()
        self._alone |= turn.littered
        return self.until_one_fails(tests, audits=audits) if turn.is_void else seen

    def _run(
        self, worker: Worker[Target], test: Watched, following: str | None, journal: Path, *, audits: bool
    ) -> Watched:
        job = self._job
        limits = Limits(seconds=job.seconds + GRACE[test.device], memory=job.memory)
        try:
            seen, libraries, sources = worker.call(
                watching.watch, limits, test, following, audits=audits, seconds=job.seconds, journal=journal
            )
        except WorkerLost as lost:
            return replace(test, outcome=lost.outcome, message=lost.message, sites=())
        except RuntimeError as error:  # such as `pytest.exit` in a test
            return replace(test, outcome=Outcome.ERROR, message=last_line(str(error)), sites=())
        self._slot.pool.learn(job.loading, self._slot.gpu, libraries)
        self.sources |= sources
        return seen
