"""What the worker that runs the suite writes down as it goes, so that nothing is lost when a test kills it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from gradaudit.source.backwards import Backward

_FILE = "events"


class Started(Struct, frozen=True, tag=True):
    number: int  # among the collected tests
    test: str


class Ended(Struct, frozen=True, tag=True):
    outcome: Literal["passed", "failed", "skipped"]


class Defined(Struct, frozen=True, tag=True):
    """A backward that the source alone may not show."""

    backward: Backward


class CheckRan(Struct, frozen=True, tag=True):
    backward: Backward
    nestings: tuple[tuple[str, ...], ...]
    inputs: tuple[str, ...]
    test: str


class Called(Struct, frozen=True, tag=True):
    backward: Backward
    through: str  # the name of what was called, which may have inherited the backward
    test: str
    compiled: bool  # so that it may have no backward of its own
    file: str = ""  # its snapshot
    why_not: str = ""  # there is none
    turn: tuple[bool, bool] = (False, False)  # whether it is trivial, and new only in a pair. Those are replayed last


Event = Started | Ended | Defined | CheckRan | Called


class EventLog:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file = (folder / _FILE).open("ab", buffering=0)  # now, since a test may replace `open`

    def write(self, event: Event) -> None:
        self._file.write(msgspec.json.encode(event) + b"\n")


def events(folder: Path, offset: int = 0) -> Iterator[Event]:
    with (folder / _FILE).open("rb") as file:
        file.seek(offset)
        yield from (msgspec.json.decode(line, type=Event) for line in file if line.endswith(b"\n"))


def length(folder: Path) -> int:
    return (folder / _FILE).stat().st_size
