"""What a check raises."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, TypeVar

from torch.autograd.gradcheck import GradcheckError

Mode = Literal["rev", "fwd"]


def describe(modes: tuple[Mode, ...]) -> str:
    """Names a derivative. Modes are stored in the order applied, so ("rev", "fwd") is "fwd over rev"."""
    return " over ".join(reversed(modes))


@dataclass(frozen=True)
class Place:
    """One real number in a named tensor."""

    name: str
    index: tuple[int, ...]
    part: Literal["real", "imag"] | None = None

    def __str__(self) -> str:
        index = f" at {list(self.index)}" if self.index else ""
        return self.name + index + (f", {self.part} part" if self.part else "")


@dataclass(frozen=True)
class Witness:
    """One entry of a Jacobian that is outside the tolerance."""

    input: Place
    output: Place
    analytic: float
    numeric: float


class Topic(Enum):
    """What a cause is about."""

    BACKWARD = auto()  # of a custom Function
    DETACH = auto()
    NAN = auto()
    PATTERN = auto()
    CONTEXT = auto()  # the fault shows only for some cotangents, or in what the function leaves behind
    KINK = auto()
    STATE = auto()
    NOISE = auto()
    SYMMETRY = auto()
    STAIRS = auto()


@dataclass(frozen=True)
class Explanation:
    """Something measured that explains a failure."""

    topic: Topic
    text: str


class GradientMismatch(GradcheckError):
    """A wrong derivative. `witness` is None where no single entry was found to blame, as when a side check failed."""

    def __init__(
        self,
        message: str,
        modes: tuple[Mode, ...] = (),
        witness: Witness | None = None,
        seed: int = 0,
        input_name: str | None = None,
    ) -> None:
        super().__init__(message)
        self.modes = modes
        self.witness = witness
        self.seed = seed
        self.input_name = witness.input.name if witness else input_name  # whose derivative has wrong values
        self.causes: tuple[Explanation, ...] = ()
        self.finding = message.partition("\n")[0]  # in a line, without advice that only a checker's caller can take

    def is_about(self, *topics: Topic) -> bool:
        """Whether one of its causes has one of these topics."""
        return any(cause.topic in topics for cause in self.causes)


class Inconclusive(Exception):
    """The check can say neither that the derivative is right nor that it is wrong."""

    def __init__(self, message: str, modes: tuple[Mode, ...] = (), seed: int = 0) -> None:
        super().__init__(message)
        self.modes = modes
        self.seed = seed
        self.causes: tuple[Explanation, ...] = ()
        self.finding = message.partition("\n")[0]  # as in `GradientMismatch`


Failure = TypeVar("Failure", GradientMismatch, Inconclusive)


def with_advice(error: Failure, advice: str) -> Failure:
    """Adds to the message's first line which argument to change. Its `finding` stays as it is."""
    first, newline, rest = str(error).partition("\n")
    error.args = (f"{first} {advice}{newline}{rest}",)
    return error


def with_causes(error: Failure, *causes: Explanation) -> Failure:
    """Adds each cause to the error, and to its message above the last line, which names the derivative."""
    head, _, signature = str(error).rpartition("\n")
    error.args = ("\n".join([head, *(f"  {cause.text}" for cause in causes), signature]),)
    error.causes += causes
    return error
