"""Turns a log's tests into measurements of known cases."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from gradaudit.common.errors import InputError
from gradaudit.common.files import digest
from gradaudit.common.records import Cause, Ending, Environment, Outcome
from gradaudit.ops.checks import TORCH_TESTS
from gradaudit.ops.dtypes import DEVICES, DTYPES
from gradaudit.scan.logs import formats
from gradaudit.scan.records import Measurement, Results, unmeasured
from gradaudit.targets.records import Case

MAX_OTHER_TESTS = 50_000  # tests that are no known case are only tabulated, and only so many are kept
_UNCONFIRMED = Ending(Outcome.SKIPPED, "the log does not say that it passed", Cause.UNCONFIRMED)
_FLAKY = Ending(Outcome.SKIPPED, "the log shows that it was rerun, so it is flaky", Cause.FLAKY)

LogMode = Literal["full", "fast", "unpinned"]  # unpinned: full mode, on a branch without the fast-mode pins

_CHECK_OF = {method: check for check, (_, method) in TORCH_TESTS.items()}
_AXES = rf"(?P<device>{'|'.join(DEVICES)}).(?P<dtype>{'|'.join(DTYPES)})"
_TORCH_NAME = re.compile(rf"(?P<check>{'|'.join(_CHECK_OF)})_(?P<op>\w+)_{_AXES}")
_OUR_NAME = re.compile(rf"\w+\[(?P<check>{'|'.join(TORCH_TESTS)})-(?P<op>.+)-{_AXES}\]")
_WORST_FIRST = [Outcome.FAIL, Outcome.ERROR, Outcome.SKIPPED, Outcome.XFAIL, Outcome.PASS, None]


@dataclass
class _LoggedTest:
    outcome: Outcome | None = None
    phases: dict[str, float] = field(default_factory=dict)
    cut_off: bool = False
    ended: bool = False
    rerun: bool = False
    failed_last: bool = False

    @property
    def flaky(self) -> bool:
        """Whether it was rerun. One that still fails in the end is a failure."""
        return self.rerun and not self.failed_last

    def add(self, line: formats.Line) -> None:
        self.rerun |= line.rerun
        if line.outcome:
            self.rerun |= self.ended
            self.ended |= line.final
            self.failed_last = line.outcome.failed
        self.outcome = min(self.outcome, line.outcome, key=_WORST_FIRST.index)
        if line.seconds is not None:
            self.phases[line.phase] = max(line.seconds, self.phases.get(line.phase, 0.0))
            self.cut_off |= line.cut_off and bool(line.phase)

    def seconds(self, floor: float) -> tuple[float, ...]:
        """Adds up its phases. One that a shortened list leaves out took at most as long as the last one in it."""
        unlisted = floor if self.cut_off else 0.0
        parts = sum(self.phases.get(phase, unlisted) for phase in ("setup", "call", "teardown"))
        return (round(max(parts, self.phases.get("", 0.0)), 6),) if self.phases else ()


def _split(test: str) -> tuple[str, tuple[str, ...]]:
    """Splits a test's own name from the modules and classes around it."""
    plain, bracket, parameters = test.partition("[")
    if "::" in plain:
        file, *classes, name = plain.split("::")
        return name + bracket + parameters, (*re.split(r"[/\\]", file.removesuffix(".py")), *classes)
    name, _, around = test.removesuffix(")").rpartition(" (")
    return name, tuple(part for part in around.removesuffix(f".{name}").split(".") if part != "__main__")


class LogReader:
    """Reads logs. `mode` is what the user says the logs ran in. `ops` is asked for names only if a log needs them."""

    def __init__(
        self,
        results: Results,
        mode: LogMode | None,
        device: str,
        ops: Callable[[], Iterable[str]],
    ) -> None:
        self._mode: Literal["full", "fast", ""] = "full" if mode == "unpinned" else mode or ""
        self._device, self._ops, self._alone = device, ops, not results.sources
        # Whatever mode the job ran in, a pinned case ran in fast mode.
        # A guard lets its test pass, so a log tells nothing of the checks behind it.
        unseen = ("guard",) if mode == "unpinned" else ("guard", "fast_mode")
        hidden = {case for m in results.markers if m.action in unseen and m.candidate for case in m.covers}
        hidden |= {case.plain for case in results.cases if case.id in hidden and case.mode == "full"}
        cases = sorted((case for case in results.cases if case.id not in hidden), key=lambda case: case.lift)
        self._cases = {(c.op, c.check, c.device, c.dtype, c.mode): c for c in cases}
        self._nodes: dict[str, set[str]] = defaultdict(set)
        for case in results.cases:
            if node := results.target_kind.node_id(case):
                self._nodes[_split(node)[0]].add(node)
        self._case_of = lru_cache(maxsize=4096)(self._resolve)

    def add(self, results: Results, path: Path) -> Results:
        tests: dict[Case, _LoggedTest] = defaultdict(_LoggedTest)
        others: dict[str, _LoggedTest] = defaultdict(_LoggedTest)
        floor, recognised, cut = float("inf"), False, False

        def of_interest(text: str) -> bool:
            """Whether a line may matter. Once a log is known to be about a database, only its checks do."""
            return bool(self._nodes) or not tests or "grad" in text or "forward_" in text

        for line in formats.read(path, of_interest):
            recognised = True
            if line.cut_off and line.seconds is not None:
                floor = min(floor, line.seconds)
            if case := self._case_of(line.test):
                tests[case].add(line)
            elif self._alone and not tests and (line.test in others or len(others) < MAX_OTHER_TESTS):
                others[line.test].add(line)
            else:
                cut = self._alone
        if not recognised:
            raise InputError(
                f"{path} is not a results file, and has no line of a test log. Logs must be UTF-8, from "
                "unittest -v, pytest -v --durations=0, JUnit XML or slow_tests.json."
            )
        if not tests and cut:
            raise InputError(f"{path} has over {MAX_OTHER_TESTS:,} tests. Give a results file to pick from them.")
        tests = tests or {self._loose(name, "", self._device, ""): test for name, test in others.items()}
        if not tests:
            raise InputError(f"{path} names none of the cases in the results beside it.")
        if not any(test.phases or test.flaky for test in tests.values()):
            raise InputError(f"{path} has no times. Run pytest with -v --durations=0 --durations-min=0, or --junitxml.")
        key = digest(str(path).encode())[:8]
        rows = [self._row(case, test, key, floor if floor < float("inf") else 0.0) for case, test in tests.items()]
        environments = results.environments | {key: Environment(hardware=f"CI log {path.name}")}
        return replace(results, environments=environments).with_measurements(rows)

    def _row(self, case: Case, test: _LoggedTest, environment: str, floor: float) -> Measurement:
        if test.flaky:  # without its time, which may be of a run that failed
            return replace(unmeasured(case, _FLAKY), outcome=Outcome.SKIPPED, environment=environment, from_log=True)
        row = unmeasured(case, None if test.outcome else _UNCONFIRMED)
        outcome = test.outcome or Outcome.SKIPPED
        return replace(row, outcome=outcome, seconds=test.seconds(floor), environment=environment, from_log=True)

    def _resolve(self, test: str) -> Case | None:
        name, around = _split(test)
        if nodes := [node for node in self._nodes.get(name, ()) if _same_place(node, test)]:
            case = self._cases.get((nodes[0], "", self._device, "", "")) if len(nodes) == 1 else None
            return case if case and self._mode else self._loose(nodes[0], "", self._device, "")
        found = _TORCH_NAME.fullmatch(name) or _OUR_NAME.fullmatch(name)
        # Other classes, such as those for modules and dynamo, have methods of the same names.
        if not found or (found.re is _TORCH_NAME and around and "Gradients" not in around[-1]):
            return None
        check, op = _CHECK_OF.get(found["check"], found["check"]), found["op"]
        if found.re is _TORCH_NAME:
            op = self._op_names.get(op, op)
        key = op, check, found["device"], found["dtype"]
        return self._cases.get((*key, self._mode)) or self._loose(*key)

    def _loose(self, op: str, check: str, device: str, dtype: str) -> Case:
        """Makes a case that only the tables show: no marker covers it."""
        name = "-".join([check, op, device, dtype]) if check else op
        return Case(id=f"{name} (log)", op=op, check=check, device=device, dtype=dtype, mode=self._mode)

    @cached_property
    def _op_names(self) -> dict[str, str]:
        """Finds, by the form that test names give it, each op that has that form to itself."""
        found: dict[str, set[str]] = defaultdict(set)
        for op in self._ops():
            found[op.replace(".", "_")].add(op)
        return {form: min(ops) if len(ops) == 1 else f"{form} (ambiguous)" for form, ops in found.items()}


def _same_place(node: str, test: str) -> bool:
    """Whether both name one file and class. unittest names a module by its import, without the first folders."""
    known, logged = _split(node)[1], _split(test)[1]
    return known == logged if "::" in test.partition("[")[0] else bool(logged) and known[-len(logged) :] == logged
