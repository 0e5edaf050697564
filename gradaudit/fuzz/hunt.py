"""The jobs of a slot: run a batch of examples, and follow up a fault until it has a reproduction."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Concatenate, NamedTuple, ParamSpec, TypeVar

from gradaudit.common.errors import InputError
from gradaudit.common.records import Outcome
from gradaudit.fuzz.records import Batch, Example, Fault, Judgement
from gradaudit.targets.records import TargetSpec
from gradaudit.workers.pool import LOAD_LIMITS, Recipe
from gradaudit.workers.process import Limits, Worker, WorkerLost
from gradaudit.workers.remote import RemoteModule
from gradaudit.workers.slots import LocalSlot

if TYPE_CHECKING:
    from gradaudit.fuzz.worker import draw, examples
    from gradaudit.targets.database.base import Database
else:
    draw = RemoteModule("gradaudit.fuzz.worker.draw")
    examples = RemoteModule("gradaudit.fuzz.worker.examples")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_CHECK_SECONDS = 3.0  # after which a check is inconclusive
_MOST_PROPOSALS = 200
_REPEATS = 20  # of an example that is suspected of a crash; ten times as many of one that has crashed before
_START_UP = 60.0  # seconds that a reproduction may take beyond a call's timeout


class OutOfTime(Exception):
    pass


@dataclass
class Budget:
    seconds: float
    clock: Callable[[], float] = time.monotonic
    stopped: bool = False
    began: float = field(init=False)

    def __post_init__(self) -> None:
        self.began = self.clock()

    @property
    def spent(self) -> float:
        return self.clock() - self.began

    @property
    def left(self) -> float:
        return 0.0 if self.stopped else self.seconds - self.spent

    def require(self) -> None:
        if self.left <= 0:
            raise OutOfTime


@dataclass(frozen=True)
class Settings:
    """What all the jobs of a run share."""

    spec: TargetSpec
    recipe: "Recipe[Database]"
    budget: Budget
    timeout: float
    memory: int
    folder: Path  # of the reproductions
    batch_seconds: float = math.inf  # so that a slow op leaves time for the others


class Failure(NamedTuple):
    """An example that has failed, in this run or an earlier one."""

    example: Example
    judgement: Judgement
    batch: Batch | None = None  # to draw it again from; None for an earlier run's
    before: tuple[Example, ...] = ()  # what its worker had run: one of these may have damaged the memory


class Searched(NamedTuple):
    batch: Batch
    judgements: list[Judgement]
    failures: list[Failure]
    problem: str = ""  # why the op cannot be fuzzed
    bad_input: bool = False  # whether that is for the user to correct


class Followed(NamedTuple):
    failure: Failure
    again: Failure | None = None  # the smallest example that failed on a second run
    source: str = ""
    call: str = ""
    finished: bool = True  # or the time ran out first


class _Runner:
    """Calls into a worker, and takes another when that one is lost."""

    def __init__(self, slot: LocalSlot, settings: Settings) -> None:
        self._slot, self._settings, self._lease = slot, settings, ExitStack()
        self._worker: Worker[Database] | None = None

    def renew(self) -> None:
        self._worker = None
        self._lease.close()

    def call(
        self,
        function: Callable[Concatenate["Database", Arguments], Result],
        seconds: float,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        budget = self._settings.budget
        budget.require()
        self._worker = self._worker or self._lease.enter_context(self._slot.lease(self._settings.recipe))
        limits = Limits(seconds=min(seconds, budget.left), memory=self._settings.memory, on_heartbeat=budget.require)
        try:
            return self._worker.call(function, limits, *args, **kwargs)
        except (WorkerLost, OutOfTime):
            self._worker.close()
            self.renew()
            budget.require()
            raise

    def judge(
        self, example: Example, like: Fault | None = None, *, timeout: float | None = None, repeats: int = _REPEATS
    ) -> Judgement:
        """Runs an example. With `like`, does only what could show that fault."""
        device, seconds = self._slot.device, timeout or self._settings.timeout
        try:
            if like and like.kind == "crash":
                self.call(examples.provoke, seconds, example, device, repeats)
            only = like.check if like else ""
            return self.call(examples.judge, seconds, example, device, only, _CHECK_SECONDS)
        except WorkerLost as lost:
            if lost.outcome is Outcome.OUT_OF_MEMORY or lost.device_assert:
                return Judgement("inconclusive", lost.message)
            fault = Fault(example.op, device, "crash" if lost.outcome is Outcome.CRASH else "hang")
            fault = self.call(examples.with_reason, _START_UP, fault, example)
            return Judgement("failed", lost.message, fault)


@contextmanager
def _runner(slot: LocalSlot, settings: Settings) -> Iterator[_Runner]:
    runner = _Runner(slot, settings)
    try:
        yield runner
    finally:
        runner.renew()


def search(slot: LocalSlot, settings: Settings, batch: Batch) -> Searched:
    found = Searched(batch, [], [])
    with suppress(OutOfTime), _runner(slot, settings) as runner:
        try:
            with _runner(LocalSlot(slot.pool), settings) as drawer:
                drawn = drawer.call(draw.draw, LOAD_LIMITS.seconds or 0, batch)
        except WorkerLost as lost:
            drawn = f"drawing examples: {lost.message}"
        except InputError as error:
            return found._replace(problem=str(error), bad_input=True)
        if isinstance(drawn, str):
            return found._replace(problem=drawn)
        before: list[Example] = []
        ends = settings.budget.spent + settings.batch_seconds
        for example in drawn:
            judgement = runner.judge(example)
            found.judgements.append(judgement)
            if judgement.fault:
                found.failures.append(Failure(example, judgement, batch, tuple(before)))
            before = [] if judgement.fault and judgement.fault.is_fatal else [*before, example]
            if settings.budget.spent > ends:
                break
    return found


def follow(slot: LocalSlot, settings: Settings, failure: Failure, *, write: bool) -> Followed:
    """Runs the example again in another worker. With `write`, goes on to shrink it and write its reproduction."""
    try:
        with _runner(slot, settings) as runner:
            again = _second_run(runner, failure)
            if again is None or not write:
                return Followed(failure, again)
            for case in dict.fromkeys([_shrunk(slot, settings, runner, again), again]):
                runner.renew()
                arguments = settings.spec, case.example, case.judgement, settings.timeout, settings.folder
                with suppress(WorkerLost):
                    if written := runner.call(examples.reproduce, settings.timeout + _START_UP, *arguments):
                        return Followed(failure, case, *written)
    except OutOfTime:
        return Followed(failure, finished=False)
    return Followed(failure)


def _second_run(runner: _Runner, failure: Failure) -> Failure | None:
    fault = failure.judgement.fault
    assert fault
    for example in (failure.example, *reversed(failure.before if fault.kind == "crash" else ())):
        judgement = runner.judge(example, fault, repeats=_REPEATS * (1 if failure.batch else 10))
        if judgement.fault and judgement.fault.alike(fault):
            return Failure(example, judgement, failure.batch)
        runner.renew()
    return None


def _shrunk(slot: LocalSlot, settings: Settings, runner: _Runner, failure: Failure) -> Failure:
    fault, budget = failure.judgement.fault, settings.budget
    assert fault
    if failure.batch is None:
        return failure
    # Half of what is left stays for the reproduction.
    ends = budget.spent + min(max(3.0, budget.seconds / 50), budget.left / 2)
    timeout = settings.timeout / 10 if fault.kind == "hang" else None
    with suppress(WorkerLost), _runner(LocalSlot(slot.pool), settings) as drawer:
        proposal = drawer.call(draw.first_proposal, _START_UP, failure.batch, failure.example)
        for count in range(1, _MOST_PROPOSALS + 1):
            if proposal is None:
                break
            if fault.kind == "crash":  # the last proposal may have left damage
                runner.renew()
            judgement = runner.judge(proposal, fault, timeout=timeout)
            if judgement.fault == fault:
                failure = Failure(proposal, judgement)
            goes_on = count < _MOST_PROPOSALS and budget.spent < ends
            answer = judgement.fault == fault if goes_on else None
            proposal = drawer.call(draw.next_proposal, _START_UP, answer)
    return failure
