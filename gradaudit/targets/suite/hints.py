"""What else to scan, where a suite seems to hold checks back in a way that its user has to name."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

import pytest

from gradaudit.common.errors import InputError
from gradaudit.common.words import count
from gradaudit.ops.opinfo import OpInfo
from gradaudit.source.reasons import About, mentions_time
from gradaudit.targets.records import Hint, Marker
from gradaudit.targets.suite.find import PIN
from gradaudit.targets.suite.sources import SuiteSources


def hints(sources: SuiteSources, tests: Collection[pytest.Item], markers: Collection[Marker]) -> Iterator[Hint]:
    """Suggests other scans. `tests` are those that check gradients."""
    pins = (m for m in markers if m.action == "fast_mode" and m.about is About.OTHER and m.covers)
    if bare := sum(not pin.reason for pin in pins):
        yield Hint(f"{count(bare, 'fast-mode pin')} with no reason. If that is for time:", slow_mark=PIN)
    described = sources.conventions().descriptions
    known = {marker.name.rpartition(".")[2] for _, marker in sources.markers}
    for name, number in Counter(n for test in tests for n in {mark.name for mark in test.iter_markers()}).items():
        if name not in known and mentions_time(described.get(name, "")):
            sentence = (
                f"{count(number, 'gradient test')} with a mark that may mean slow. If CI leaves them out for that:"
            )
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
    op = test.callspec.params.get("op") if hasattr(test, "callspec") else None
    for name, value in vars(test.module).items() if isinstance(op, OpInfo) else ():  # type: ignore[attr-defined]
        if isinstance(value, list | tuple) and value and value[0] is op:
            return f"{Path(os.path.relpath(test.path)).as_posix()}:{name}"
    return None
