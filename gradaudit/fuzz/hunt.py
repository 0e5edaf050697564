"""The jobs of a slot: run a batch of examples, and follow up a fault until it has a reproduction."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gradaudit.fuzz.model import Batch, Example, Fault, Verdict
from gradaudit.names import InputError
from gradaudit.results.model import TargetSpec
from gradaudit.run.pool import LOAD_LIMITS, Recipe
from gradaudit.run.process import Limits, Worker, WorkerLost
from gradaudit.run.slots import Seat

_WORK, _DRAW = "gradaudit.fuzz.work", "gradaudit.fuzz.draw"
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

    def require(self, *_: object) -> None:
        if self.left <= 0:
            raise OutOfTime


@dataclass(frozen=True)
class Terms:
    """What all the jobs of a run share."""

    spec: TargetSpec
    recipe: Recipe
    budget: Budget
    timeout: float
    memory: int
    folder: Path  # of the reproductions
    batch_seconds: float = math.inf  # so that a slow op leaves time for the others


class Lead(NamedTuple):
    """An example that has failed, in this run or an earlier one."""

    example: Example
    verdict: Verdict
    batch: Batch | None = None  # to draw it again from; None for an earlier run's
    before: tuple[Example, ...] = ()  # what its worker had run: one of these may have damaged the memory


class Searched(NamedTuple):
    batch: Batch
    verdicts: list[Verdict]
    leads: list[Lead]
    problem: str = ""  # why the op cannot be fuzzed
    bad_input: bool = False  # whether that is for the user to correct


class Followed(NamedTuple):
    lead: Lead
    again: Lead | None = None  # the smallest example that failed on a second run
    source: str = ""
    call: str = ""
    finished: bool = True  # or the time ran out first


class _Runner:
    """Calls into a worker, and takes another when that one is lost."""

    def __init__(self, seat: Seat, terms: Terms) -> None:
        self._seat, self._terms, self._lease = seat, terms, ExitStack()
        self._worker: Worker | None = None

    def renew(self) -> None:
        self._worker = None
        self._lease.close()

    def call(self, function: str, *args: object, seconds: float) -> Any:
        budget = self._terms.budget
        budget.require()
        self._worker = self._worker or self._lease.enter_context(self._seat.lease(self._terms.recipe))
        limits = Limits(min(seconds, budget.left), self._terms.memory)
        try:
            return self._worker.call(function, *args, limits=limits, on_note=budget.require)
        except (WorkerLost, OutOfTime):
            self._worker.close()
            self.renew()
            budget.require()
            raise

    def judge(
        self, example: Example, like: Fault | None = None, *, timeout: float | None = None, repeats: int = _REPEATS
    ) -> Verdict:
        """With `like`, does only what could show that fault."""
        device, seconds = self._seat.device, timeout or self._terms.timeout
        try:
            if like and like.kind == "crash":
                self.call(f"{_WORK}:provoke", example, device, repeats, seconds=seconds)
            only = like.check if like else ""
            verdict: Verdict = self.call(f"{_WORK}:judge", example, device, only, _CHECK_SECONDS, seconds=seconds)
        except WorkerLost as lost:
            if lost.cause == "out_of_memory" or "device-side assert" in lost.message:
                return Verdict("inconclusive", lost.message)
            fault = Fault(example.op, device, "crash" if lost.cause == "crash" else "hang")
            fault = self.call(f"{_WORK}:with_reason", fault, example, seconds=_START_UP)
            return Verdict("failed", lost.message, fault)
        return verdict


@contextmanager
def _runner(seat: Seat, terms: Terms) -> Iterator[_Runner]:
    runner = _Runner(seat, terms)
    try:
        yield runner
    finally:
        runner.renew()


def search(seat: Seat, terms: Terms, batch: Batch) -> Searched:
    found = Searched(batch, [], [])
    with suppress(OutOfTime), _runner(seat, terms) as runner:
        try:
            with _runner(Seat(seat.pool), terms) as drawer:
                examples = drawer.call(f"{_DRAW}:draw", batch, seconds=LOAD_LIMITS.seconds or 0)
        except WorkerLost as lost:
            examples = f"drawing examples: {lost.message}"
        except InputError as error:
            return found._replace(problem=str(error), bad_input=True)
        if isinstance(examples, str):
            return found._replace(problem=examples)
        before: list[Example] = []
        ends = terms.budget.spent + terms.batch_seconds
        for example in examples:
            verdict = runner.judge(example)
            found.verdicts.append(verdict)
            if verdict.fault:
                found.leads.append(Lead(example, verdict, batch, tuple(before)))
            before = [] if verdict.fault and verdict.fault.kind in ("crash", "hang") else [*before, example]
            if terms.budget.spent > ends:
                break
    return found


def follow(seat: Seat, terms: Terms, lead: Lead, *, write: bool) -> Followed:
    """Runs the example again in another worker. With `write`, goes on to shrink it and write its reproduction."""
    try:
        with _runner(seat, terms) as runner:
            again = _second_run(runner, lead)
            if again is None or not write:
                return Followed(lead, again)
            for case in dict.fromkeys([_shrunk(seat, terms, runner, again), again]):
                runner.renew()
                arguments = terms.spec, case.example, case.verdict, terms.timeout, terms.folder
                with suppress(WorkerLost):
                    if written := runner.call(f"{_WORK}:reproduce", *arguments, seconds=terms.timeout + _START_UP):
                        return Followed(lead, case, *written)
    except OutOfTime:
        return Followed(lead, finished=False)
    return Followed(lead)


def _second_run(runner: _Runner, lead: Lead) -> Lead | None:
    fault = lead.verdict.fault
    assert fault
    for example in (lead.example, *reversed(lead.before if fault.kind == "crash" else ())):
        verdict = runner.judge(example, fault, repeats=_REPEATS * (1 if lead.batch else 10))
        if verdict.fault and verdict.fault.alike(fault):
            return Lead(example, verdict, lead.batch)
        runner.renew()
    return None


def _shrunk(seat: Seat, terms: Terms, runner: _Runner, lead: Lead) -> Lead:
    fault, budget = lead.verdict.fault, terms.budget
    assert fault
    if lead.batch is None:
        return lead
    # Half of what is left stays for the reproduction.
    ends = budget.spent + min(max(3.0, budget.seconds / 50), budget.left / 2)
    timeout = terms.timeout / 10 if fault.kind == "hang" else None
    with suppress(WorkerLost), _runner(Seat(seat.pool), terms) as drawer:
        proposal = drawer.call(f"{_DRAW}:first_proposal", lead.batch, lead.example, seconds=_START_UP)
        for count in range(1, _MOST_PROPOSALS + 1):
            if proposal is None:
                break
            if fault.kind == "crash":  # the last proposal may have left damage
                runner.renew()
            verdict = runner.judge(proposal, fault, timeout=timeout)
            if verdict.fault == fault:
                lead = Lead(proposal, verdict)
            goes_on = count < _MOST_PROPOSALS and budget.spent < ends
            answer = verdict.fault == fault if goes_on else None
            proposal = drawer.call(f"{_DRAW}:next_proposal", answer, seconds=_START_UP)
    return lead
