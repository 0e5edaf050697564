"""A pytest plugin that sees what a test leaves to the later tests of its own file."""

from collections.abc import Collection, Generator
from typing import Any

import pytest

from gradaudit.targets.suite.process_state import globals_of


class Handover:
    """Matters where a mark keeps those in another CI job, which no longer runs the freed test before them."""

    def __init__(self, watched: Collection[pytest.Item]) -> None:
        self._watched = watched
        self.left: dict[str, tuple[pytest.Item, str]] = {}  # by name, who set it and to what

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        if item not in self._watched or not isinstance(item, pytest.Function):
            return (yield)
        before = globals_of(item.module)
        result = yield
        self.left |= {name: (item, text) for name, text in globals_of(item.module).items() if before.get(name) != text}
        return result
