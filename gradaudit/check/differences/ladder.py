"""One direction measured at many steps, so that each output gets the step that suits it.

A fine step suffers from rounding, and a wide one from curvature and kinks. Each pair of calls measures every output,
so the ladder goes down until no output is still disturbed, and then up for as long as some output gains by it.
"""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit.check.differences.ascent import Ascent, Estimate
from gradaudit.check.differences.layout import typical
from gradaudit.check.differences.problem import Problem, Rung

_DEEPEST = 14  # levels below the first
_NEGLIGIBLE = 0.01  # of atol: a disturbance that is not worth a finer step
_CURVATURE = 1e-3  # of the mean slope: a smaller bend needs no second look


class Direction(NamedTuple):
    vector: Tensor
    span: range  # outside which it is zero


def power_of_two(step: float) -> float:
    """Rounds a step down to one that is added exactly."""
    return 2.0 ** math.floor(math.log2(step))


class Ladder:
    """Measures the given `rows`, or all, along one direction. Level 0 has the given step."""

    def __init__(self, problem: Problem, along: Direction, step: float, rows: Tensor | None = None) -> None:
        self._problem, self._options, self._precision = problem, problem.options, problem.options.precision
        self._along, self._rows, self._step = along, rows, step
        self.rungs: dict[int, Rung] = {}
        # What the descent has found. None stands for no output.
        self.lowest = 0
        self.disturbed: Tensor | None = None  # by more than rounding, where it began
        self.beside_kinks: Tensor | None = None  # of those, the ones that a finer step has calmed
        self.kinked: Tensor | None = None  # and the ones whose one-sided slopes differ at every step
        self._ascent: Ascent | None = None
        self.highest = 0

    def step(self, level: int) -> float:
        return self._step * float(self._precision.ratio) ** level

    def level(self, step: float) -> int:
        """Gives the highest level whose step is no wider."""
        return math.floor(math.log(step / self._step, self._precision.ratio) + 1e-9)

    def rung(self, level: int) -> Rung:
        if level not in self.rungs:
            self.rungs[level] = self.measure(self._along, level)
        return self.rungs[level]

    def measure(self, along: Direction, level: int) -> Rung:
        rung = self._problem.measure(along.vector, self.step(level), along.span)
        return rung if self._rows is None else Rung(rung.slope[self._rows], rung.bend[self._rows])

    def looks_smooth(self, rung: Rung) -> bool:
        """Whether the bends at level 0 are too small to need a second look."""
        low, high = rung.bend.aminmax()
        sharpest = max(-low.item(), high.item())
        return sharpest <= self._options.atol or sharpest <= self._mere_curvature(rung)

    def rough(self, *, accept_kinks: bool) -> Tensor:
        """Finds the outputs that jump, or have a kink, within the step of level 0."""
        bend, finer, ratio = self.rung(0).bend, self.rung(-1).bend, self._precision.ratio
        lasting = (ratio * finer - bend).abs_().div_(ratio - 1)
        smooth = lasting <= self.rounding(-1).div_(16).add_(self._mere_curvature(self.rung(0)))
        if accept_kinks:
            smooth |= finer.abs() <= bend.abs().mul_(1.5)
        return ~smooth

    def descend(self, start: int = 0, *, finest: float = 0.0) -> None:
        """Takes finer steps until each output is calm, or a finer one could not resolve its tolerance."""
        floor = max(start - _DEEPEST, self.level(finest) + 2 if finest else -math.inf)
        level, disturbed = start, self._is_disturbed(start)
        self.disturbed = self.beside_kinks = self.kinked = None
        if disturbed.any():
            self.disturbed = disturbed
            while level > floor and (disturbed & self._resolves(level - 2)).any():
                level -= 1
                disturbed = disturbed & self._is_disturbed(level)
        if self.disturbed is not None and level < start:
            bends = [self.rung(level + offset).bend for offset in (-1, 0, 1)]
            lasts = torch.maximum((bends[0] - bends[1]).abs(), (bends[1] - bends[2]).abs()) < bends[1].abs() / 3
            kinked = self.disturbed & lasts & (bends[1].abs() > self._options.atol / 2)
            # Curvature is gone from this combination of two bends, and a kink is not.
            sharp = (self._precision.ratio * self.rung(start - 1).bend - self.rung(start).bend).abs_()
            beside = self.disturbed & ~disturbed & ~kinked & (sharp > self.rung(start).bend.abs() / 2)
            self.kinked, self.beside_kinks = (mask if mask.any() else None for mask in (kinked, beside))
        self.lowest = level - 1

    def jumps(self) -> Tensor | None:
        """Finds the outputs that the descent has shown to jump by the same amount at its finest steps, if any."""
        if self.disturbed is None or self.lowest > -3:
            return None
        levels = range(self.lowest, self.lowest + 3)
        heights = torch.stack([torch.hypot(*self.rung(level)) * self.step(level) for level in levels])
        low, high = heights.aminmax(dim=0)
        jumps = (high < 1.1 * low) & (low > self.rounding(0).add_(self._options.atol).mul_(self._step))
        return jumps if jumps.any() else None

    def begin(self, level: int, beside_kinks: Tensor | None = None) -> None:
        """Starts the estimates afresh from this level and the next."""
        self._ascent = Ascent(
            self.rung(level),
            self.step(level),
            ratio=self._precision.ratio,
            rounding=self._sizes * self._precision.unit,
            atol=self._options.atol,
            beside_kinks=beside_kinks,
        )
        self.highest = level + 1
        self._ascent.rise(self.rung(self.highest))

    def climb(self, target: float | Tensor, widest: float) -> Estimate:
        """Takes wider steps until the errors that still shrink are within the target together."""
        assert self._ascent, "begin first"
        while self.step(self.highest + 1) <= widest and self._ascent.would_gain(target):
            self.highest += 1
            self._ascent.rise(self.rung(self.highest))
        return self._ascent.best

    def rounding(self, level: int) -> Tensor:
        """Gives the most that rounding, inside the function too, is taken to do to the slopes at this level."""
        size = self._noisy_sizes.add(self.rung(level).slope.abs(), alpha=self._input_size)
        return size.mul_(self._precision.margin / 4 * self._precision.unit / self.step(level))

    def _mere_curvature(self, rung: Rung) -> float:
        return self._options.atol + _CURVATURE * rung.slope[:: len(rung.slope) // 1024 | 1].abs().mean().item()

    def _resolves(self, level: int) -> Tensor:
        tolerance = self._options.tolerance(self.rung(level + 1).slope).nan_to_num_(torch.inf)
        return self._sizes * (self._precision.unit / self.step(level)) <= tolerance

    def _is_disturbed(self, level: int) -> Tensor:
        """Finds the outputs for which this level and the next finer one differ by more than rounding."""
        wider, finer = self.rung(level), self.rung(level - 1)
        defect = (wider.slope - finer.slope).abs_()
        defect.add_(finer.bend.sub(wider.bend, alpha=1 / self._precision.ratio).abs_())
        return ~(defect <= self.rounding(level - 1).clamp_(min=_NEGLIGIBLE * self._options.atol))

    @cached_property
    def _sizes(self) -> Tensor:
        return (self._problem.value if self._rows is None else self._problem.value[self._rows]).abs()

    @cached_property
    def _noisy_sizes(self) -> Tensor:
        """Adds the size of their neighbours, since an output near zero is often a difference of large terms."""
        return self._sizes + typical(self._problem.value.abs())

    @cached_property
    def _input_size(self) -> float:
        problem, span = self._problem, self._along.span
        if len(span) == 1:
            return abs(problem.position[span.start].item())
        return min(problem.sizes[index] for index in problem.columns.touched(span))
