"""What a target tells about itself, as plain data: workers send it, and `results.json` holds it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

from gradaudit.common.records import Ending, Outcome
from gradaudit.common.sites import Place, Site
from gradaudit.source.backwards import Backward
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


class Lift(IntEnum):
    """Which markers are out of the way while a case runs. Each level includes those before it."""

    NOTHING = 0
    TIME = 1  # those whose reason is time alone
    SKIPS = 2  # skips and guards that may be there for time
    FAST_MODE = 3  # whatever else asks for fast mode

    @property
    def suffix(self) -> str:
        """Ends the id of a case that runs so."""
        return _SUFFIXES.get(self, "")


_SUFFIXES = {Lift.SKIPS: " (review)", Lift.FAST_MODE: " (full mode)"}


def plain_id(case: str) -> str:
    """Gives the id that a case has with only time markers lifted."""
    return case.removesuffix(_SUFFIXES[Lift.SKIPS]).removesuffix(_SUFFIXES[Lift.FAST_MODE])


class Case(Struct, frozen=True, kw_only=True, gc=False):
    """One test as CI runs it."""

    id: str
    op: str  # the op or the test
    check: str  # this, `dtype` and `mode` are empty where the test chooses them itself
    device: str
    dtype: str
    mode: Literal["full", "fast", ""] = "full"
    weight: float = 0.0  # a guess at relative cost: the heaviest case is tried first
    lift: Lift = Lift.TIME

    @property
    def plain(self) -> str:
        return plain_id(self.id)


class HelperCall(Struct, frozen=True, order=True):
    """A call of a helper that leaves the mode to the helper's default."""

    file: str
    span: Span
    group: str  # its value on the marker's axis, which it shares with the other calls of the same tests


class Branch(Struct, frozen=True, order=True):
    """A call that stands under a condition, and leads to a marker in a helper."""

    file: str
    span: Span
    cases: tuple[str, ...]  # those that may make it


class Marker(Struct, frozen=True, kw_only=True):
    """A place in source that holds cases back, weakens them or expects them to fail."""

    file: str
    line: int
    span: Span
    action: Literal["skip", "guard", "fast_mode", "xfail"]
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
    review: bool = False  # whether its cases may run although its reason is not time alone
    inert: str = ""  # why it holds nothing back
    gated: bool = False  # whether only a run of a test shows if it acts
    shared: bool = False  # whether it stands outside any test
    calls: tuple[HelperCall, ...] = ()  # for a helper's default
    branches: tuple[Branch, ...] = ()  # each must be seen to run
    unfreeable: dict[str, str] = {}  # the cases for which a helper's default must stay, each with why

    @property
    def key(self) -> tuple[str, Span]:
        return self.file, self.span

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def candidate(self) -> bool:
        """Whether a scan decides it."""
        return (self.about is About.TIME or self.review) and self.gradients and bool(self.covers) and not self.inert

    @property
    def lift(self) -> Lift:
        return lift_of(self.about, pin=self.action == "fast_mode")

    def calls_to_edit(self, held: Collection[str]) -> tuple[list[HelperCall], bool]:
        """Chooses the calls that must ask for fast mode once it is no longer the default.

        If they are the most, the default stays, and the others ask for full mode. Also gives what they ask for.
        """
        groups = {group for values in self.covers.values() for group in values}.difference(held)
        freed = [call for call in self.calls if call.group in groups]
        staying = [call for call in self.calls if call.group not in groups]
        return (staying, True) if len(staying) <= len(freed) else (freed, False)


def lift_of(about: About, *, pin: bool) -> Lift:
    return Lift.TIME if about is About.TIME else Lift.FAST_MODE if pin else Lift.SKIPS


class Watched(Struct, frozen=True, kw_only=True):
    """A test that may reach a checker, and what one run of it showed."""

    id: str  # of its case
    name: str  # its node id, without parameters
    device: str
    file: str = ""  # this and `line` are of its `def`, if that is the project's
    line: int = 0
    lift: Lift = Lift.NOTHING
    outcome: Outcome = Outcome.NOT_RUN  # skipped, without a run, where a marker holds it back
    message: str = ""
    seconds: float = 0.0
    seconds_ours: float = 0.0  # with gradaudit's checker
    checks: int = 0
    fast_checks: int = 0
    settled: bool = False  # whether gradaudit's checker was tried on each of its checks, and did not disturb it
    sites: tuple[Site, ...] = ()
    acted: tuple[tuple[str, Span], ...] = ()  # the guards that held a check back, and the pins that weakened one
    lines: tuple[Place, ...] = ()  # those on its ways to guards and pins
    backwards: tuple[Backward, ...] = ()  # the hand-written ones that its checks ran


class Absence(Struct, frozen=True):
    """A check that a reader would expect, and that is not there."""

    place: str
    why: str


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
    tests: tuple[Watched, ...] = ()
    absences: tuple[Absence, ...] = ()
    backwards: tuple[Backward, ...] = ()  # the hand-written ones in the project's source
    looked_at: str = ""  # a sentence
    config: str = ""  # the file that holds, or would hold, the options of the whole suite; empty for part of a suite
    uncollected: tuple[str, ...] = ()  # the suite's files that were not imported here, by node id


class CiJob(NamedTuple):
    """What one of the project's CI commands runs."""

    cases: frozenset[str]  # at most
    unread: frozenset[str]  # its words that may choose fewer, such as a shell's variable
    options: frozenset[str]  # of the project's own, which may add parameters

    def stands_in_for(self, other: "CiJob", case: str) -> bool:
        return case in self.cases and self.unread <= other.unread and self.options >= other.options


class State(NamedTuple):
    """What an ordinary run does with a case."""

    held: bool
    pinned: bool = False  # by a marker that can be seen without running it
    xfail: bool = False
    ours: bool = False  # marked to run with gradaudit's checker


@dataclass(frozen=True)
class Rehearsed:
    """How a group of cases went in an ordinary run."""

    endings: dict[str, Ending]  # it stops at the first that runs out of time
    left: dict[str, str] = field(default_factory=dict)  # the state of the process that it left changed, by name
    changed_by: dict[str, str] = field(default_factory=dict)  # for such a name, the watched case that changed it
    seconds: float = 0.0
