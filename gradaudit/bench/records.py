"""What stands in `bench.json`."""

from pathlib import Path
from statistics import median, quantiles
from typing import Annotated, Literal

from msgspec import Meta, Struct

from gradaudit.common import store
from gradaudit.common.errors import InputError
from gradaudit.common.records import Environment, Outcome
from gradaudit.ops.modes import Mode

FORMAT = 1
MAX_CASES = 100_000
MAX_PROCESSES = 100
LARGEST = "largest sample"  # the one point of an op that has no grid

Samples = Annotated[tuple[Annotated[float, Meta(ge=1e-12, le=1e9)], ...], Meta(max_length=MAX_PROCESSES)]


class Setup(Struct, frozen=True, kw_only=True):
    """One call of an op, and how torch is set for it. Its cases differ only in their mode."""

    op: str
    point: str
    device: str
    dtype: str
    autocast: str = "off"
    threads: int = 1
    asked: str = "auto"  # the backend that was asked for

    @property
    def setup(self) -> "Setup":
        return Setup(**{name: getattr(self, name) for name in Setup.__struct_fields__})


class Row(Setup, frozen=True, kw_only=True):
    """A case, and what became of it."""

    mode: Mode
    outcome: Outcome = Outcome.NOT_RUN
    message: str = ""
    inputs: str = ""
    backend: str = ""  # the one that ran
    opaque: bool = False  # the first input was given in MKL-DNN's own layout
    kernel: str = ""
    allocated: Annotated[int, Meta(ge=0, le=2**62)] = 0  # bytes in one call, those freed again included
    seconds: Samples = ()  # of one call: from each process, its fastest block of calls
    yardstick: Samples = ()  # of a fixed loop, timed beside each of `seconds`

    @property
    def key(self) -> tuple[Setup, Mode]:
        return self.setup, self.mode

    @property
    def timed(self) -> bool:
        return self.outcome is Outcome.PASS and bool(self.seconds)

    @property
    def median(self) -> float:
        return median(self.seconds)

    @property
    def spread(self) -> float | None:
        """Gives the interquartile range, as a share of the median."""
        if len(self.seconds) < 2:
            return None
        low, middle, high = quantiles(self.seconds, method="inclusive")
        return (high - low) / middle


class Finding(Setup, frozen=True, kw_only=True):
    """The op pays for training while gradients are off."""

    # unused_buffer: in every mode it fills a buffer that only backward reads.
    # training_path: an input's `requires_grad` makes it do more, although grad mode is off.
    kind: Literal["unused_buffer", "training_path"]
    modes: tuple[Mode, ...]
    kernels: tuple[str, ...]
    wasted: int  # bytes in one call


class Bench(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: Literal["bench"]
    target: str
    command: str = ""
    complete: bool = False
    environments: dict[str, Environment] = {}  # by device
    findings: list[Finding] = []
    cases: Annotated[list[Row], Meta(max_length=MAX_CASES)]


def load(path: Path) -> Bench:
    bench = store.read(path, Bench, FORMAT)
    seen = set()
    for row in bench.cases:
        if row.key in seen:
            raise InputError(f"{path} is damaged: it has {row.op} ({row.point}, {row.mode}) twice.")
        seen.add(row.key)
    return bench
