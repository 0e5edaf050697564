"""The pytest plugin: sends torch's gradient checks to gradaudit's checker. Unused, it imports no torch."""

from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import pytest

from gradaudit.common.words import count, summarize

if TYPE_CHECKING:
    from gradaudit.check.intercept import CheckCounts

_COUNTS: pytest.StashKey["CheckCounts"] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gradaudit").addoption(
        "--gradaudit",
        action="store_true",
        help="run every gradcheck and gradgradcheck with gradaudit's checker",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gradaudit: run this test's gradient checks with gradaudit's checker")


def _routed(wanted: bool) -> AbstractContextManager["CheckCounts | None"]:
    if not wanted:
        return nullcontext()
    from gradaudit.check.intercept import intercept

    return intercept(ours=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection(session: pytest.Session) -> Generator[None, Any, Any]:
    with _routed(session.config.getoption("gradaudit")):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, Any]:
    with _routed(item.config.getoption("gradaudit") or item.get_closest_marker("gradaudit") is not None) as counts:
        if counts:
            item.stash[_COUNTS] = counts
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if call.when == "teardown" and (counts := item.stash.get(_COUNTS, None)):
        report.gradaudit = [counts.full, counts.fast, counts.zero]  # on the report, so that it crosses xdist
    return report


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    reports = (report for group in terminalreporter.stats.values() for report in group)
    by_test = {report.nodeid: report.gradaudit for report in reports if any(getattr(report, "gradaudit", ()))}
    if not by_test and not config.getoption("gradaudit"):
        return
    full, fast, _ = (sum(column) for column in zip([0, 0, 0], *by_test.values(), strict=True))
    terminalreporter.section("gradaudit")
    terminalreporter.line(
        f"{count(full + fast, 'gradient check')} in {count(len(by_test), 'test')} ran at full strictness"
        + (f"; {fast:,} of them had asked for fast mode." if fast else ".")
    )
    if zeros := [test for test, (_, _, zero) in by_test.items() if zero]:
        terminalreporter.line(f"Passed on an all-zero Jacobian, which proves little: {summarize(zeros, most=5)}")
