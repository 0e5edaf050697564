"""A pytest session that collects a suite, then stays open to run single tests on request."""

import ast
import io
import math
import os
import random
import sys
import tempfile
from collections.abc import Callable, Generator
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pytest
import torch

from gradaudit.common import clock
from gradaudit.common.errors import InputError
from gradaudit.common.records import Cause, Ending, Outcome
from gradaudit.common.words import summarize
from gradaudit.source.reasons import About, names_a_gpu
from gradaudit.targets.endings import ending_of
from gradaudit.targets.imports import Hook, Overlay
from gradaudit.targets.interface import Target
from gradaudit.targets.project import Project
from gradaudit.targets.records import Case, Inventory, State, TargetSpec
from gradaudit.targets.suite.cases import case_id
from gradaudit.targets.suite.hints import hints, require_marks
from gradaudit.targets.suite.kind import SUITE
from gradaudit.targets.suite.lift import OBSERVER, TAG
from gradaudit.targets.suite.pytest_internals import unittest_errors
from gradaudit.targets.suite.scopes import MarkerScopes, tags
from gradaudit.targets.suite.settings import settings
from gradaudit.targets.suite.sources import SuiteSources
from gradaudit.workers.hardware import torch_release
from gradaudit.workers.process import SCRATCH

# Plugins that would start processes of their own, or change a test's time.
_NEUTRAL = {"xdist": ["-n0"], "pytest_cov": ["--no-cov"]}


def open_suite(serve: Callable[[Target], NoReturn], spec: TargetSpec, lifted: bool, overlay: Overlay) -> NoReturn:
    sys.path.append(spec.cwd)  # as `python -m pytest` would, but behind what is installed
    suite = Suite(serve, spec, lifted, overlay)
    scratch = os.environ["PYTEST_DEBUG_TEMPROOT"] = tempfile.mkdtemp(dir=os.environ[SCRATCH])
    options = ["--capture=sys", "--color=no", "--maxfail=0", "-o", f"cache_dir={scratch}/cache"]
    options += ["-W", "ignore::pytest.PytestAssertRewriteWarning"]  # about our own package, which is loaded already
    with redirect_stderr(suite.errors):
        pytest.main([spec.name, *spec.pytest_args, *options], plugins=[suite])
    lines = [line.removeprefix("E  ").strip() for line in suite.errors.getvalue().splitlines() if line.strip()]
    why = [line for line in lines if "error:" in line] or lines[:1] + lines[1:][-1:] or ["it ran no collection"]
    raise InputError(f"pytest could not start on {spec.name}: {' '.join(why)}")


class Suite:
    """Both the target and the plugin that pytest calls."""

    def __init__(self, serve: Callable[[Target], NoReturn], spec: TargetSpec, lifted: bool, overlay: Overlay):
        self._serve, self._spec, self._lifted, self._overlay = serve, spec, lifted, overlay
        self.errors = io.StringIO()
        self._items: dict[str, pytest.Item] = {}
        self._selected: set[pytest.Item] = set()
        self._problems: list[str] = []
        self._endings: list[Ending] = []
        self._raised_at: dict[BaseException, float] = {}
        self._device = "cuda" if torch.cuda.is_available() else "cpu"

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config, args: list[str]) -> Generator[None]:
        for plugin, options in _NEUTRAL.items():
            args += options if early_config.pluginmanager.has_plugin(plugin) else []
        home = Path(self._spec.name).resolve()
        project = Project(home if home.is_dir() else home.parent, early_config.rootpath.resolve(), self._overlay)
        self.project = project
        self._sources = SuiteSources(project, self._overlay, early_config, self._spec.slow_marks, self._lifted)
        early_config.addinivalue_line("markers", f"{TAG}(number): ties a test to a marker during a scan")
        Hook(self._sources.code, names={OBSERVER: self._sources.observer}).install()
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.option.basetemp = None  # each worker would empty it under the others

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool:
        self._own_timeout = settings.timeout or math.inf
        return True  # the scan keeps its limit with the same signal, so we compare afterwards

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.errors.write(excinfo.exconly())

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.errors.write(excinfo.exconly())

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            lines = report.longreprtext.splitlines()
            cause = next((line[1:].strip() for line in reversed(lines) if line.startswith("E ")), lines[-1])
            self._problems.append(f"{report.nodeid}: {cause}")

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[case_id(item.nodeid, self._device)] = item

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        self._selected = set(session.items)
        session.config.option.tbstyle = "no"  # drawing a traceback that nobody reads takes a tenth of a second
        self._serve(self)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        self._after_set_up = settings()
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if report.failed and call.excinfo:
            ending = ending_of(call.excinfo.value)
            self._endings.append(replace(ending, noticed_at=self._raised_at.get(call.excinfo.value, ending.noticed_at)))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Notes each outcome. Subtests report here too, whatever their parent goes on to say."""
        if report.skipped and hasattr(report, "wasxfail"):
            ran = not report.wasxfail.startswith("[NOTRUN]")
            self._endings.append(Ending(Outcome.XFAIL, report.wasxfail) if ran else self._skipped(report.wasxfail))
        elif report.skipped:
            why = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
            self._endings.append(self._skipped(why.removeprefix("Skipped: ")))
        elif not report.passed and not any(ending.outcome is Outcome.TIMEOUT for ending in self._endings):
            self._endings.append(Ending(Outcome.FAIL, report.longreprtext.strip().rpartition("\n")[2]))

    def _skipped(self, reason: str) -> Ending:
        for_a_gpu = self._device == "cpu" and names_a_gpu(reason)
        return Ending(Outcome.SKIPPED, reason, Cause.SKIPS_WITHOUT_GPU if for_a_gpu else None)

    def inventory(self, dtypes: tuple[str, ...]) -> Inventory:
        if not self._items:
            why = f" {summarize(self._problems, most=1)}" if self._problems else ""
            raise InputError(f"pytest collected no tests from {self._spec.name}.{why}")
        require_marks(self._sources, self._spec.slow_marks)
        scopes = MarkerScopes(self._sources, self._items)
        markers = sorted(scopes.markers(), key=lambda marker: marker.key)
        listed = scopes.gradient_tests.union(*(marker.covers for marker in markers))
        items = {case: item for case, item in self._items.items() if case in listed}
        deselected = Ending(Outcome.NOT_RUN, "deselected by pytest's options", Cause.DESELECTED)
        left_out = {case: deselected for case in items if items[case] not in self._selected}
        project = self.project
        return Inventory(
            kind=SUITE.name,
            torch=torch_release(),
            root=str(project.root),
            sources=project.hashes({*project.modules(), *(path for path, _ in self._sources.markers)}),
            cases=[self._case(case, item) for case, item in items.items()],
            markers=markers,
            unavailable=left_out | scopes.held_elsewhere,
            problems=tuple(self._problems),
            hints=tuple(hints(self._sources, [items[case] for case in sorted(scopes.gradient_tests)], markers)),
        )

    def _case(self, case: str, item: pytest.Item) -> Case:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        numbers = [n for value in values for n in (value if isinstance(value, tuple | list) else [value])]
        weight = sum(math.log(n) for n in numbers if type(n) is int and n > 0)
        return Case(id=case, op=item.nodeid, check="", device=self._device, dtype="", mode="", weight=weight)

    def states(self) -> dict[str, State]:
        return {case: self._state(item) for case, item in self._items.items()}

    def _state(self, item: pytest.Item) -> State:
        found = [self._sources.markers[number][1] for number in tags(item)]
        pins = [marker.form == "pin" for marker in found if marker.about is About.TIME or marker.always]
        marks = {mark.name for mark in item.iter_markers()}
        skipped = "skip" in marks or getattr(getattr(item, "obj", None), "__unittest_skip__", False)
        held = item not in self._selected or skipped or not all(pins)
        return State("held" if held else "weakened" if pins else "runs", "xfail" in marks, "gradaudit" in marks)

    def warm(self) -> None:
        """Uses what imports on first use, which would look like a test's own start-up."""
        settings()
        np.random.get_state()

    def run(self, case: Case, repeat: int) -> Ending:
        if repeat:
            for reseed in (torch.manual_seed, random.seed, np.random.seed):
                reseed(repeat)
        item, self._endings = self._items[case.id], []
        reached = self._sources.observer.reached
        reached.clear()
        self._own_timeout, start = math.inf, clock.now()
        before = self._after_set_up = settings()
        with unittest_errors(item, lambda error: self._raised_at.setdefault(error, clock.now())):
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        # What its fixtures set, they set for other tests too; and a test that is only pinned has always run.
        leaks = [name for name, now in settings().items() if now not in (before[name], self._after_set_up[name])]
        if leaks and any(self._sources.markers[number][1].form != "pin" for number in tags(item)):
            self._endings.append(
                Ending(Outcome.SKIPPED, f"could break later tests: it leaves {leaks[0]} changed", Cause.LEAKS_STATE)
            )
        if clock.now() - start > self._own_timeout:
            self._endings.append(Ending(Outcome.FAIL, f"took longer than its own timeout of {self._own_timeout:g} s"))
        for number in sorted(tags(item) - reached):
            marker = self._sources.markers[number][1]
            if marker.about is About.TIME and (marker.form == "pin" or isinstance(marker.node, ast.If)):
                self._endings.append(
                    Ending(Outcome.SKIPPED, f"the marker at line {marker.node.lineno} did not act here")
                )
        # A skipped subtest was not measured, so it outranks the pass of its parent.
        ranks = (Outcome.SKIPPED, Outcome.XFAIL)
        return min(
            self._endings,
            key=lambda ending: ranks.index(ending.outcome) if ending.outcome in ranks else -1,
            default=Ending(Outcome.PASS),
        )
