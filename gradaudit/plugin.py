"""The pytest plugin: sends torch's gradient checks to gradaudit's checker. Unused, it imports no torch."""

import logging
import sys
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import pytest

from gradaudit.common.words import count

if TYPE_CHECKING:
    from gradaudit.check.audit.auditor import Onlooker
    from gradaudit.check.intercept import CheckCounts
    from gradaudit.targets.suite.site_log import SiteLog

_SEEN: pytest.StashKey[tuple["CheckCounts", "Onlooker"]] = pytest.StashKey()
_SITE_LOG: pytest.StashKey["SiteLog"] = pytest.StashKey()
_MOST_FINDINGS = 10


class _LiveNotices(logging.Handler):
    """Shows the checker's notice of a long check at once. pytest would keep it back until the test has failed."""

    def __init__(self, config: pytest.Config) -> None:
        super().__init__()
        self._config, self.test = config, "collection"

    def emit(self, record: logging.LogRecord) -> None:
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            print(f"\ngradaudit: {self.test}: {record.getMessage()}", file=sys.stderr, flush=True)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.test = nodeid


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradaudit")
    group.addoption(
        "--gradaudit", action="store_true", help="run every gradcheck and gradgradcheck with gradaudit's checker"
    )
    group.addoption(
        "--gradaudit-except",
        action="append",
        default=[],
        metavar="NODE_ID",
        help="leave this file, class or test, named without its parameters, to torch's checker",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gradaudit: run this test's gradient checks with gradaudit's checker")
    notices, logger = _LiveNotices(config), logging.getLogger("gradaudit")
    config.pluginmanager.register(notices)
    logger.addHandler(notices)
    config.add_cleanup(lambda: logger.removeHandler(notices))


def _routed(wanted: bool) -> AbstractContextManager["CheckCounts | None"]:
    if not wanted:
        return nullcontext()
    from gradaudit.check.intercept import intercept

    return intercept(ours=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection(session: pytest.Session) -> Generator[None, Any, Any]:
    with _routed(session.config.getoption("gradaudit")) as counts:
        outcome = yield
    if counts and counts.weakest:  # a check made at import belongs to no test
        session.config.issue_config_time_warning(counts.weakest.warning(), stacklevel=2)
    return outcome


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, Any]:
    names = {node.nodeid.partition("[")[0] for node in item.listchain()}
    is_exempt = not names.isdisjoint(item.config.getoption("gradaudit_except"))
    if not (item.get_closest_marker("gradaudit") or (item.config.getoption("gradaudit") and not is_exempt)):
        return (yield)
    from gradaudit.check.intercept import intercept
    from gradaudit.targets.suite.site_log import SiteLog

    site_log = item.config.stash[_SITE_LOG] = item.config.stash.get(_SITE_LOG, None) or SiteLog(item.config)
    onlooker = site_log.onlooker(item)
    with intercept(ours=True, around=onlooker) as counts:
        item.stash[_SEEN] = counts, onlooker
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if call.when == "teardown" and _SEEN in item.stash:
        counts, onlooker = item.stash[_SEEN]
        del item.stash[_SEEN]
        checks = counts.full + counts.fast
        if (sites := item.config.stash[_SITE_LOG].sites(item, onlooker, checks)) or checks:
            # On the report, and in plain types, so that it crosses xdist.
            report.gradaudit = {
                "checks": checks,
                "fast": counts.fast,
                "weak": len(counts.weak),
                "weakest": str(counts.weakest or ""),
                "sites": sites,
            }
    return report


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    reports = (report for group in terminalreporter.stats.values() for report in group)
    by_test = {report.nodeid: report.gradaudit for report in reports if hasattr(report, "gradaudit")}
    if not by_test and not config.getoption("gradaudit"):
        return
    checks, fast, weak = (sum(tally[key] for tally in by_test.values()) for key in ("checks", "fast", "weak"))
    strict_tests = sum(tally["checks"] > tally["weak"] for tally in by_test.values())
    terminalreporter.section("gradaudit")
    terminalreporter.line(
        f"{count(checks - weak, 'gradient check')} in {count(strict_tests, 'test')} ran at full strictness"
        + (f"; {fast - weak:,} of them had asked for fast mode." if fast > weak else ".")
    )
    if weak:
        terminalreporter.line(f"{count(weak, 'check')} passed only as strictly as fast mode:")
        for test, tally in sorted(by_test.items()):
            if tally["weak"]:
                terminalreporter.line(f"  {test}: {tally['weakest']}")
    if by_test:
        from gradaudit.targets.suite.site_log import findings

        lines = findings(tally["sites"] for tally in by_test.values())
        shown = lines if config.getoption("verbose") > 0 or len(lines) <= _MOST_FINDINGS + 1 else lines[:_MOST_FINDINGS]
        for line in shown:
            terminalreporter.line(line)
        if shown != lines:
            terminalreporter.line(f"and {len(lines) - len(shown):,} more findings; -v shows all.")
