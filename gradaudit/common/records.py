"""How a run ended, and on which machine: the records that every job's results hold."""

from dataclasses import dataclass, field
from enum import Enum

from msgspec import Struct

from gradaudit.common import clock

_MESSAGE_LIMIT = 600


class TextEnum(str, Enum):
    __str__ = str.__str__
    __hash__ = str.__hash__  # Enum's own is written in Python


class Outcome(TextEnum):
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

    @property
    def ran_well(self) -> bool:
        """Whether it leaves a suite green."""
        return self in ("pass", "xfail", "skipped")


class Cause(TextEnum):
    """Why a case had its outcome, where code has to know. Its message is only ever shown."""

    # It failed.
    WRONG_GRADIENT = "wrong_gradient"
    # It counts as skipped.
    FLAKY = "flaky"
    LEAKS_STATE = "leaks_state"  # only in files from release 0.1.0
    UNSETTLED = "unsettled"  # gradaudit's checker passed it only as strictly as fast mode
    MAY_BE_EXPECTED = "may_be_expected"  # it failed, and the list of known failures is out of reach
    SKIPS_WITHOUT_GPU = "skips_without_gpu"  # and the same test is another case on a machine with one
    UNCONFIRMED = "unconfirmed"  # a log gives its time, but not its outcome
    # It was not run.
    NO_GPU = "no_gpu"
    FILTERED = "filtered"
    OTHER_SHARD = "other_shard"
    DESELECTED = "deselected"
    HELD_ELSEWHERE = "held_elsewhere"


@dataclass(frozen=True)
class Ending:
    """How one run of a case ended, or why it cannot start."""

    outcome: Outcome
    message: str = ""
    cause: Cause | None = None
    noticed_at: float = field(default_factory=lambda: clock.now(), compare=False)


class Environment(Struct, frozen=True, kw_only=True):
    hardware: str
    system: str = ""
    python: str = ""
    torch: str = ""
    gradaudit: str = ""
    threads: int | None = None


def storable(message: str) -> str:
    """Cuts a message to the length for a results file, and replaces what UTF-8 cannot hold."""
    return message[:_MESSAGE_LIMIT].encode(errors="replace").decode()
