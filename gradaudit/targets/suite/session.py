"""A pytest session that collects a suite, then stays open to run single tests on request."""

import math
import random
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pytest
import torch
from msgspec import structs

from gradaudit.common import clock
from gradaudit.common.records import Cause, Ending, Outcome
from gradaudit.common.words import last_line
from gradaudit.source.backwards import Backward, Backwards
from gradaudit.source.layout import project_root
from gradaudit.source.parsed import span
from gradaudit.source.reasons import names_a_gpu
from gradaudit.targets.endings import ending_of
from gradaudit.targets.imports import Hook, Overlay
from gradaudit.targets.interface import Meter, Target
from gradaudit.targets.project import Project
from gradaudit.targets.records import Case, CiJob, Inventory, Lift, Rehearsed, State, TargetSpec, Watched
from gradaudit.targets.suite.capture import ForkedCapture
from gradaudit.targets.suite.ci_jobs import commands
from gradaudit.targets.suite.fixtures import SharedFixtures
from gradaudit.targets.suite.handover import Handover
from gradaudit.targets.suite.inventory import Collected
from gradaudit.targets.suite.items import TAG, tags
from gradaudit.targets.suite.kind import case_id
from gradaudit.targets.suite.lift import OBSERVER
from gradaudit.targets.suite.process_state import differences, module_state, settings
from gradaudit.targets.suite.pytest_internals import is_skipped, tear_down, unittest_errors
from gradaudit.targets.suite.selection import read_job
from gradaudit.targets.suite.sites import Sites
from gradaudit.targets.suite.sources import SuiteSources
from gradaudit.targets.suite.starting import start_pytest
from gradaudit.targets.suite.watching import watch
from gradaudit.watch.coverage import Coverage


def open_suite(serve: Callable[[Target], NoReturn], spec: TargetSpec, lifted: bool, overlay: Overlay) -> NoReturn:
    raise start_pytest(spec, Suite(serve, spec, lifted, overlay))


class Suite:
    """Both the target and the plugin that pytest calls."""

    def __init__(self, serve: Callable[[Target], NoReturn], spec: TargetSpec, lifted: bool, overlay: Overlay):
        self._serve, self._spec, self._lifted, self._overlay = serve, spec, lifted, overlay
        self._items: dict[str, pytest.Item] = {}
        self._selected: set[pytest.Item] = set()
        self._problems: list[str] = []
        self._endings: list[Ending] = []
        self._raised_at: dict[BaseException, float] = {}
        self._device = "cuda" if torch.cuda.is_available() else "cpu"

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        home = Path(self._spec.name).resolve()
        project = Project(home if home.is_dir() else home.parent, early_config.rootpath.resolve(), self._overlay)
        self.project = project
        self._sources = SuiteSources(project, early_config, self._spec, lift=self._lifted)
        root = project_root(home)
        self._backwards = Backwards(root).listed() if self._lifted else []
        self._coverage = Coverage(root) if self._backwards else None
        self._sites = Sites(self._sources.modules)
        early_config.addinivalue_line("markers", f"{TAG}(number): ties a test to a marker during a scan")
        Hook(self._sources.code, names={OBSERVER: self._sources.observer}).install()
        yield

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool:
        self._own_timeout = settings.timeout or math.inf
        return True  # the scan keeps its limit with the same signal, so we compare afterwards

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._sources.observer.imports.close()
        if report.failed:
            lines = report.longreprtext.splitlines()
            cause = next((line[1:].strip() for line in reversed(lines) if line.startswith("E ")), lines[-1])
            self._problems.append(f"{report.nodeid}: {cause}")

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[case_id(item.nodeid, self._device)] = item

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        self._selected = set(session.items)
        self._session, self._capture = session, ForkedCapture(session.config)
        self._ci_seed = getattr(session.config.option, "randomly_seed", None)  # pytest-randomly's
        self._running = [item for item in session.items if not self._is_held(item) and not is_skipped(item)]
        self._fixtures = SharedFixtures(self._running, self._sources.observer)
        session.config.pluginmanager.register(self._fixtures)
        self._serve(self)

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
            self._endings.append(Ending(Outcome.FAIL, last_line(report.longreprtext)))

    def _skipped(self, reason: str) -> Ending:
        for_a_gpu = self._device == "cpu" and names_a_gpu(reason)
        return Ending(Outcome.SKIPPED, reason, Cause.SKIPS_WITHOUT_GPU if for_a_gpu else None)

    def inventory(self, dtypes: tuple[str, ...]) -> Inventory:
        return Collected(
            spec=self._spec,
            config=self._session.config,
            sources=self._sources,
            sites=self._sites,
            device=self._device,
            items=self._items,
            selected=self._selected,
            held=set(filter(self._is_held, self._selected)),
            problems=self._problems,
            backwards=self._backwards,
        ).inventory()

    def states(self) -> dict[str, State]:
        return {case: self._state(item) for case, item in self._items.items()}

    def _state(self, item: pytest.Item) -> State:
        markers = self._sources.markers_on(item).values()
        marks = {mark.name for mark in item.iter_markers()}
        skipped = "skip" in marks or getattr(getattr(item, "obj", None), "__unittest_skip__", False)
        return State(
            held=item not in self._selected or skipped or self._is_held(item),
            pinned=any(marker.form == "pin" and marker.lift is Lift.TIME for marker in markers),
            xfail="xfail" in marks,
            ours="gradaudit" in marks,
        )

    def warm(self) -> None:
        """Uses what imports on first use, which would look like a test's own start-up."""
        np.random.get_state()

    def run(self, case: Case, repeat: int, meter: Meter) -> Ending:
        if repeat:
            for reseed in (torch.manual_seed, random.seed, np.random.seed):
                reseed(repeat)
        if isinstance(self._ci_seed, int):
            self._session.config.option.randomly_seed = self._ci_seed + repeat
        item, observer = self._items[case_id(case.op, self._device)], self._sources.observer
        observer.lift, observer.acted = case.lift, set()
        self._fixtures.meter, self._fixtures.timed = meter, item
        self._own_timeout, start = math.inf, clock.now()
        self._execute(item, following=None)
        meter.charge(max((observer.import_seconds.get(number, 0.0) for number in tags(item)), default=0.0))
        if clock.now() - start > self._own_timeout:
            self._endings.append(Ending(Outcome.FAIL, f"took longer than its own timeout of {self._own_timeout:g} s"))
        pins = {number: marker for number, marker in self._sources.markers_on(item).items() if marker.form == "pin"}
        idle = [pin for number, pin in pins.items() if pin.lift is case.lift and number not in observer.acted]
        # A pin for review may stand in a branch that only the test's other cases take.
        if idle and (case.lift is Lift.TIME or observer.acted.isdisjoint(pins)):
            self._endings.append(Ending(Outcome.SKIPPED, f"the marker at line {idle[0].node.lineno} did not act here"))
        return self._ending()

    def watch(self, test: Watched, following: str | None, *, audits: bool) -> Watched:
        item, observer = self._items[test.id], self._sources.observer
        observer.lift, observer.acted, observer.lines = test.lift, set(), set()
        tear_down(self._session, item)

        def run() -> Ending:
            self._execute(item, self._items[following] if following else None)
            return self._ending()

        with self._coverage.checked() if self._coverage else nullcontext(set[Backward]()) as backwards:
            seen = watch(test, item, self._sites, run, audits=audits)
        markers = (self._sources.markers[number] for number in sorted(observer.acted))
        acted = tuple((self.project.name(path), span(marker.node)) for path, marker in markers)
        paths = ((Path(file).resolve(), line) for file, line in observer.lines if self._sources.is_served(file))
        lines = tuple(sorted((self.project.name(path), line) for path, line in paths))
        return structs.replace(seen, acted=acted, lines=lines, backwards=tuple(sorted(backwards)))

    def schedule(self) -> list[list[str]]:
        files = groupby(self._running, key=lambda item: item.path)
        return [[case_id(item.nodeid, self._device) for item in items] for _, items in files]

    def rehearse(self, cases: Sequence[str], watched: Collection[str] | None, goes_on: bool) -> Rehearsed:
        items = [self._items[case] for case in cases]
        file = items[0].path
        tear_down(self._session, items[0])
        loaded = {} if watched is None else self.project.modules()
        modules = [module for path, module in loaded.items() if path != file.resolve()]

        def state() -> dict[str, str]:
            if watched is None:
                return {}
            return settings() | module_state(modules) | dict(self._fixtures.state(outside=file))

        def since(before: dict[str, str], after: dict[str, str]) -> dict[str, str]:
            fresh = {name: text for name, text in self._fixtures.first_seen.items() if name in after}
            return differences(fresh | before, after)

        elsewhere = next((item for item in self._items.values() if item.path != file), None)
        handover = Handover([self._items[case] for case in watched or () if self._precedes_another_job(case)])
        self._session.config.pluginmanager.register(handover)
        endings, changed_by, start = {}, dict[str, str](), state()
        latest: dict[str, str] | None = start
        for case, item, following in zip(cases, items, [*items[1:], elsewhere], strict=True):
            before = (latest or state()) if watched and case in watched else None
            self._execute(item, following)
            endings[case], latest = self._ending(), None
            if endings[case].outcome is Outcome.TIMEOUT:
                return Rehearsed(endings)
            if before:
                changed_by = dict.fromkeys(since(before, latest := state()), case) | changed_by
        left = since(start, latest or state())
        self._session.config.pluginmanager.unregister(handover)
        for name, (item, text) in handover.left.items():
            left[name], changed_by[name] = text, case_id(item.nodeid, self._device)
        if not goes_on:
            tear_down(self._session, None)
        return Rehearsed(endings, left, changed_by)

    def _precedes_another_job(self, case: str) -> bool:
        """Whether a later test of its file is held back by a mark, under which some job may run it."""
        items = list(self._items.values())
        later = takewhile(lambda item: item.path == self._items[case].path, items[items.index(self._items[case]) :])
        return any(self._is_held(item) and not is_skipped(item) for item in later)

    def settings(self) -> dict[str, str]:
        """Leaves out the environment and the import path, which any new import may change."""
        return {name: text for name, text in settings().items() if name[0] != "$" and name != "sys.path"}

    def jobs(self) -> dict[str, CiJob]:
        running = (job for job in commands(self.project.root) if job.is_run)
        return {job.title: read_job(job, self._items, self._sources, self._session.config) for job in running}

    def _is_held(self, item: pytest.Item) -> bool:
        """Whether a marker holds it back that CI may act on, though pytest here would not."""
        markers = (self._sources.markers[number][1] for number in tags(item) - self._sources.observer.dormant)
        return any(marker.surely_holds or marker.deselected for marker in markers)

    def _execute(self, item: pytest.Item, following: pytest.Item | None) -> None:
        self._capture.claim()
        self._endings = []
        with unittest_errors(item, lambda error: self._raised_at.setdefault(error, clock.now())):
            item.ihook.pytest_runtest_protocol(item=item, nextitem=following)

    def _ending(self) -> Ending:
        # A skipped subtest was not measured, so it outranks the pass of its parent.
        ranks = (Outcome.SKIPPED, Outcome.XFAIL)
        return min(
            self._endings,
            key=lambda ending: ranks.index(ending.outcome) if ending.outcome in ranks else -1,
            default=Ending(Outcome.PASS),
        )
