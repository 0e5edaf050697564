"""Runs the cases: profiles each once, then times each once per round, in a fresh process every round.

Only one case runs at a time. Rounds spread a case's samples over the whole run, so a noisy spell touches few,
and those are taken again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from msgspec.structs import replace

from gradaudit.bench.axes import GridPoint
from gradaudit.bench.findings import find
from gradaudit.bench.records import Finding, Row, Setup
from gradaudit.bench.trace import Trace
from gradaudit.bench.verdicts import enough_processes
from gradaudit.common.records import Ending, Outcome
from gradaudit.ops.modes import MODES, Mode, Tag
from gradaudit.render.terminal import Progress
from gradaudit.workers.pool import Recipe
from gradaudit.workers.process import Limits, Worker, WorkerLost
from gradaudit.workers.remote import RemoteModule
from gradaudit.workers.slots import LocalSlot

if TYPE_CHECKING:
    from gradaudit.bench.worker import cases as worker_cases
    from gradaudit.targets.database.base import Database
else:
    worker_cases = RemoteModule("gradaudit.bench.worker.cases")

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")

_PROCESSES = {"cpu": 10, "cuda": 5}  # a process with CUDA takes seconds to start
_RETAKES = 2  # the most extra rounds, for each ordinary one
_BUSY = 1.25  # a yardstick this many times the run's best shows a busy neighbour

Groups = dict[tuple[str, int], dict[Setup, list[Mode]]]


@dataclass(frozen=True)
class Effort:
    processes: int | None
    min_time: float
    timeout: float
    memory: int


class Session:
    def __init__(
        self,
        cases: Sequence[Row],
        points: Sequence[GridPoint],
        slots: Mapping[str, LocalSlot],
        recipe: "Recipe[Database]",
        tag: Tag,
        effort: Effort,
    ) -> None:
        self.rows = {row.key: row for row in cases}
        self.findings: list[Finding] = []
        self._slots, self._recipe, self._tag, self._effort = slots, recipe, tag, effort
        self._left_out = {(point.op, point.label): point.leave_out for point in points}
        self._latest: Worker[Database] | None = None
        self._groups = _grouped(cases)
        enough = enough_processes(len(cases))
        self._rounds = {device: effort.processes or max(usual, enough) for device, usual in _PROCESSES.items()}

    def run(self, report: Progress) -> None:
        setups = [setup for group in self._groups.values() for setup in group]
        for done, _ in enumerate(self._round(self._profile, self._groups), 1):
            report("Profiling", done, len(setups))
        total, done = sum(self._rounds[setup.device] for setup in setups), 0
        rounds = max(self._rounds[device] for device, _ in self._groups)
        for number in range(rounds):
            due = {key: group for key, group in self._groups.items() if number < self._rounds[key[0]]}
            for _ in self._round(self._time, due):
                done += 1
                report("Timing", done, total)
        retakes = _RETAKES * self._rounds["cpu"]
        for number in range(retakes):
            for _ in self._round(self._time, self._disturbed()):
                report("Timing again where the machine was busy", number, retakes)

    def _round(self, visit: Callable[[Setup, Sequence[Mode]], None], groups: Groups) -> Iterator[None]:
        for group in groups.values():
            for setup, modes in group.items():
                visit(setup, modes)
                yield
            self._retire()

    def _disturbed(self) -> Groups:
        """Finds the cases to time again; none on CUDA, where a process costs too much to start."""
        rows = [row for row in self.rows.values() if row.timed and row.device == "cpu"]
        return _grouped(disturbed(rows))

    def _profile(self, setup: Setup, modes: Sequence[Mode]) -> None:
        """Profiles the modes. Findings need every forward one that the grid allows, whichever are timed."""
        first = self.rows[setup, modes[0]]
        needless = ("backward", *self._left_out[setup.op, setup.point].get(setup.device, ()))
        cases = [replace(first, mode=mode) for mode in MODES if mode in modes or mode not in needless]
        traces: dict[Mode, Trace] = {}
        for case, answer in self._ask(worker_cases.inspect, cases):
            if isinstance(answer, Ending):
                row = _ended(case, answer)
            else:
                row, traces[case.mode] = answer
                if row.outcome is Outcome.SKIPPED:
                    del traces[case.mode]
            if case.mode in modes:
                self.rows[case.key] = row
        self.findings += find(setup, traces)

    def _time(self, setup: Setup, modes: Sequence[Mode]) -> None:
        rows = (self.rows[setup, mode] for mode in modes)
        cases = [row for row in rows if row.outcome in (Outcome.NOT_RUN, Outcome.PASS)]
        for case, answer in self._ask(worker_cases.sample, cases, self._effort.min_time):
            most = self._rounds[case.device]
            self.rows[case.key] = _ended(case, answer) if isinstance(answer, Ending) else calmest(answer, most)

    def _ask(
        self,
        function: Callable[Concatenate["Database", Row, Arguments], Answer | Ending],
        cases: Sequence[Row],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[tuple[Row, Answer | Ending]]:
        """Gets the answer for each case of one setup. After a failure, the rest get a new worker."""
        answers: list[Answer | Ending] = []
        while len(answers) < len(cases):
            with self._slots[cases[0].device].lease(self._recipe) as worker:
                self._latest = worker
                if failure := self._call(worker, worker_cases.begin, cases[0].setup, self._tag):
                    answers += [failure] * (len(cases) - len(answers))
                while worker.alive and len(answers) < len(cases):
                    answers.append(self._call(worker, function, cases[len(answers)], *args, **kwargs))
        return list(zip(cases, answers, strict=True))

    def _call(
        self,
        worker: "Worker[Database]",
        function: Callable[Concatenate["Database", Arguments], Answer | Ending],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Answer | Ending:
        limits = Limits(seconds=self._effort.timeout, memory=self._effort.memory)
        try:
            answer = worker.call(function, limits, *args, **kwargs)
        except WorkerLost as lost:
            return Ending(lost.outcome, lost.message)
        if isinstance(answer, Ending) and answer.outcome is not Outcome.SKIPPED:
            worker.close()  # a device-side assert, for one, spoils its process for good
        return answer

    def _retire(self) -> None:
        """Closes the latest worker: one that is not forked lasts, and the next round must not get it again."""
        if self._latest:
            self._latest.close()


def disturbed(rows: Sequence[Row]) -> list[Row]:
    """Finds the cases with a sample from a moment when the machine was slow. A case's own threads slow it too."""
    best: dict[int, float] = {}
    for row in rows:
        best[row.threads] = min(best.get(row.threads, inf), *row.yardstick)
    return [row for row in rows if max(row.yardstick) > _BUSY * best[row.threads]]


def calmest(row: Row, most: int) -> Row:
    """Keeps the best samples by the yardstick alone. To go by their own time would bias the test."""
    kept = sorted(sorted(range(len(row.seconds)), key=row.yardstick.__getitem__)[:most])
    return replace(row, seconds=tuple(row.seconds[i] for i in kept), yardstick=tuple(row.yardstick[i] for i in kept))


def _grouped(cases: Sequence[Row]) -> Groups:
    """Groups cases by device and threads. NNPACK sizes its pool once, so a process serves one number of threads."""
    groups: Groups = {}
    for row in cases:
        groups.setdefault((row.device, row.threads), {}).setdefault(row.setup, []).append(row.mode)
    return groups


def _ended(case: Row, ending: Ending) -> Row:
    return replace(case, outcome=ending.outcome, message=ending.message)
