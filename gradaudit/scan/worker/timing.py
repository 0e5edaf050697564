"""Warms a worker up, and times one run of a case."""

import sys
import warnings
from pathlib import Path

import torch
from msgspec.structs import replace

from gradaudit.check.intercept import intercept
from gradaudit.common import clock
from gradaudit.common.records import Cause, Ending, Environment, Outcome, storable
from gradaudit.scan.records import Engine, Measurement, Run, unmeasured
from gradaudit.scan.worker.alarm import Alarm
from gradaudit.scan.worker.libraries import imported_since
from gradaudit.scan.worker.pace import Pacer
from gradaudit.targets.endings import ending_of
from gradaudit.targets.interface import Target
from gradaudit.targets.records import Case, Lift
from gradaudit.workers.hardware import environment
from gradaudit.workers.traces import tracing


def warm(target: Target) -> None:
    """Pays what the first check in any process pays. Rarer imports are learnt from the cases that make them."""
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.enable_grad():
        warnings.simplefilter("ignore")
        for engine in Engine:
            prepare(target, engine)
        if torch.cuda.is_available():
            _load_cuda_libraries()
        target.warm()


def prepare(target: Target, engine: Engine) -> Environment:
    """Runs a tiny check, since a fresh fork has to fault in each page that it uses. That is no cost of the case."""
    x = torch.ones(1, dtype=torch.float64, device="cpu", requires_grad=True)
    with torch.enable_grad(), intercept(ours=engine is Engine.GRADAUDIT):
        torch.autograd.gradcheck(torch.sin, x)
    return environment(target)


def _load_cuda_libraries() -> None:
    x = torch.eye(2, dtype=torch.float64, device="cuda", requires_grad=True)
    image = x[None, None]
    outputs = [
        x @ x,
        torch.fft.fft(x).real,
        torch.linalg.svdvals(x),
        torch.linalg.inv(x),
        torch.conv2d(image, image),
    ]
    torch.autograd.gradgradcheck(torch.square, torch.fft.fft(x))
    torch.stack([output.sum() for output in outputs]).sum().backward()


def run_once(target: Target, case: Case, engine: Engine, repeat: int, limit: float, journal: Path, skims: bool) -> Run:
    loaded, alarm = set(sys.modules), Alarm()
    pacer = Pacer(alarm, limit, skims=skims)
    with tracing(journal):
        row = _time(target, case, engine, repeat, limit, alarm, pacer)
    is_void = pacer.has_skimmed and not pacer.is_hopeless and row.outcome is not Outcome.TIMEOUT
    return Run(row, *imported_since(loaded, target.project), max(0.0, alarm.uncharged), is_void)


def _time(
    target: Target, case: Case, engine: Engine, repeat: int, limit: float, alarm: Alarm, pacer: Pacer
) -> Measurement:
    """Times the case, and stops Python code at the limit. Native code is the parent's to kill."""
    ours, unpinned = engine is Engine.GRADAUDIT, case.lift is Lift.FAST_MODE
    _synchronize()
    with intercept(ours=ours, around=pacer, full_mode=unpinned and not ours) as counts:
        start = clock.now()
        try:
            try:
                alarm.set(limit)
                # The switch to our checker leaves a pin for review where it is.
                ending = target.run(replace(case, lift=Lift.TIME) if unpinned and ours else case, repeat, alarm)
                _synchronize()
            finally:
                alarm.armed = False
        except BaseException as error:
            ending = ending_of(error)
        seconds = round(clock.now() - start - alarm.uncharged, 6)
        clock.cancel_alarm()
    forecast = None
    if alarm.may_have_caused(ending):
        ending, seconds = _device_fault() or Ending(Outcome.TIMEOUT), limit
    elif pacer.is_hopeless and ending.cause is not Cause.WRONG_GRADIENT:
        ending, seconds, forecast = Ending(Outcome.TIMEOUT), limit, round(seconds + pacer.owed, 3)
    elif pacer.doubts_the_failure and ending.cause is Cause.WRONG_GRADIENT:
        ending = Ending(Outcome.SKIPPED, "fails at its own eps, and not at a finer one", Cause.UNSETTLED)
    elif ending.outcome is Outcome.PASS and counts.weakest:
        ending = Ending(Outcome.SKIPPED, f"passes only as strictly as fast mode: {counts.weakest}", Cause.UNSETTLED)
    return replace(
        unmeasured(case),
        engine=engine,
        outcome=ending.outcome,
        cause=ending.cause,
        message=storable(ending.message),
        seconds=(seconds,),
        forecast=forecast,
        full_checks=counts.full,
        fast_checks=counts.fast,
        zero_checks=counts.zero,
    )


def _device_fault() -> Ending | None:
    """Finds an assertion that a kernel raised before the run was stopped. It has cost the process its device."""
    try:
        _synchronize()
    except RuntimeError as error:
        return ending_of(error)
    return None


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
