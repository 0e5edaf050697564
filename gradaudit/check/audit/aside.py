"""Work beside a check that the test did not ask for."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gradaudit.check import notices
from gradaudit.check.audit.probe import Probe, moving_inputs
from gradaudit.check.intercept import Check
from gradaudit.check.state import RandomState


@contextmanager
def aside(check: Check) -> Iterator[list[notices.WeakPass]]:
    """Keeps the errors, warnings and random numbers of the block inside it."""
    random_state, listeners = RandomState(moving_inputs(check.inputs)), notices.listeners.copy()
    weak: list[notices.WeakPass] = []
    notices.listeners[:] = [weak.append]
    try:
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield weak
    finally:
        notices.listeners[:] = listeners
        random_state.restore()


def forecast(check: Check, *, precise_over: float) -> tuple[Probe | None, float]:
    """Forecasts full mode's seconds from one call, and from a few more if the answer matters."""
    with aside(check):
        probe = Probe(check.func, check.inputs)
        rough = probe.full_mode_seconds(precise=False)
        return probe, probe.full_mode_seconds(precise=True) if rough > precise_over else rough
    return None, 0.0
