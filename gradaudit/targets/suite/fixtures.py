"""A pytest plugin that watches the fixtures which outlast a test."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from gradaudit.common import clock
from gradaudit.targets.interface import Meter
from gradaudit.targets.suite.items import TAG, parameters
from gradaudit.targets.suite.lift import Observer
from gradaudit.targets.suite.process_state import describe
from gradaudit.targets.suite.pytest_internals import fixture_inputs, uses_fixture

_INERT_MARKS = {"parametrize", "usefixtures", "filterwarnings", "skipif", "xfail", "timeout", TAG}


def _own_marks(item: pytest.Item) -> set[str]:
    return {mark.name for mark in item.iter_markers()} - _INERT_MARKS


class SharedFixtures:
    def __init__(self, running: list[pytest.Item], observer: Observer) -> None:
        """`running` are the tests that an ordinary run executes."""
        self._running, self._observer = running, observer
        self.meter: Meter | None = None  # to stop while a fixture runs that those tests pay for
        self.timed: pytest.Item | None = None  # the test that it times
        self.first_seen: dict[str, str] = {}  # the state of each lasting value as it was set up
        self._lasting: dict[pytest.FixtureDef[Any], object] = {}
        self._paused: list[pytest.FixtureDef[Any]] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, Any, Any]:
        if request.scope == "function":
            return (yield)
        shared = self.meter is not None and any(self._shares(item, fixturedef, request) for item in self._running)
        if shared:
            self._pause(fixturedef)
        start, acted = clock.now(), len(self._observer.acted)
        try:
            value = yield
        finally:
            self._resume(fixturedef)
        if shared and self.meter and len(self._observer.acted) > acted:  # it does more than those tests pay for
            self.meter.charge(clock.now() - start)
        if shared:
            request.addfinalizer(lambda: self._pause(fixturedef))  # which runs just before its teardown
        if self.meter is None and request.scope in ("package", "session"):
            self._lasting[fixturedef] = value
            self.first_seen.update(describe(f"the fixture {fixturedef.argname}", value))
        return value

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        self._resume(fixturedef)

    def state(self, outside: Path) -> Iterator[tuple[str, str]]:
        """Describes the lasting values that tests outside this file use."""
        for definition, value in self._lasting.items():
            if any(item.path != outside and uses_fixture(item, definition) for item in self._running):
                yield from describe(f"the fixture {definition.argname}", value)

    def _shares(self, item: pytest.Item, definition: pytest.FixtureDef[Any], request: pytest.FixtureRequest) -> bool:
        if not uses_fixture(item, definition) or request.node not in item.listchain():
            return False
        assert self.timed
        ours, theirs = parameters(self.timed), parameters(item)
        same_value = all(ours.get(name) is theirs.get(name) for name in fixture_inputs(item, definition))
        # A hook or a CI job may leave a test out by a mark of the project's own.
        return same_value and _own_marks(item) <= _own_marks(self.timed)

    def _pause(self, definition: pytest.FixtureDef[Any]) -> None:
        if self.meter and not self._paused:
            self.meter.pause()
        self._paused.append(definition)

    def _resume(self, definition: pytest.FixtureDef[Any]) -> None:
        if definition in self._paused:
            self._paused.remove(definition)
            if self.meter and not self._paused:
                self.meter.resume()
