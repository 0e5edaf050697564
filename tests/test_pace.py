"""Forecasts of full mode, by a clock that only the checked function moves."""

import pytest
import torch

from gradaudit.check.intercept import intercept
from gradaudit.common import clock
from gradaudit.scan.worker.alarm import Alarm
from gradaudit.scan.worker.pace import Pacer


@pytest.fixture
def paced(monkeypatch):
    calls = []
    monkeypatch.setattr(clock, "now", lambda: len(calls) / 100)
    monkeypatch.setattr(clock, "set_alarm", lambda *_: None)

    def run(size, checks, limit):
        (alarm := Alarm()).set(limit)
        pacer = Pacer(alarm, limit, skims=True)
        with intercept(ours=False, around=pacer):
            for _ in range(checks):
                x = torch.ones(size, dtype=torch.float64, requires_grad=True)
                torch.autograd.gradcheck(lambda t: calls.append(1) or t.sin(), x)
        return pacer, clock.now()

    return run


def test_a_large_check_is_forecast_and_not_waited_for(paced):
    pacer, spent = paced(size=500, checks=2, limit=1)
    assert pacer.is_hopeless and spent < 0.1
    assert pacer.owed == pytest.approx(20, rel=0.01)  # two calls for each number


def test_a_check_that_fits_runs(paced):
    pacer, spent = paced(size=60, checks=1, limit=2)
    assert not pacer.has_skimmed and spent > 1.2


def test_a_long_loop_of_small_checks_is_skimmed(paced):
    each = paced(size=2, checks=1, limit=10)[1]
    pacer, spent = paced(size=2, checks=1000, limit=10)
    assert pacer.is_hopeless and spent < 4
    assert spent + pacer.owed == pytest.approx(1000 * each, rel=0.05)
