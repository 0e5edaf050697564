"""Chooses each output's best estimate of its slope, as the steps of a ladder come in from the finest up."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit.check.differences.layout import typical
from gradaudit.check.differences.problem import Rung

_ORDER = 3  # of Richardson's extrapolation: each cancels one more power of the squared step
_LUCK = 64  # times its error bar: how far an estimate may be off before wider steps count as contradicting it


class Estimate(NamedTuple):
    slope: Tensor
    error: Tensor
    step: Tensor  # the finest that went into it


class Ascent:
    """Keeps for each output the estimate that best agrees with the like one a step finer."""

    def __init__(
        self, rung: Rung, step: float, *, ratio: int, rounding: Tensor, atol: float, beside_kinks: Tensor | None
    ) -> None:
        """Starts at the finest rung. Outputs `beside_kinks` may also go by the slope on their undisturbed side."""
        self.step, self._ratio = step, ratio
        self._rounding, self._atol, self._beside_kinks = rounding, atol, beside_kinks
        self._rungs = 1
        # The latest row of Neville's table, for the slope and for the curvature. Both are series in the squared step.
        self._slopes, self._curvatures = [rung.slope], [rung.bend / step]
        self._rung, self._sides = rung, list[Tensor]()
        self.best = Estimate(rung.slope, torch.full_like(rung.slope, math.inf), torch.full_like(rung.slope, step))

    def rise(self, rung: Rung) -> None:
        self.step *= self._ratio
        self._rungs += 1
        slopes, curvatures = [rung.slope], [rung.bend / self.step]
        for order in range(min(_ORDER, len(self._slopes))):
            weight = -1 / (self._ratio ** (2 * order + 2) - 1)
            slopes.append(self._slopes[order].lerp(slopes[order], weight))
            curvatures.append(self._curvatures[order].lerp(curvatures[order], weight))
        for order in range(len(self._slopes)):
            step = self.step / self._ratio**order
            # A kink changes the curvature as much as the slope, also where wider steps agree on a wrong slope.
            error = (curvatures[order] - self._curvatures[order]).abs_().mul_(step / self._ratio)
            if self._rungs == 2:  # two estimates can agree by luck, but not those of most outputs
                self._rounding = self._rounding.clamp(min=typical(error) * step)
            self._offer(slopes[order], error.add_((slopes[order] - self._slopes[order]).abs_()), step)
        if self._beside_kinks is not None:
            self._offer_sides(rung, self._beside_kinks)
        self._slopes, self._curvatures, self._rung = slopes, curvatures, rung

    def would_gain(self, target: float | Tensor) -> bool:
        """Whether the outputs that chose one of the latest steps miss the target together."""
        recent = self.best.step >= self.step / self._ratio ** min(_ORDER, self._rungs - 2)
        return bool((self.best.error / target).nan_to_num_(0, 1e100).mul_(recent).norm() > 1)

    def _offer_sides(self, rung: Rung, allowed: Tensor) -> None:
        weight, finer = -1 / (self._ratio - 1), self._rung
        sides = [
            finer.slope.add(finer.bend, alpha=s).lerp_(rung.slope.add(rung.bend, alpha=s), weight) for s in (1, -1)
        ]
        for side, before in zip(sides, self._sides, strict=False):
            self._offer(side, (side - before).abs_().where(allowed, math.inf), self.step / self._ratio)
        self._sides = sides

    def _offer(self, slope: Tensor, error: Tensor, step: float) -> None:
        """Takes a better estimate, unless it contradicts the finer ones: a narrow feature vanishes from afar."""
        best = self.best
        better = error.add_(self._rounding, alpha=1 / step) < best.error
        if better.any():
            better &= ~((slope - best.slope).abs_().sub_(best.error, alpha=_LUCK) > self._atol / 4)
            self.best = Estimate(
                slope.where(better, best.slope), error.where(better, best.error), best.step.masked_fill(better, step)
            )
