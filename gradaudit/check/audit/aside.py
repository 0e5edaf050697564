"""Work beside a check that the test did not ask for."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from torch.autograd.gradcheck import GradcheckError

from gradaudit.check import notices, state
from gradaudit.check.audit.glimpse import Glimpse, moving_inputs
from gradaudit.check.entrances.drop_in import gradcheck
from gradaudit.check.intercept import CheckCall


@contextmanager
def aside(check: CheckCall) -> Iterator[list[notices.WeakPass]]:
    """Keeps the errors, warnings, checks and random numbers of the block inside it."""
    random_state, listeners = state.RandomState(moving_inputs(check.inputs)), notices.listeners.copy()
    weak: list[notices.WeakPass] = []
    notices.listeners[:], started = [weak.append], state.checks_started
    try:
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield weak
    finally:
        notices.listeners[:], state.checks_started = listeners, started
        random_state.restore()


def with_our_checker(check: CheckCall, **changes: Any) -> bool:
    """Runs the check with our checker, at the bounded cost of its fast mode."""
    return gradcheck(check.func, check.inputs, **check.options | changes | {"fast_mode": True})


def forecast(check: CheckCall, *, precise_over: float) -> tuple[Glimpse | None, float]:
    """Forecasts full mode's seconds from one call, and from a few more if the answer matters."""
    with aside(check):
        glimpse = Glimpse(check.func, check.inputs)
        seconds = partial(glimpse.full_mode_seconds, reverse=check.options["check_backward_ad"])
        rough = seconds(precise=False)
        return glimpse, seconds(precise=True) if rough > precise_over else rough
    return None, 0.0


def fails_at_a_finer_step(check: CheckCall) -> bool:
    """Confirms a failure. A call may ask for fast mode because its own step is too coarse for a right gradient."""
    with aside(check):
        try:
            with_our_checker(check, eps=check.options["eps"] / 100)
        except GradcheckError:
            return True
    return False
