"""Inside a worker: one process's sample of a case, taken so that a busy machine moves it little."""

import ctypes
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch.utils.benchmark import Timer

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SETTLE_CALLS, _SETTLE_SECONDS = 40, 0.1


class Usage(NamedTuple):
    cpu: float  # seconds, over all threads
    sleeps: int  # how often the calling thread gave up its core of its own accord
    faults: int = 0

    @classmethod
    def now(cls) -> "Usage":
        used = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
        return cls(time.process_time(), used.ru_nvcsw, used.ru_minflt)


def own_time(wall: float, start: Usage, end: Usage) -> float:
    """Leaves out the wait for a core: code that never slept, yet got less CPU time than wall time, was waiting."""
    cpu = end.cpu - start.cpu
    return min(wall, cpu) if end.sleeps == start.sleeps and cpu > 0 else wall


def sample(function: Callable[[], object], device: str, threads: int, min_time: float) -> tuple[float, float]:
    """Times a call in the fastest block of calls, and the yardstick around the calmest. Noise only adds time."""
    start, pace = Usage.now(), 0.0
    blocks: list[float] = []
    paces: list[float] = []

    def begin() -> None:
        nonlocal start, pace
        pace = yardstick()
        start = Usage.now()

    def end(calls: int, wall: float) -> None:
        blocks.append((own_time(wall, start, Usage.now()) if device == "cpu" else wall) / calls)
        paces.append(max(pace, yardstick()))

    clock = time.perf_counter if device == "cpu" else _after_synchronizing
    timer = Timer("call()", "begin()", timer=clock, globals={"call": function, "begin": begin}, num_threads=threads)
    settle(function)
    timer.blocked_autorange(end, min_run_time=min_time)  # type: ignore[arg-type]
    return min(blocks), min(paces)


def settle(function: Callable[[], object]) -> None:
    """Calls until no new page is touched. The first call builds plans, and the heap may grow for twenty more."""
    deadline, quiet = time.process_time() + _SETTLE_SECONDS, 0
    for _ in range(_SETTLE_CALLS):
        faults = Usage.now().faults
        function()
        quiet = quiet + 1 if Usage.now().faults == faults else 0
        if quiet == 3 or time.process_time() > deadline:
            break


def yardstick() -> float:
    """Times a loop that no change to torch or to an op can touch, to tell how fast the machine is just now."""

    def once() -> float:
        start = time.perf_counter()
        sum(number * number for number in range(2000))
        return time.perf_counter() - start

    return min(once() for _ in range(3))


def keep_freed_memory() -> None:
    """Has glibc keep it. By default that is down to the luck of the heap, and the page faults can double a time."""
    with suppress(AttributeError):  # not glibc
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _after_synchronizing() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()
