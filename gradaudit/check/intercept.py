"""Sees every call of torch's gradcheck and gradgradcheck, however it was imported or wrapped."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch

from gradaudit.check import notices, state
from gradaudit.check.entrances.arguments import as_tuple
from gradaudit.check.entrances.drop_in import gradcheck
from gradaudit.check.notices import WeakPass
from gradaudit.check.torch_private import CHECKER, EXPLAINER, GRADCHECK, torch_checker, torch_explainer
from gradaudit.common.errors import InputError

_MOST_EXPLAINED = 100  # input numbers


@dataclass(frozen=True)
class CheckCall:
    """One call of torch's checker, before it runs."""

    func: Callable[..., Any]
    inputs: Any
    options: dict[str, Any]
    is_ours: bool  # whether it goes to gradaudit's checker
    asks_for_fast_mode: bool

    @property
    def is_fast(self) -> bool:
        return self.asks_for_fast_mode and not self.is_ours

    def run(self) -> Any:
        __tracebackhide__ = True
        watched = _Monitored(self.func)
        passed = (gradcheck if self.is_ours else torch_checker)(watched, self.inputs, **self.options)
        for counts in _open:
            counts.zero += not watched.moved
        return passed


Around = Callable[[CheckCall], Any]  # runs the check, or stands in for it


@dataclass(eq=False)
class CheckCounts:
    ours: bool
    around: Around | None
    forces_full_mode: bool
    full: int = 0
    fast: int = 0
    routed: int = 0  # those that were sent to our checker
    zero: int = 0  # checks that passed on a Jacobian of zeros
    weak: list[WeakPass] = field(default_factory=list)  # those that passed only as strictly as fast mode

    @property
    def weakest(self) -> WeakPass | None:
        return notices.weakest(self.weak)


_open: list[CheckCounts] = []  # blocks nest when a scan runs a test that carries our mark


@contextmanager
def intercept(*, ours: bool, around: Around | None = None, full_mode: bool = False) -> Iterator[CheckCounts]:
    """Counts the checks made in the block and, with `ours`, sends them to gradaudit's checker.

    `full_mode` overrides the calls' own mode. Of nested blocks, the outermost `around` applies.
    """
    if not hasattr(GRADCHECK, CHECKER) or not hasattr(GRADCHECK, EXPLAINER):
        raise InputError(f"torch {torch.__version__} has changed the inside of gradcheck. Upgrade gradaudit.")
    _open.append(counts := CheckCounts(ours, around, full_mode))
    notices.listeners.append(listener := counts.weak.append)
    started = state.checks_started
    try:
        with patch.object(GRADCHECK, CHECKER, _entry), patch.object(GRADCHECK, EXPLAINER, _explain):
            yield counts
    finally:
        _open.remove(counts)
        notices.listeners.remove(listener)
        counts.full += max(0, state.checks_started - started - counts.routed)  # direct calls of our checker


def _entry(func: Callable[..., Any], inputs: Any, **options: Any) -> Any:
    __tracebackhide__ = True
    ours = any(counts.ours for counts in _open)
    fast = bool(options["fast_mode"]) and not any(counts.forces_full_mode for counts in _open)
    for counts in _open:
        counts.routed += ours
        counts.fast += fast
        counts.full += not fast
    check = CheckCall(func, inputs, options | {"fast_mode": fast}, is_ours=ours, asks_for_fast_mode=fast)
    return next((counts.around for counts in _open if counts.around), CheckCall.run)(check)


def _explain(func: Any, inputs: Any, *rest: Any) -> str:
    """Explains a failed fast check only if that is quick: the full Jacobian must not hide that it has failed."""
    if sum(x.numel() for x in inputs if torch.is_tensor(x)) <= _MOST_EXPLAINED:
        with suppress(BaseException):  # the scan's time limit
            return str(torch_explainer(func, inputs, *rest))
    return ""


class _Monitored:
    """A function that notices whether its output ever changes, without any call of its own."""

    def __init__(self, func: Callable[..., Any]) -> None:
        self.func, self.moved = func, False
        self.first: list[torch.Tensor] | None = None

    def __call__(self, *args: Any) -> Any:
        result = self.func(*args)
        if not self.moved:
            outputs = as_tuple(result)
            if all(type(output) is torch.Tensor and output.layout is torch.strided for output in outputs):
                self._compare([output.detach() for output in outputs])
            else:
                self.moved = True  # cannot tell
        return result

    def _compare(self, outputs: list[torch.Tensor]) -> None:
        if self.first is None:
            self.first = [output.clone() for output in outputs]
        else:
            self.moved = len(outputs) != len(self.first) or not all(map(torch.equal, outputs, self.first))
