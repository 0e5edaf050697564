"""How a result differs from a trusted one: in each number, and for each tensor in its scale and its spread."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit.check.differences.layout import Layout, largest, part, rms
from gradaudit.check.differences.options import DOUBLE, Precision

_PEERS = 3  # times the error that the trusted formula makes in the same dtypes: what a tensor may be off by
_PEERS_EACH = 12  # and a single number
_SIGMAS = 5
_LEAN = 4  # a tensor as a whole may be off by this many times less than each of its numbers
_STEADY = 0.3  # of a difference: how far it may vary between neighbouring points


class Tolerance(NamedTuple):
    precision: Precision
    atol: float
    drift: float  # of each number's size, and its tensor's
    is_reference: bool


class Differences:
    """Holds one difference for each number, then each tensor's error of scale, then each tensor's spread of errors."""

    def __init__(
        self, layout: Layout, found: Tensor, wanted: Tensor, peer: Tensor | None, tolerance: Tolerance, residue: float
    ) -> None:
        """`peer` is the trusted result in the given dtypes. `residue` is what rounding leaves of terms that cancel."""
        self.layout, self.found, self.wanted, self._tolerance = layout, found, wanted, tolerance
        self._spans = [span for span in layout.spans if span]
        self.error = nearest = found - wanted
        if peer is not None:  # where rounding flips a branch, either side is right
            nearest = (found - peer).where((found - peer).abs() < nearest.abs(), nearest)
        # A derivative that is zero comes out as what rounding leaves of the others.
        self._largest = largest(wanted.nan_to_num(0, 0, 0)).item()
        self._floor = tolerance.atol + tolerance.precision.margin * tolerance.precision.unit * self._largest
        each = wanted.abs().mul_(tolerance.drift).add_(self._floor + residue)
        scales, spreads = [], []
        for span in self._spans:
            error, truth = part(self.error, span), part(wanted, span)
            noise = 0.0 if peer is None else rms((part(peer, span) - truth).nan_to_num(0, 0, 0))
            part(each, span).add_(tolerance.drift * rms(truth) + _PEERS_EACH * noise)
            scales.append(self._scale(error, truth, noise, layout.tensors[layout.owner(span.start)].dtype))
            spreads.append((rms(part(nearest, span)), self._spread(truth, noise, peer is not None)))
        pooled = found.new_tensor(scales + spreads)
        self._values, self._allowed = torch.cat([nearest, pooled[:, 0]]), torch.cat([each, pooled[:, 1]])
        self._excess = (self._values.abs() / self._allowed).masked_fill_(self._values == 0, 0).nan_to_num_(math.inf)

    def suspects(self) -> Tensor:
        return self._excess > 1

    def worst(self, suspects: Tensor) -> int:
        """Picks a scale if one is among them, since it says the most."""
        scales = range(self.layout.size, self.layout.size + len(self._spans))
        excess = self._excess * suspects
        return scales[int(part(excess, scales).argmax())] if part(suspects, scales).any() else int(excess.argmax())

    def pools(self, suspects: Tensor) -> int:
        """Counts the numbers of the largest tensor whose scale or spread is among them."""
        pooled = suspects[self.layout.size :].nonzero()[:, 0].tolist()
        return max((len(self._spans[index % len(self._spans)]) for index in pooled), default=0)

    def recur_in(self, other: "Differences") -> Tensor:
        """Marks those that are about the same there. A spread, which has no sign to keep, need only be too large."""
        same = (other._values - self._values).abs() <= _STEADY * self._values.abs()
        same |= ~(other._values.isfinite() | self._values.isfinite())
        same[-len(self._spans) :] = other.suspects()[-len(self._spans) :]
        return same

    def coordinate(self, suspect: int) -> int:
        """Gives the number that shows the difference best."""
        if suspect < self.layout.size:
            return suspect
        span = self._spans[(suspect - self.layout.size) % len(self._spans)]
        return span[int(part(self._excess, span).argmax())]

    def describe(self, suspect: int) -> str:
        if suspect < self.layout.size:
            return f"in {int(self.suspects()[: self.layout.size].sum()):,} of {self.layout.size:,} numbers"
        value, allowed = self._values[suspect].item(), self._allowed[suspect].item()
        if suspect < self.layout.size + len(self._spans):
            return f"in scale, by {value:+.2%} where {allowed:.2%} is allowed"
        return f"by {value:.3g} in the mean, where {allowed:.3g} is allowed"

    def resolution(self) -> float:
        """Gives the least error of scale that would show in each tensor that is more than noise."""
        scales = self._allowed[self.layout.size :][: len(self._spans)]
        return max(scales[scales < 1].tolist(), default=math.inf)

    def _scale(self, error: Tensor, truth: Tensor, noise: float, dtype: torch.dtype) -> tuple[float, float]:
        """Fits the error as a multiple of the truth. Rounding averages out of that, and no `atol` hides it."""
        precision, size = self._tolerance.precision, rms(truth)
        if not size > DOUBLE.margin**2 * DOUBLE.unit * max(self._largest, self._tolerance.atol):
            return 0.0, math.inf
        energy = (truth @ truth).item()
        share = (error @ truth).item() / energy
        scatter = ((error - share * truth) * truth).norm().item() / energy
        # Few numbers show little of their own scatter, so each is taken to be as far off as it may be.
        loose = self._tolerance.drift * truth.square().norm().item() / energy
        loose += _PEERS * noise / energy**0.5 + torch.finfo(dtype).tiny * precision.unit / size
        return share, self._tolerance.drift / _LEAN + max(_SIGMAS * scatter, loose)

    def _spread(self, truth: Tensor, noise: float, has_peer: bool) -> float:
        """Gives the mean error that a tensor may have. Only a reference can show that a kernel rounds too much."""
        tolerance = self._tolerance
        if not (tolerance.is_reference and has_peer):
            return math.inf
        return _PEERS * noise + (tolerance.drift * rms(truth) + self._floor) / _LEAN
