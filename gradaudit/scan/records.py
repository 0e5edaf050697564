"""Measurements and verdicts, as they stand in `results.json`."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct, structs

from gradaudit.common.records import Cause, Ending, Environment, Outcome, TextEnum
from gradaudit.common.sites import Site
from gradaudit.source.backwards import Backward
from gradaudit.targets.interface import Kind
from gradaudit.targets.kinds import KINDS
from gradaudit.targets.records import Absence, Case, Hint, Lift, Marker, TargetSpec, Watched

FORMAT = 1
REVISION = 2  # raised when a field is added that has to be worked out for older files
MAX_SHARDS = 10_000
RUNS = 3  # a case fits when this many runs pass within the budget

Seconds = Annotated[float, Meta(ge=0)]


class Engine(TextEnum):
    TORCH = "torch"
    GRADAUDIT = "gradaudit"


class Patch(TextEnum):
    """By the name of its file. The total budget goes to them in this order."""

    UNSKIP = "unskip.patch"
    REVIEW = "review.patch"
    SWITCH = "switch.patch"

    @property
    def engine(self) -> Engine:
        return Engine.GRADAUDIT if self is Patch.SWITCH else Engine.TORCH


class Verdict(TextEnum):
    """What becomes of a marker. Reports list them in this order."""

    BROKEN = "broken"
    REMOVE = "remove"
    NARROW = "narrow"
    REVIEW = "review"
    SWITCH = "switch"
    KEEP = "keep"
    UNPROVEN = "unproven"
    IGNORED = "ignored"

    @property
    def patch(self) -> Patch | None:
        """Gives the patch that edits the marker."""
        return _PATCHES.get(self)


_PATCHES = {
    Verdict.REMOVE: Patch.UNSKIP,
    Verdict.NARROW: Patch.UNSKIP,
    Verdict.REVIEW: Patch.REVIEW,
    Verdict.SWITCH: Patch.SWITCH,
}


class Measurement(Case, frozen=True, kw_only=True):
    """What happened to a case. After a timeout, the last of `seconds` is a lower bound."""

    engine: Engine = Engine.TORCH
    outcome: Outcome = Outcome.NOT_RUN
    seconds: tuple[Seconds, ...] = ()
    environment: str = ""  # a key of Results.environments
    cause: Cause | None = None
    message: str = ""
    from_log: bool = False
    full_checks: int | None = None  # calls of gradcheck in one run, by mode; None where nobody counted
    fast_checks: int | None = None
    zero_checks: int = 0  # those whose Jacobian was all zero
    forecast: Seconds | None = None  # after a timeout, about how long it would have taken
    baseline: Seconds | None = None  # what it takes to pass today, in fast mode
    runs_needed: int = RUNS  # fewer where no edit rests on it

    @property
    def worst(self) -> float:
        return max(self.seconds) if self.seconds else 0.0

    @property
    def added(self) -> float:
        """Gives the seconds that it is charged with."""
        return max(0.0, round(self.worst - (self.baseline or 0.0), 6))

    @property
    def in_doubt(self) -> bool:
        """Whether it ran, but counts as skipped."""
        return self.cause in (Cause.FLAKY, Cause.LEAKS_STATE, Cause.UNSETTLED, Cause.MAY_BE_EXPECTED)


def unmeasured(case: Case, why: Ending | None = None) -> Measurement:
    """Makes the row of a case that has not run."""
    fields = {name: getattr(case, name) for name in Case.__struct_fields__}
    return Measurement(**fields, cause=why.cause, message=why.message) if why else Measurement(**fields)


class Run(NamedTuple):
    """One run of a case, and what it had to import."""

    row: Measurement
    libraries: list[str]  # modules, which CI pays for only once
    sources: dict[str, str]  # the project's own files, with their hashes
    uncharged: float = 0.0  # seconds in fixtures that other tests pay for
    is_void: bool = False  # whether checks were passed over, and it still did not run out of time


class MarkerRow(Marker, frozen=True, kw_only=True):
    """A marker, with what the scan made of it."""

    in_scope: bool = True  # whether the filters select any of its cases
    hides: str = ""  # a case of it that passes today, and in which the inventory found a wrong gradient
    verdict: Verdict = Verdict.UNPROVEN
    note: str = ""


class Policy(Struct, frozen=True, kw_only=True):
    budget: Seconds = 1.0
    total_budget: Seconds | None = None
    ci_devices: tuple[str, ...] = ("cpu", "cuda")
    rehearsal: Seconds = 60.0  # for the whole suite, with each patch


class Shard(Struct, frozen=True, order=True):
    split: str  # a digest of how the work was divided, the same for every shard of one scan
    index: int
    count: Annotated[int, Meta(le=MAX_SHARDS)]


class Results(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    revision: int = REVISION
    kind: str  # a key of KINDS
    target: TargetSpec
    torch: str  # the release, without the build: "2.13.0"
    root: str  # where the paths of `sources` and `markers` start
    sources: dict[str, str]  # path -> SHA-256
    policy: Policy = Policy()
    commands: tuple[str, ...] = ()
    complete: bool = False
    shards: tuple[Shard, ...] = ()  # the parts that are here; empty for a whole scan
    problems: tuple[str, ...] = ()  # files that could not be read or collected
    hints: tuple[Hint, ...] = ()
    environments: dict[str, Environment] = {}
    timed_all: bool = False  # whether every selected case was to be measured, marked or not
    engines: tuple[Engine, ...] = tuple(Engine)  # those asked for. Without ours, no test is sent to it
    looked_at: str = ""
    config: str = ""  # the file for options of the whole suite, if all of it was collected
    uncollected: tuple[str, ...] = ()  # its files that were not imported, and stay with torch's checker
    absences: tuple[Absence, ...] = ()
    backwards: tuple[Backward, ...] = ()
    sites: list[Site] = []  # the sum of those in `tests`
    tests: list[Watched] = []
    markers: list[MarkerRow]
    cases: list[Measurement]  # a known case with no measurement has one row, as `not_run`

    @property
    def target_kind(self) -> Kind:
        return KINDS[self.kind]

    @property
    def measured(self) -> list[Measurement]:
        return [row for row in self.cases if row.outcome is not Outcome.NOT_RUN]

    @property
    def tests_today(self) -> list[Watched]:
        """Lists the tests as they run with every marker in force."""
        return [test for test in self.tests if test.lift is Lift.NOTHING]

    def with_measurements(self, new: list[Measurement]) -> "Results":
        """Adds rows. A `not_run` row stays only while its case has no other."""
        rows = list(dict.fromkeys([*self.cases, *new]))
        measured = {row.id for row in rows if row.outcome is not Outcome.NOT_RUN}
        waiting = {row.id: row for row in rows if row.id not in measured}
        kept = [row for row in rows if row.outcome is not Outcome.NOT_RUN or waiting.get(row.id) is row]
        return structs.replace(self, cases=kept)
