"""What a check raises."""

from dataclasses import dataclass
from typing import Literal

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


class GradientMismatch(GradcheckError):
    """A wrong derivative. `witness` is None when a side check failed, and no single entry is to blame."""

    def __init__(
        self, message: str, modes: tuple[Mode, ...] = (), witness: Witness | None = None, seed: int = 0
    ) -> None:
        super().__init__(message)
        self.modes = modes
        self.witness = witness
        self.seed = seed


class Inconclusive(Exception):
    """The check can say neither that the derivative is right nor that it is wrong."""

    def __init__(self, message: str, modes: tuple[Mode, ...] = (), seed: int = 0) -> None:
        super().__init__(message)
        self.modes = modes
        self.seed = seed
