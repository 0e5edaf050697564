"""Forecasts a run's full-mode checks, so that one that cannot end in time is not waited for."""

from collections import Counter
from math import inf
from typing import Any

from torch.autograd.gradcheck import GradcheckError

from gradaudit.check.audit.aside import fails_at_a_finer_step, forecast
from gradaudit.check.audit.glimpse import moving_inputs, real_size
from gradaudit.check.intercept import CheckCall
from gradaudit.common import clock
from gradaudit.scan.worker.alarm import Alarm

_HOPELESS = 1.2  # a run is given up once it cannot end within this many times its limit
_WORTH_A_FORECAST = 50  # input numbers
_PATIENCE = 0.1  # the share of its limit that a run gets before any check is skimmed
_SMALL = 0.02  # the share of the limit under which a check in a loop gets no forecast of its own
_EVERY = 8  # of the like checks in a loop, one in so many runs while the others are skimmed


class Pacer:
    """Stands around each check. One that it passes over is owed: its time counts, and its verdict is unknown.

    It passes over all checks once the run is hopeless. If it `skims`, it also passes over most of a long loop of
    checks, to learn how long the loop is.
    """

    def __init__(self, alarm: Alarm, limit: float, *, skims: bool) -> None:
        self._alarm, self._limit, self._skims = alarm, limit, skims
        self._met: Counter[object] = Counter()
        self._quickest: dict[object, float] = {}
        self.owed = 0.0  # seconds
        self.is_hopeless = self.has_skimmed = self.doubts_the_failure = False

    def __call__(self, check: CheckCall) -> Any:
        __tracebackhide__ = True
        if check.is_ours or check.is_fast:
            return self._run_cheap(check)
        inputs = moving_inputs(check.inputs)
        kind = getattr(check.func, "__code__", type(check.func)), *((x.shape, x.dtype) for x in inputs)
        self._met[kind] += 1
        skips = self.is_hopeless or self._may_skim()
        if skips and self._met[kind] % _EVERY and self._quickest.get(kind, inf) < _SMALL * self._limit:
            return self._owe(self._quickest[kind])
        if skips or real_size(inputs) >= _WORTH_A_FORECAST:
            glimpse, seconds = forecast(check, precise_over=_SMALL * self._limit if skips else self._room())
            least = seconds - glimpse.bookkeeping_seconds / 2 if glimpse else 0.0  # this machine may be a quick one
            if self.is_hopeless or least > self._room():
                return self._owe(max(seconds, self._overhead()))
            if skips and self._met[kind] % _EVERY:
                return self._owe(max(least, self._overhead()))
        start = clock.now()
        passed = check.run()
        self._quickest[kind] = min(seconds := clock.now() - start, self._quickest.get(kind, seconds))
        return passed

    def _run_cheap(self, check: CheckCall) -> Any:
        __tracebackhide__ = True
        try:
            return check.run()
        except GradcheckError:
            self.doubts_the_failure = check.is_ours and check.asks_for_fast_mode and not fails_at_a_finer_step(check)
            raise

    def _may_skim(self) -> bool:
        return self._skims and self._met.total() > _EVERY and self._alarm.spent() > _PATIENCE * self._limit

    def _overhead(self) -> float:
        """Gives the time of the quickest check so far. A forecast leaves out what any check costs."""
        return min(self._quickest.values(), default=0.0)

    def _room(self) -> float:
        return _HOPELESS * self._limit - self._alarm.spent() - self.owed

    def _owe(self, seconds: float) -> bool:
        self.owed += seconds
        self.has_skimmed = True
        self.is_hopeless = self.is_hopeless or self._room() < 0
        return True
