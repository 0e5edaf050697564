"""Everything that gradaudit takes from pytest's private names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import pytest
from _pytest.assertion.rewrite import rewrite_asserts

__all__ = ["fixture_functions", "rewrite_asserts", "unittest_errors"]


def fixture_functions(item: pytest.Function) -> Iterator[object]:
    for definitions in item._fixtureinfo.name2fixturedefs.values():
        yield from (definition.func for definition in definitions)


@contextmanager
def unittest_errors(item: pytest.Item, notice: Callable[[BaseException], object]) -> Iterator[None]:
    """Tells of each error in a unittest test as it happens. pytest reports it only after `tearDown`."""
    add = getattr(item, "_addexcinfo", None)

    def noticing(info: Any) -> None:
        notice(info[1])
        assert add
        add(info)

    with patch.object(item, "_addexcinfo", noticing) if add else nullcontext():
        yield
