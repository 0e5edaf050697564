"""The one record of settings, and what each floating-point format allows."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from gradaudit.check.errors import GradientMismatch, Inconclusive, Mode, Witness, describe
from gradaudit.check.notices import Stopwatch

AFAR = 2.0**-12  # of an input's size: a step at which rounding to float32 looks smooth


@dataclass(frozen=True, kw_only=True)
class Precision:
    unit: float  # the spacing of numbers at 1
    step: float  # this and the next two are check_grads' defaults; powers of two are added exactly
    atol: float
    rtol: float
    widest: float  # the largest step tried on a disputed entry, of an input of size 1
    ratio: int  # between one step of a ladder and the next
    margin: int  # rounding errors that a gap must exceed to count as more than rounding
    drift: float  # how far a derivative may lie from its float64 counterpart, relative to its size
    stride: float  # the step of a `Secant`, relative to the size of its inputs
    slack: float  # how far a sum of many entries may be off, since a derivative's roundings can lean one way

    @property
    def is_short(self) -> bool:
        """Whether it is that of a format of 16 bits or fewer."""
        return self.unit > SINGLE.unit


DOUBLE = Precision(
    unit=2**-52,
    step=2**-19,
    atol=1e-5,
    rtol=1e-3,
    widest=2**-4,
    ratio=4,
    margin=1024,
    drift=1e-12,
    stride=2**-19,
    slack=1e-6,
)
SINGLE = Precision(
    unit=2**-23, step=2**-8, atol=1e-3, rtol=1e-2, widest=2**-2, ratio=2, margin=8, drift=1e-4, stride=2**-7, slack=1e-2
)
HALF = Precision(
    unit=2**-10, step=2**-4, atol=3e-2, rtol=3e-2, widest=1.0, ratio=2, margin=2, drift=8e-3, stride=2**-5, slack=1e-2
)
BFLOAT = Precision(
    unit=2**-7, step=2**-3, atol=1.5e-1, rtol=1e-1, widest=1.0, ratio=2, margin=1, drift=4e-2, stride=2**-3, slack=1e-2
)

_PRECISIONS = {
    torch.float64: DOUBLE,
    torch.complex128: DOUBLE,
    torch.float32: SINGLE,
    torch.complex64: SINGLE,
    torch.float16: HALF,
    torch.complex32: HALF,
}


def precision_of(tensors: Iterable[torch.Tensor]) -> Precision:
    """Gives that of the coarsest tensor."""
    return precision_of_dtypes(tensor.dtype for tensor in tensors)


def precision_of_dtypes(dtypes: Iterable[torch.dtype]) -> Precision:
    inexact = (dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex)
    return coarsest(DOUBLE, *(_PRECISIONS.get(dtype, BFLOAT) for dtype in inexact))


def coarsest(*precisions: Precision) -> Precision:
    return max(precisions, key=lambda precision: precision.unit)


@dataclass(frozen=True, kw_only=True)
class CheckOptions:
    eps: float
    atol: float
    rtol: float
    seed: int
    precision: Precision = DOUBLE
    modes: tuple[Mode, ...] = ("rev",)  # the derivative being checked; the last mode is the one under test
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    nondet_tol: float = 0.0
    masked: bool = False
    check_grad_dtypes: bool = False
    singles: bool = True  # whether to stand in for full mode's single ones: lone cotangents, round inputs apart

    def __post_init__(self) -> None:
        if not (self.eps > 0 and self.atol >= 0 and self.rtol >= 0):
            raise ValueError(
                "eps must be positive, and atol and rtol zero or more; "
                f"got eps={self.eps}, atol={self.atol}, rtol={self.rtol}."
            )

    def tolerance(self, entries: torch.Tensor) -> torch.Tensor:
        """Gives what torch's rule allows entries of these sizes."""
        return entries.abs().mul_(self.rtol).add_(self.atol)

    def mismatch(self, message: str, witness: Witness | None = None, input_name: str | None = None) -> GradientMismatch:
        return GradientMismatch(self._signed(message), self.modes, witness, self.seed, input_name)

    def inconclusive(self, message: str) -> Inconclusive:
        return Inconclusive(self._signed(message), self.modes, self.seed)

    def _signed(self, message: str) -> str:
        return f"{message}\n  derivative: {describe(self.modes)} (order {len(self.modes)}), seed {self.seed}"
