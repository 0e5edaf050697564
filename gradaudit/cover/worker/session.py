"""A pytest session that collects a suite with its backwards watched, and then stays open to run it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NoReturn

import pytest

from gradaudit.common.errors import InputError
from gradaudit.common.records import storable
from gradaudit.common.words import count, summarize
from gradaudit.cover.journal import CheckRan, Defined, Ended, EventLog, Started
from gradaudit.cover.worker.also import tap_also
from gradaudit.cover.worker.recorder import Recorder
from gradaudit.targets.imports import enter_project
from gradaudit.targets.suite.starting import start_pytest
from gradaudit.watch.coverage import Coverage
from gradaudit.watch.reach import Reached
from gradaudit.workers.serving import heartbeat
from gradaudit.workers.traces import tracing

if TYPE_CHECKING:
    from gradaudit.cover.suite import WatchedLoading


def open_suite(serve: Callable[["WatchedSuite"], NoReturn], loading: "WatchedLoading") -> NoReturn:
    enter_project(loading.spec.cwd, {})
    suite = WatchedSuite(serve, loading)
    with tracing(loading.traces):
        error = start_pytest(loading.spec, suite)
    raise suite.refusal or error


class WatchedSuite:
    """The plugin that pytest calls."""

    def __init__(self, serve: Callable[["WatchedSuite"], NoReturn], loading: "WatchedLoading") -> None:
        self._serve, self.loading = serve, loading
        self.errors: list[str] = []
        self.refusal: InputError | None = None
        self.outcome: Literal["passed", "failed", "skipped"] = "passed"
        self.journal, coverage = EventLog(loading.folder), Coverage(loading.root)
        self.taps, self.recorder = coverage.taps, Recorder(self.journal)
        self.taps.listeners.append(self.recorder)
        self.taps.on_defined = lambda backward: self.journal.write(Defined(backward))
        coverage.reaches.on_new = self._note

    def _note(self, reached: Reached) -> None:
        self.journal.write(CheckRan(reached.backward, reached.nestings, reached.inputs, self.recorder.test))

    def pytest_collection_finish(self) -> None:
        """Taps what the user has named, now that the tests' own import path is in force."""
        try:
            for name in self.loading.also:
                tap_also(self.taps, name)
        except InputError as error:
            self.refusal = error
            pytest.exit(str(error))

    def pytest_exception_interact(self, call: pytest.CallInfo[object], report: object) -> None:
        if isinstance(report, pytest.CollectReport) and call.excinfo:
            error = call.excinfo.value.__cause__ or call.excinfo.value
            self.errors.append(storable(f"{report.nodeid} ({type(error).__name__}: {error})"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        self.items = session.items
        self._serve(self)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed or (report.skipped and self.outcome == "passed"):
            self.outcome = report.outcome


def collected(suite: WatchedSuite) -> tuple[int, list[str]]:
    """Counts the tests, and says which files could not be collected."""
    errors = summarize(suite.errors, most=1)
    if not suite.items:
        raise InputError(f"pytest collected no tests from {suite.loading.spec.label}. {errors}".strip())
    problem = f"{count(len(suite.errors), 'file')} could not be collected: {errors}"
    return len(suite.items), [problem] if errors else []


def run(suite: WatchedSuite, first: int) -> str:
    """Runs the tests from this one on. Says why, if one of them ends the session."""
    items = suite.items[first:]
    for number, (item, following) in enumerate(zip(items, [*items[1:], None], strict=True), first):
        suite.recorder.test, suite.outcome = storable(item.nodeid), "passed"
        suite.journal.write(Started(number, suite.recorder.test))
        heartbeat()
        suite.taps.start_over()
        try:
            item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        except (Exception, KeyboardInterrupt) as error:  # such as that of `pytest.exit`
            return storable(f"{type(error).__name__}: {error}")
        suite.journal.write(Ended(suite.outcome))
    return ""
