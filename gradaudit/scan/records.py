"""Measurements and verdicts, as they stand in `results.json`."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct, structs

from gradaudit.common.records import Cause, Ending, Environment, Outcome, TextEnum
from gradaudit.targets.interface import Kind
from gradaudit.targets.kinds import KINDS
from gradaudit.targets.records import Case, Hint, Marker, TargetSpec

FORMAT = 1
REVISION = 1  # raised when a field is added that has to be worked out for older files
MAX_SHARDS = 10_000
RUNS = 3  # a case fits when this many runs pass within the budget

Seconds = Annotated[float, Meta(ge=0)]


class Engine(TextEnum):
    TORCH = "torch"
    GRADAUDIT = "gradaudit"


class Verdict(TextEnum):
    """What becomes of a marker. Reports list them in this order."""

    BROKEN = "broken"
    REMOVE = "remove"
    NARROW = "narrow"
    SWITCH = "switch"
    KEEP = "keep"
    UNPROVEN = "unproven"
    IGNORED = "ignored"

    @property
    def frees(self) -> bool:
        """Whether `unskip.patch` edits the marker."""
        return self in ("remove", "narrow")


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

    @property
    def worst(self) -> float:
        return max(self.seconds) if self.seconds else 0.0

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


class MarkerRow(Marker, frozen=True, kw_only=True):
    """A marker, with what the scan made of it."""

    in_scope: bool = True  # whether the filters select any of its cases
    verdict: Verdict = Verdict.UNPROVEN
    note: str = ""


class Policy(Struct, frozen=True, kw_only=True):
    budget: Seconds = 1.0
    total_budget: Seconds | None = None
    ci_devices: tuple[str, ...] = ("cpu", "cuda")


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
    markers: list[MarkerRow]
    cases: list[Measurement]  # a known case with no measurement has one row, as `not_run`

    @property
    def target_kind(self) -> Kind:
        return KINDS[self.kind]

    def with_measurements(self, new: list[Measurement]) -> "Results":
        """Adds rows. A `not_run` row stays only while its case has no other."""
        rows = list(dict.fromkeys([*self.cases, *new]))
        measured = {row.id for row in rows if row.outcome is not Outcome.NOT_RUN}
        waiting = {row.id: row for row in rows if row.id not in measured}
        kept = [row for row in rows if row.outcome is not Outcome.NOT_RUN or waiting.get(row.id) is row]
        return structs.replace(self, cases=kept)
