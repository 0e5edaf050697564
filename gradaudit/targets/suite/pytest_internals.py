"""Everything that gradaudit takes from pytest's private names."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any
from unittest.mock import patch

import pytest
from _pytest.assertion.rewrite import rewrite_asserts
from _pytest.mark import deselect_by_keyword, deselect_by_mark
from _pytest.skipping import evaluate_skip_marks

__all__ = ["rewrite_asserts"]


def fixture_functions(item: pytest.Function) -> Iterator[object]:
    for definitions in item._fixtureinfo.name2fixturedefs.values():
        yield from (definition.func for definition in definitions)


def uses_fixture(item: pytest.Item, definition: pytest.FixtureDef[Any]) -> bool:
    return isinstance(item, pytest.Function) and definition in item._fixtureinfo.name2fixturedefs.get(
        definition.argname, ()
    )


def fixture_inputs(item: pytest.Item, definition: pytest.FixtureDef[Any]) -> list[str]:
    """Names the fixture, and all that it is built on."""
    assert isinstance(item, pytest.Function)
    names = [definition.argname]
    for name in names:
        found = item._fixtureinfo.name2fixturedefs.get(name, ())
        names += {other for each in found for other in each.argnames} - set(names)
    return names


def is_skipped(item: pytest.Item) -> bool:
    """Whether a mark or unittest's decorator skips it. A condition that raises keeps it from running too."""
    if any(getattr(getattr(item, owner, None), "__unittest_skip__", False) for owner in ("function", "cls")):
        return True
    try:
        return evaluate_skip_marks(item) is not None
    except (Exception, pytest.fail.Exception):
        return True


def matching(items: Iterable[pytest.Item], config: pytest.Config, *, marks: str, words: str) -> list[pytest.Item]:
    """Chooses as `-m` and `-k` would. An expression that pytest cannot read, as with a shell's variable, gets none."""
    chosen = list(items)
    with patch.multiple(config.option, markexpr=marks, keyword=words), patch.object(config.hook, "pytest_deselected"):
        try:
            deselect_by_keyword(chosen, config)
            deselect_by_mark(chosen, config)
        except pytest.UsageError:
            return []
    return chosen


def tear_down(session: pytest.Session, following: pytest.Item | None) -> None:
    """Ends the fixtures that are still set up, and that the following test is not under."""
    with suppress(Exception):
        session._setupstate.teardown_exact(following)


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
