"""The clock that cases are timed and stopped by. Call it through the module, so that tests can replace it."""

import signal
import time
from collections.abc import Callable

_REPEAT_SECONDS = 0.05


def now() -> float:
    return time.perf_counter()


def set_alarm(seconds: float, ring: Callable[[], None]) -> None:
    """Calls `ring` in the main thread after so many seconds, and then again and again."""
    signal.signal(signal.SIGALRM, lambda *_: ring())
    signal.setitimer(signal.ITIMER_REAL, seconds, _REPEAT_SECONDS)


def cancel_alarm() -> None:
    signal.setitimer(signal.ITIMER_REAL, 0)
