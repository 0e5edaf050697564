"""Stops a run at its time limit, or as soon as its pace shows that it cannot end in time."""

import math
from collections.abc import Callable
from typing import Any

import torch

from gradaudit.common import clock
from gradaudit.common.records import Cause, Ending
from gradaudit.targets.endings import OverTime
from gradaudit.workers.serving import heartbeat

_PATIENCE = 0.05  # the share of its limit that any run gets, to find its pace
_HOPELESS = 1.2  # a run is stopped early once it cannot end within this many times its limit
_LONGEST_PAUSE = 60.0  # seconds
_STRETCH = 8  # calls that are timed together; the quickest stretch sets the pace
_WARMING_STRETCHES = 5


class Alarm:
    """Rings again and again, because unittest and pytest catch the first ring and go on to the next subtest."""

    armed = False
    uncharged = 0.0  # seconds for which it stood still
    _rang_at: float | None = None
    _paused_at: float | None = None

    def set(self, seconds: float) -> None:
        self.armed, self._start, self._limit = True, clock.now(), seconds
        clock.set_alarm(seconds, self._ring)

    def pause(self) -> None:
        if self.armed and self._rang_at is None:
            self._paused_at = clock.now()
            clock.set_alarm(_LONGEST_PAUSE, self._ring)
            heartbeat(_LONGEST_PAUSE)

    def resume(self) -> None:
        if self._paused_at is not None and self._rang_at is None:
            self.uncharged += clock.now() - self._paused_at
            self._paused_at = None
            heartbeat()
            clock.set_alarm(max(self._limit - self._spent(), 1e-6), self._ring)

    def _spent(self) -> float:
        return clock.now() - self._start - self.uncharged

    def forecast(self, seconds_left: float) -> None:
        spent = self._spent()
        if (
            self._paused_at is None
            and spent > _PATIENCE * self._limit
            and spent + seconds_left > _HOPELESS * self._limit
        ):
            self._ring()

    def may_have_caused(self, ending: Ending) -> bool:
        """Whether the run ended as it did because of the interruption. A wrong gradient never does."""
        if self._rang_at is None or ending.cause is Cause.WRONG_GRADIENT:
            return False
        return not (ending.outcome.failed and ending.noticed_at < self._rang_at)

    def _ring(self) -> None:
        if self.armed:
            if self._rang_at is None:
                self._rang_at = clock.now()
            raise OverTime


class Paced:
    """A function that forecasts how long full mode must take, which calls it twice per real input number."""

    def __init__(self, func: Callable[..., Any], inputs: Any, forecast: Callable[[float], None]) -> None:
        tensors = [x for x in (inputs if isinstance(inputs, tuple | list) else [inputs]) if torch.is_tensor(x)]
        moved = [x for x in tensors if x.requires_grad and x.layout is torch.strided]
        self.func, self.forecast = func, forecast
        self.calls, self.needed = 0, sum(2 * x.numel() * (1 + x.is_complex()) for x in moved)
        self.last, self.quickest = -math.inf, math.inf

    def __call__(self, *args: Any) -> Any:
        self.calls += 1
        if self.calls % _STRETCH == 0 and self.calls < self.needed:
            now = clock.now()
            self.last, self.quickest = now, min(self.quickest, now - self.last)
            if self.calls > _WARMING_STRETCHES * _STRETCH:
                self.forecast((self.needed - self.calls) / _STRETCH * self.quickest)
        return self.func(*args)
