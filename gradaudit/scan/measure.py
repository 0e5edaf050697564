"""Measures one case: up to three runs in a worker that can be killed."""

import time
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from gradaudit.files import digest
from gradaudit.results.model import FLAKY, RUNS, Case, Engine, Environment, Measurement, Outcome, unmeasured
from gradaudit.run.pool import LOAD_LIMITS
from gradaudit.run.process import Limits, Worker, WorkerLost
from gradaudit.run.slots import Seat
from gradaudit.targets.inventory import Imported
from gradaudit.targets.load import Loading, is_suite

# How long past its limit a worker has to stop by itself. A GPU worker takes seconds to replace.
_GRACE = {"cpu": 0.5, "cuda": 5.0}
# A run that imported a library is start-up as much as it is the case, so it is done again.
_MOST_FALSE_STARTS = 3
_NEGLIGIBLE = 0.05


@dataclass(frozen=True)
class Job:
    loading: Loading
    case: Case
    engine: Engine
    seconds: float  # the limit of each run
    memory: int


def environment_key(environment: Environment) -> str:
    return digest(msgspec.json.encode(environment))[:8]


def measure(seat: Seat, job: Job) -> tuple[Measurement, Environment, dict[str, str]]:
    """Also gives the hashes of the project's files that were first imported while the case ran."""
    attempt = _Attempt(job)
    while _needs_more(attempt.runs):
        with seat.lease(job.loading.recipe) as worker:
            environment = worker.call("gradaudit.targets.timing:prepare", job.engine, limits=LOAD_LIMITS)
            attempt.go_on(seat, worker)
    return replace(attempt.result(), environment=environment_key(environment)), environment, attempt.sources


@dataclass
class _Attempt:
    job: Job
    runs: list[Measurement] = field(default_factory=list)
    false_starts: int = 0
    doubt: str = ""  # a failure in a worker that had run something before
    # An error that every second run in a process meets, such as "already registered", is no sign of a flaky check.
    excusable: bool = True
    sources: dict[str, str] = field(default_factory=dict)

    def go_on(self, seat: Seat, worker: Worker) -> None:
        """Do as many of the runs as this worker is good for."""
        used = worker.uses > 0
        while _needs_more(self.runs):
            run, (imported, sources) = _run(worker, self.job, len(self.runs))
            self.sources |= sources
            spoilt = run.outcome.failed or run.outcome is Outcome.OUT_OF_MEMORY  # as by a device-side assert
            if imported and not spoilt and run.worst > _NEGLIGIBLE and self.false_starts < _MOST_FALSE_STARTS:
                self.false_starts += 1
                seat.pool.learn(self.job.loading.recipe, seat.gpu, imported)
            elif spoilt and used:  # an earlier run may be to blame, so a fresh worker is asked with the same seed
                self.doubt = run.message or run.outcome
                self.excusable &= run.outcome is Outcome.ERROR
            else:
                self.excusable &= not used
                self.runs.append(run)
                used = True
                if not spoilt:
                    continue
            return worker.dismiss()
        if is_suite(self.job.loading.spec):  # tests leave state behind; ops rarely do
            worker.dismiss()

    def result(self) -> Measurement:
        runs, last = self.runs, self.runs[-1]
        outcome, message = last.outcome, last.message
        if outcome.as_expected and self.doubt and not self.excusable:
            outcome, message = Outcome.SKIPPED, f"{FLAKY}: {self.doubt}"
        elif outcome.as_expected and any(run.outcome is Outcome.XFAIL for run in runs):
            outcome = Outcome.XFAIL
        elif outcome.failed and len(runs) > 1:
            message = f"passed at first, then with another seed: {message}"
        seconds = tuple(seconds for run in runs for seconds in run.seconds)
        return replace(last, outcome=outcome, message=message, seconds=seconds)


def _needs_more(runs: list[Measurement]) -> bool:
    return not runs or (len(runs) < RUNS and runs[-1].outcome.as_expected)


def _run(worker: Worker, job: Job, repeat: int) -> tuple[Measurement, Imported]:
    limits = Limits(job.seconds + _GRACE[job.case.device], job.memory)
    start = time.perf_counter()
    try:
        answer: tuple[Measurement, Imported] = worker.call(
            "gradaudit.targets.timing:run_once", job.case, job.engine, repeat, job.seconds, limits=limits
        )
    except WorkerLost as lost:
        seconds = job.seconds if lost.cause == "timeout" else round(time.perf_counter() - start, 6)
        run = unmeasured(job.case, lost.message)
        return replace(run, engine=job.engine, outcome=Outcome(lost.cause), seconds=(seconds,)), Imported([], {})
    return answer
