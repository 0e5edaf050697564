"""What else to scan, where a suite seems to hold checks back in a way that its user has to name."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

import pytest

from gradaudit.common.errors import InputError
from gradaudit.common.words import count
from gradaudit.ops.opinfo import OpInfo
from gradaudit.targets.records import Hint
from gradaudit.targets.suite.items import parameters
from gradaudit.targets.suite.marker import MARK, PIN
from gradaudit.targets.suite.sources import SuiteSources


def hints(sources: SuiteSources, tests: Collection[pytest.Item]) -> Iterator[Hint]:
    """Suggests other scans. `tests` are those that check gradients."""
    markers = [sources.markers_on(test).values() for test in tests]
    inert = Counter(name for found in markers for name in {m.name.removeprefix(MARK) for m in found if m.inert})
    for name, number in sorted(inert.items()):
        sentence = f"Nothing here leaves out the mark {name}, on {count(number, 'gradient test')}. If your CI does:"
        yield Hint(sentence, slow_mark=name)
    for database in dict.fromkeys(filter(None, map(_database, tests))):
        yield Hint("These tests come from an op database. For its own markers:", target=database)


def require_marks(sources: SuiteSources, names: Collection[str]) -> None:
    """Refuses a name that stands nowhere in the project, as mistyped."""
    described = sources.conventions().descriptions
    for name in set(names) - {PIN, *described}:
        if not any(name.encode() in file.read_bytes() for file in sources.project.users.files):
            raise InputError(f"--slow-mark {name}: the project has no mark of that name.")


def _database(test: pytest.Item) -> str | None:
    op = parameters(test).get("op")
    for name, value in vars(test.module).items() if isinstance(op, OpInfo) else ():  # type: ignore[attr-defined]
        if isinstance(value, list | tuple) and value and value[0] is op:
            return f"{Path(os.path.relpath(test.path)).as_posix()}:{name}"
    return None
