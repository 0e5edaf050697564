"""What `cover.json` holds, and what workers send towards it."""

import re
from typing import Literal

from msgspec import Struct

from gradaudit.common.records import Environment

FORMAT = 1
MENTION = re.compile("\0([^\0]*)\0([^\0]*)\0")

Replay = Literal["agrees", "differs", "surrogate", "inconclusive", "not_called", "not_replayed"]


class CallResult(Struct, frozen=True):
    """What became of one recorded call."""

    replay: Replay
    note: str = ""
    call: str = ""  # its arguments in a line
    test: str = ""  # that made it
    about: str = ""  # the input that a difference was found in
    in_tangent_space: tuple[str, ...] = ()  # the inputs whose gradients follow that convention
    excused: bool = False  # whether there is a difference, which a convention may explain
    lost: bool = False  # whether it cost its worker


class BackwardRow(Struct, frozen=True, kw_only=True):
    name: str
    file: str
    line: int
    checked: bool
    replay: Replay
    note: str = ""
    deliberate: str = ""  # the user's reason
    inputs: tuple[str, ...] = ()  # that a check has reached
    unchecked_inputs: tuple[str, ...] = ()  # that a test differentiates or the backward serves, and no check reaches
    derivatives: tuple[tuple[str, ...], ...] = ()  # each as "rev" and "fwd", in the order applied
    checked_by: str = ""  # the first such test
    calls: tuple[CallResult, ...] = ()

    @property
    def counts(self) -> bool:
        """Whether it is part of the percentage. No check could pass one that is deliberate."""
        return self.checked or not self.deliberate


class Tests(Struct, frozen=True):
    passed: int = 0
    failed: int = 0
    skipped: int = 0


class Results(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    target: str
    command: str
    environment: Environment
    tests: Tests
    partial: bool = False  # whether the run was interrupted
    problems: tuple[str, ...]  # why the suite's picture is not whole
    backwards: tuple[BackwardRow, ...]

    @property
    def percent(self) -> float:
        counted = [row for row in self.backwards if row.counts]
        return 100 * sum(row.checked for row in counted) / len(counted) if counted else 100.0


class Entry(Struct, frozen=True, kw_only=True):
    """The source of one op of the database. A name to import stands in it as `mention` writes it."""

    name: str
    op: str
    samples: tuple[tuple[str, ...], ...]  # the arguments of each
    arguments: tuple[str, ...] = ()
    options: tuple[str, ...] = ()  # further keywords of its OpInfo
    folders: tuple[str, ...] = ()  # that must be on the import path


def mention(module: str, name: str = "") -> str:
    """Stands for an imported name, or with no name for nothing but the import. No literal holds a raw NUL."""
    return f"\0{module}\0{name}\0"
