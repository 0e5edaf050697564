"""Cases, markers and measurements, as they stand in `results.json`."""

from enum import Enum
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

FORMAT = 1
# Each opens the message of a case that passed but is in doubt, which counts as skipped.
FLAKY = "failed once, then passed in a fresh process"
LEAKY = "could break later tests"
MAX_SHARDS = 10_000
RUNS = 3  # a case fits when this many runs pass within the budget

Seconds = Annotated[float, Meta(ge=0)]
Kind = Literal["opinfo", "torch", "suite"]
Span = tuple[int, int, int, int]  # line, column, end line, end column, as `ast` counts them


class Name(str, Enum):
    __str__ = str.__str__
    __hash__ = str.__hash__  # Enum's own is written in Python


class Engine(Name):
    TORCH = "torch"
    GRADAUDIT = "gradaudit"


class Outcome(Name):
    PASS = "pass"
    FAIL = "fail"
    ERROR = "error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    SKIPPED = "skipped"
    XFAIL = "xfail"
    NOT_RUN = "not_run"

    @property
    def failed(self) -> bool:
        return self in ("fail", "error", "crash")

    @property
    def as_expected(self) -> bool:
        return self in ("pass", "xfail")


class Verdict(Name):
    """In the order that reports list them."""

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


class About(Name):
    """What a marker's reason speaks of."""

    TIME = "time"
    MIXED = "mixed"  # time, and something else as well
    OTHER = "other"


class Case(Struct, frozen=True, kw_only=True, gc=False):
    """One test as CI runs it. A suite's case has its node id as `op`, and no check or dtype."""

    id: str
    op: str
    check: str
    device: str
    dtype: str
    mode: Literal["full", "fast", ""] = "full"
    weight: float = 0.0  # a guess at relative cost: the heaviest case is tried first


class Measurement(Case, frozen=True, kw_only=True):
    """What happened to a case. After a timeout, the last of `seconds` is a lower bound."""

    engine: Engine = Engine.TORCH
    outcome: Outcome = Outcome.NOT_RUN
    seconds: tuple[Seconds, ...] = ()
    environment: str = ""  # a key of Results.environments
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
        return self.outcome is Outcome.SKIPPED and self.message.startswith((FLAKY, LEAKY))


def suite_case_id(node: str, device: str) -> str:
    """A suite's test is one case with GPUs hidden, and another on a machine that shows it one."""
    return node if device == "cpu" else f"{node} ({device})"


def unmeasured(case: Case, why: str = "") -> Measurement:
    return Measurement(**{name: getattr(case, name) for name in Case.__struct_fields__}, message=why)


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
    in_scope: bool = True  # whether the filters select any of its cases
    verdict: Verdict = Verdict.UNPROVEN
    note: str = ""

    @property
    def key(self) -> tuple[str, Span]:
        return self.file, self.span

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def candidate(self) -> bool:
        return self.about is About.TIME and self.gradients and bool(self.covers)


class Environment(Struct, frozen=True, kw_only=True):
    hardware: str
    system: str = ""
    python: str = ""
    torch: str = ""
    gradaudit: str = ""
    threads: int | None = None


class Policy(Struct, frozen=True, kw_only=True):
    budget: Seconds = 1.0
    total_budget: Seconds | None = None
    ci_devices: tuple[str, ...] = ("cpu", "cuda")


class TargetSpec(Struct, frozen=True):
    """A target as the user named it, and where they stood."""

    name: str
    cwd: str
    pytest_args: tuple[str, ...] = ()
    slow_marks: tuple[str, ...] = ()


class Shard(Struct, frozen=True, order=True):
    split: str  # a digest of how the work was divided, the same for every shard of one scan
    index: int
    count: Annotated[int, Meta(le=MAX_SHARDS)]


class Hint(Struct, frozen=True):
    """Another scan that may find more."""

    sentence: str
    target: str = ""
    slow_mark: str = ""


class Results(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: Kind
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
    markers: list[Marker]
    cases: list[Measurement]  # a known case with no measurement has one row, as `not_run`

    def with_measurements(self, new: list[Measurement]) -> "Results":
        """Add rows. A `not_run` row stays only while its case has no other."""
        rows = list(dict.fromkeys([*self.cases, *new]))
        measured = {row.id for row in rows if row.outcome is not Outcome.NOT_RUN}
        waiting = {row.id: row for row in rows if row.id not in measured}
        kept = [row for row in rows if row.outcome is not Outcome.NOT_RUN or waiting.get(row.id) is row]
        return structs.replace(self, cases=kept)
