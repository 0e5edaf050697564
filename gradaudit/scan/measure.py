"""Measures one case: up to three runs in a worker that can be killed."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from gradaudit.common import clock
from gradaudit.common.files import digest
from gradaudit.common.records import Cause, Environment, Outcome
from gradaudit.scan.records import RUNS, Engine, Measurement, Run, unmeasured
from gradaudit.targets.interface import Target
from gradaudit.targets.records import Case, Lift
from gradaudit.workers.pool import LOAD_LIMITS, Recipe
from gradaudit.workers.process import Limits, Worker, WorkerLost
from gradaudit.workers.remote import RemoteModule
from gradaudit.workers.serving import Loading
from gradaudit.workers.slots import LocalSlot

if TYPE_CHECKING:
    from gradaudit.scan.worker import timing
else:
    timing = RemoteModule("gradaudit.scan.worker.timing")

# How long past its limit a worker has to stop by itself. A GPU worker takes seconds to replace.
GRACE = {"cpu": 0.5, "cuda": 5.0}
# A run that imported a library is start-up as much as it is the case, so it is done again.
_MOST_FALSE_STARTS = 3
_NEGLIGIBLE = 0.05
_LONGEST_BASELINE = 60.0  # seconds


@dataclass(frozen=True, kw_only=True)
class Job:
    loading: Loading[Target]
    reuses_workers: bool
    case: Case
    engine: Engine
    seconds: float  # the limit of each run
    memory: int
    root: str  # of the checkout
    runs: int = RUNS
    runs_today: bool = False  # in fast mode; it is then charged only with the time that it adds


def environment_key(environment: Environment) -> str:
    return digest(msgspec.json.encode(environment))[:8]


def measure(slot: LocalSlot, job: Job) -> tuple[Measurement, Environment, dict[str, str]]:
    """Measures the case. Also gives the machine, and the hashes of the project's files that the case imported."""
    baseline = _baseline(slot, job) if job.runs_today else None
    attempt = _Attempt(dataclasses.replace(job, seconds=round(job.seconds + (baseline or 0.0), 6)))
    while attempt.needs_more():
        with slot.lease(Recipe(job.loading, timing.warm)) as worker:
            environment = worker.call(timing.prepare, LOAD_LIMITS, job.engine)
            attempt.go_on(slot, worker)
    row = replace(attempt.result(), environment=environment_key(environment), baseline=baseline, runs_needed=job.runs)
    return row, environment, attempt.sources


def _baseline(slot: LocalSlot, job: Job) -> float | None:
    """Times one run with every marker in force, if that passes."""
    case, limit = replace(job.case, lift=Lift.NOTHING), max(job.seconds, _LONGEST_BASELINE)
    today = dataclasses.replace(job, case=case, engine=Engine.TORCH, seconds=limit, runs=1, runs_today=False)
    row, _, _ = measure(slot, today)
    return row.worst if row.outcome is Outcome.PASS else None


@dataclass
class _Attempt:
    job: Job
    runs: list[Measurement] = field(default_factory=list)
    false_starts: int = 0
    doubt: str = ""  # a failure in a worker that had run something before
    # An error that every second run in a process meets, such as "already registered", is no sign of a flaky check.
    excusable: bool = True
    alone: bool = False  # whether its runs must have the checkout to themselves
    skims: bool = True  # whether its first run may pass over checks in a loop
    sources: dict[str, str] = field(default_factory=dict)

    def needs_more(self) -> bool:
        return not self.runs or (len(self.runs) < self.job.runs and self.runs[-1].outcome.as_expected)

    def go_on(self, slot: LocalSlot, worker: Worker[Target]) -> None:
        """Does as many of the runs as this worker is good for."""
        used = worker.uses > 0
        while self.needs_more():
            with slot.pool.checkout.turn(self.job.root, worker.close, alone=self.alone) as turn:
                skims = self.skims and not self.runs
                run, imported, sources, uncharged, skimmed = _run(worker, self.job, len(self.runs), turn.journal, skims)
            self.alone |= turn.littered
            if turn.is_void:
                return None
            if skimmed:
                self.skims = False
                return worker.dismiss()
            self.sources |= sources
            if turn.littered and run.outcome.as_expected:
                run = _charged(run, uncharged, self.job.seconds)
            spoilt = run.outcome.failed or run.outcome is Outcome.OUT_OF_MEMORY  # as by a device-side assert
            # A run that may have filled a cache for good is the only cold one, so it counts.
            starting = imported and run.worst > _NEGLIGIBLE and not turn.unsure
            if starting and not spoilt and self.false_starts < _MOST_FALSE_STARTS:
                self.false_starts += 1
                slot.pool.learn(self.job.loading, slot.gpu, imported)
            elif spoilt and used:  # an earlier run may be to blame, so a fresh worker is asked with the same seed
                self.doubt = run.message or run.outcome
                self.excusable &= run.outcome is Outcome.ERROR
            else:
                self.excusable &= not used
                self.runs.append(run)
                used = True
                if not spoilt and worker.alive:
                    continue
            return worker.dismiss()
        if not self.job.reuses_workers:
            worker.dismiss()

    def result(self) -> Measurement:
        runs, last = self.runs, self.runs[-1]
        outcome, cause, message = last.outcome, last.cause, last.message
        if outcome.as_expected and self.doubt and not self.excusable:
            outcome, cause = Outcome.SKIPPED, Cause.FLAKY
            message = f"failed once, then passed in a fresh process: {self.doubt}"
        elif outcome.as_expected and any(run.outcome is Outcome.XFAIL for run in runs):
            outcome = Outcome.XFAIL
        elif outcome.failed and len(runs) > 1:
            message = f"passed at first, then with another seed: {message}"
        seconds = tuple(seconds for run in runs for seconds in run.seconds)
        return replace(last, outcome=outcome, cause=cause, message=message, seconds=seconds)


def _charged(run: Measurement, seconds: float, limit: float) -> Measurement:
    """Adds the time of shared fixtures to a run that wrote files: who pays then depends on what is on the disk."""
    total = round(run.worst + seconds, 6)
    return replace(run, seconds=(total,)) if total <= limit else replace(run, outcome=Outcome.TIMEOUT, seconds=(limit,))


def _run(worker: Worker[Target], job: Job, repeat: int, journal: Path, skims: bool) -> Run:
    limits = Limits(seconds=job.seconds + GRACE[job.case.device], memory=job.memory)
    start = clock.now()
    try:
        return worker.call(timing.run_once, limits, job.case, job.engine, repeat, job.seconds, journal, skims)
    except WorkerLost as lost:
        seconds = job.seconds if lost.outcome is Outcome.TIMEOUT else round(clock.now() - start, 6)
        row = replace(
            unmeasured(job.case), engine=job.engine, outcome=lost.outcome, message=lost.message, seconds=(seconds,)
        )
        return Run(row, libraries=[], sources={})
