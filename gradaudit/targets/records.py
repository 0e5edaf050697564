"""What a target tells about itself, as plain data: workers send it, and `results.json` holds it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

from gradaudit.common.records import Ending
from gradaudit.source.parsed import Span
from gradaudit.source.reasons import About


class TargetSpec(Struct, frozen=True):
    """A target as the user named it, and where they stood."""

    name: str  # empty for the suite that pytest finds by itself
    cwd: str
    pytest_args: tuple[str, ...] = ()
    slow_marks: tuple[str, ...] = ()
    more: tuple[str, ...] = ()  # a suite's further paths

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.more) if self.name else ()

    @property
    def label(self) -> str:
        return " ".join(self.names) or Path(self.cwd).name


class Case(Struct, frozen=True, kw_only=True, gc=False):
    """One test as CI runs it."""

    id: str
    op: str  # the op or the test
    check: str  # this, `dtype` and `mode` are empty where the test chooses them itself
    device: str
    dtype: str
    mode: Literal["full", "fast", ""] = "full"
    weight: float = 0.0  # a guess at relative cost: the heaviest case is tried first


class Marker(Struct, frozen=True, kw_only=True):
    """A place in source that holds cases back, weakens them or expects them to fail."""

    file: str
    line: int
    span: Span
    action: Literal["skip", "fast_mode", "xfail"]
    subject: str  # the ops or tests that it sits on, for people
    reason: str
    about: About
    # Each covered case, with its value on each of `axes`: the things that the marker's syntax can name.
    # An empty value is one that it cannot name.
    covers: dict[str, tuple[str, ...]]
    axes: tuple[str, ...] = ()
    joint_axes: bool = True  # whether it can name several axes at once, or only one of them
    gradients: bool = True  # whether any covered case looks like a gradient check
    obstacle: str = ""  # why no measurement could justify an edit

    @property
    def key(self) -> tuple[str, Span]:
        return self.file, self.span

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def candidate(self) -> bool:
        return self.about is About.TIME and self.gradients and bool(self.covers)


class Hint(Struct, frozen=True):
    """Another scan that may find more."""

    sentence: str
    target: str = ""
    slow_mark: str = ""


@dataclass(frozen=True, kw_only=True)
class Inventory:
    kind: str
    torch: str
    root: str
    sources: dict[str, str]
    cases: list[Case]
    markers: list[Marker]
    unavailable: dict[str, Ending] = field(default_factory=dict)  # by case, why this scan cannot run it
    problems: tuple[str, ...] = ()
    hints: tuple[Hint, ...] = ()


class State(NamedTuple):
    """What an ordinary run does with a case."""

    status: Literal["runs", "weakened", "held"]  # weakened: a time marker keeps it in fast mode
    xfail: bool = False
    ours: bool = False  # marked to run with gradaudit's checker


@dataclass(frozen=True)
class Rehearsed:
    """How a group of cases went in an ordinary run."""

    endings: dict[str, Ending]  # it stops at the first that runs out of time
    left: dict[str, str]  # the state of the process that it left changed, by name
    changed_by: dict[str, str]  # for such a name, the watched case that changed it
