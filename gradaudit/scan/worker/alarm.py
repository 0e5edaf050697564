"""Stops a run at its time limit."""

from collections.abc import Callable
from typing import TypeVar

from gradaudit.common import clock
from gradaudit.common.records import Cause, Ending
from gradaudit.targets.endings import OverTime
from gradaudit.workers.serving import heartbeat

_LONGEST_PAUSE = 60.0  # seconds

Result = TypeVar("Result")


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
            clock.set_alarm(max(self._limit - self.spent(), 1e-6), self._ring)

    def charge(self, seconds: float) -> None:
        self.uncharged -= seconds

    def spent(self) -> float:
        return clock.now() - self._start - self.uncharged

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


def within(seconds: float, work: Callable[[], Result]) -> Result | None:
    """Gives the result, or None if the work was stopped at the limit."""
    alarm = Alarm()
    try:
        try:
            alarm.set(seconds)
            result = work()
        finally:
            alarm.armed = False
    except OverTime:
        result = None
    clock.cancel_alarm()
    return result
