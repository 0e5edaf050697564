"""What a check has to say beside its verdict."""

import logging
import math
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

LONG = 10.0  # seconds: a longer check says so
_USERS_FRAME = 6  # above `tell`, in a call of `gradcheck` or `gradgradcheck`
_log = logging.getLogger("gradaudit")


class WeakCheckWarning(UserWarning):
    """A call that asked for fast mode passed with less than full mode's strictness."""


@dataclass(frozen=True)
class WeakPass:
    why: str
    hidden: float  # the largest error of one entry that could have gone unseen

    def __str__(self) -> str:
        size = f"up to {self.hidden:.2g}" if math.isfinite(self.hidden) else "any size"
        return f"{self.why}; an error of {size} could have hidden"

    def warning(self) -> WeakCheckWarning:
        return WeakCheckWarning(
            f"A check passed only as strictly as fast mode: {self}. Leave out fast_mode to settle it."
        )


def weakest(passes: Iterable[WeakPass]) -> WeakPass | None:
    return max(passes, key=lambda each: each.hidden, default=None)


listeners: list[Callable[[WeakPass], None]] = []  # where there are any, they are told in place of a warning


def tell(weak: WeakPass) -> None:
    for listener in listeners:
        listener(weak)
    if not listeners:
        warnings.warn(weak.warning(), stacklevel=_USERS_FRAME)


class Stopwatch:
    """Times one call of an entrance, and says once that it is long."""

    def __init__(self, time_limit: float | None = None) -> None:
        self._started = time.perf_counter()
        self.deadline = math.inf if time_limit is None else self._started + time_limit
        self._announced = False

    def read(self) -> float:
        now = time.perf_counter()
        if now - self._started > LONG and not self._announced:
            self.announce(f"A gradient check has run for {now - self._started:,.0f} s, and goes on.")
        return now

    def announce(self, news: str) -> None:
        self._announced = True
        _log.warning(news)
