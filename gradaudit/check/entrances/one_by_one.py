"""The nestings of `check_grads`, for a caller that chooses among them and goes on after one that fails."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gradaudit.check.differences.draws import seed_from
from gradaudit.check.entrances.call import PureCall
from gradaudit.check.entrances.nesting import Request, Versions, check_nesting
from gradaudit.check.entrances.versions import versions_of
from gradaudit.check.errors import Mode
from gradaudit.check.notices import Stopwatch


class Nestings:
    """Evaluates the call once for all of them. They share the time limit."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        reference: Callable[..., Any] | None,
        *,
        time_limit: float | None,
        max_calls: int,
    ) -> None:
        self._call = PureCall(fn, args, kwargs, reference)
        seed = seed_from(self._call.differentiable)
        self._request = Request(atol=None, rtol=None, seed=seed, stopwatch=Stopwatch(time_limit), max_calls=max_calls)
        self._versions: Versions | None = None

    def check(self, modes: tuple[Mode, ...]) -> None:
        try:
            self._versions = self._versions or versions_of(self._call, modes[0], self._request)
            check_nesting(self._versions, modes, self._request)
        finally:
            self._call.random_state.restore()
