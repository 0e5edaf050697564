"""Spreads jobs over slots. A slot runs one job at a time, here or on another machine."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeVar

import psutil

from gradaudit.common.errors import InputError
from gradaudit.workers.pool import Pool, Recipe
from gradaudit.workers.process import Worker

Loaded = TypeVar("Loaded")
Job = TypeVar("Job")
Result = TypeVar("Result")


class SlotLost(Exception):
    """The slot's machine has gone. That says nothing about the job."""


class Slot(Protocol):
    @property
    def device(self) -> str: ...

    def run(self, task: Callable[["LocalSlot", Job], Result], job: Job) -> Result: ...


@dataclass(frozen=True)
class LocalSlot:
    """A slot on this machine: a core, or a GPU to itself."""

    pool: Pool
    gpu: int | None = None

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else "cuda"

    def lease(self, recipe: Recipe[Loaded]) -> AbstractContextManager[Worker[Loaded]]:
        return self.pool.lease(recipe, self.gpu)

    def run(self, task: Callable[["LocalSlot", Job], Result], job: Job) -> Result:
        return task(self, job)


def default_jobs() -> int:
    """Counts the physical cores that we may use: two cases on one core's threads would slow each other."""
    process = psutil.Process()
    allowed = len(process.cpu_affinity() or ()) if hasattr(process, "cpu_affinity") else 0
    return min(filter(None, [allowed, psutil.cpu_count(logical=False)]), default=1)


def drain(
    slots: Sequence[Slot], task: Callable[[LocalSlot, Job], Result], jobs: Mapping[str, Iterator[Job]]
) -> Iterator[Result | None]:
    """Yields results as they come, and None now and then in between.

    A job is drawn only when a slot is free, so its iterator can take earlier results into account.
    """
    free = list(slots)
    returned: dict[str, deque[Job]] = {device: deque() for device in jobs}
    running: dict[Future[Result], tuple[Slot, Job]] = {}
    threads = ThreadPoolExecutor(max(1, len(slots)))
    try:
        while True:
            for slot in [slot for slot in free if slot.device in jobs]:
                again = returned[slot.device]
                job = again.popleft() if again else next(jobs[slot.device], None)
                if job is not None:
                    free.remove(slot)
                    running[threads.submit(slot.run, task, job)] = slot, job
            if not running:
                break
            done = wait(running, timeout=0.25, return_when=FIRST_COMPLETED).done
            if not done:
                yield None
            for future in done:
                slot, job = running.pop(future)
                if isinstance(future.exception(), SlotLost):
                    returned[slot.device].append(job)
                else:
                    free.append(slot)
                    yield future.result()
    finally:
        threads.shutdown(wait=False)
    if any(returned.values()):
        raise InputError("Every machine that could run the remaining cases has gone. Run again to resume.")
