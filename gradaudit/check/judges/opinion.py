"""A second opinion on entries that break the tolerance: is the derivative to blame, or the finite difference?"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit.check.differences.ascent import Estimate
from gradaudit.check.differences.ladder import Direction, Ladder, power_of_two
from gradaudit.check.differences.layout import largest
from gradaudit.check.differences.options import AFAR
from gradaudit.check.differences.problem import Problem, cancellation

_SHARP = 100  # an estimate is refined until its error is this many times below the tolerance
_CLEAR = 8  # error bars: what a gap must exceed to convict
_TRIALS = 8  # joint moves; at a tie of three, a sum of two looks linear by chance one time in four


class Conviction(NamedTuple):
    entry: int  # among the disputed entries
    numeric: float


class SecondOpinion:
    """Measures some rows anew, along a direction that moves one input element, or one for each of the rows."""

    def __init__(
        self, problem: Problem, along: Direction, step: float, rows: Tensor, analytic: Tensor, *, widen: bool
    ) -> None:
        self._problem, self._options, self._precision = problem, problem.options, problem.options.precision
        self._rows, self._analytic = rows, analytic
        self._size = size = (problem.position * along.vector).abs().nan_to_num(0, 0).max().item()
        self._widest = min(self._precision.widest * max(1, size), problem.room(along.span)) if widen else 0
        self._ladders: list[Ladder] = []
        finest = max(16 * size * self._precision.unit, 1e-300)
        # Beside the given step, try those that suit this input and the smallest of all. Each may see what others miss.
        smallest = problem.position.abs().masked_fill(problem.position == 0, math.inf).min().item()
        finer = [scale / 16 for scale in {size, smallest} if 4 * finest <= scale / 16 < step / 16]
        for start in (max(step, finest), *finer):
            ladder = Ladder(problem, along, power_of_two(start), rows=rows)
            ladder.descend(finest=finest)
            ladder.begin(ladder.lowest)
            self._ladders.append(ladder)
        afar = max(step, min(AFAR * max(1, size), self._widest))
        self._afar = Ladder(problem, along, power_of_two(afar), rows=rows)
        self._afar.begin(-1)

    def acquitted(self) -> Tensor:
        """Finds the entries that a precise estimate agrees with, and that no steady slope contradicts."""
        target = self._options.tolerance(self._analytic).nan_to_num(0, 0) / _SHARP
        agreed, flat = torch.zeros_like(self._rows, dtype=torch.bool), torch.ones_like(self._rows, dtype=torch.bool)
        steady, sharp = agreed.clone(), agreed.clone()
        for number, (slope, error, _) in enumerate(self._estimates(target)):
            gap, tolerance = (slope - self._analytic).abs(), self._options.tolerance(slope)
            agrees = (gap + error / 4 <= tolerance) & (error <= tolerance) & slope.isfinite()
            agreed |= agrees
            flat &= ~agrees | (slope == 0)
            differs = gap > tolerance + _CLEAR * error
            if number:  # from afar, or at another input's scale, a bounded function or a staircase looks flat
                differs &= slope.abs() > _CLEAR * error + self._options.atol
            steady |= differs
            sharp |= differs & (error <= tolerance)
        return agreed & ~sharp & ~(steady & flat)

    def kink(self, index: int) -> tuple[float, float] | None:
        """Gives the slopes on either side of an entry's kink, if it stands on one."""
        ladder = self._ladders[0]
        if ladder.kinked is None or not ladder.kinked[index]:
            return None
        slope, bend = (values[index].item() for values in ladder.rung(ladder.lowest + 2))
        return slope - bend, slope + bend

    def conviction(self, among: Tensor) -> Conviction | None:
        """Finds an entry that is wrong at steps where the differences have converged, at a differentiable point."""
        problem, precision, analytic = self._problem, self._precision, self._analytic
        estimates = self._estimates(math.ulp(0))
        slope, error, step = estimates[0]
        gap, tolerance = (slope - analytic).abs(), self._options.tolerance(slope)
        # Allow for the step being absorbed in a sum with the largest input.
        steepness = torch.maximum(slope.abs(), analytic.abs().nan_to_num(0, posinf=0))
        absorbed = problem.value[self._rows].abs() + largest(problem.position) * steepness
        doubt = 2 * precision.ratio * error + precision.margin * precision.unit * absorbed / step
        wrong = among & torch.where(analytic.isfinite(), gap > tolerance + doubt, doubt <= tolerance)
        wrong &= error <= tolerance + slope.abs() / (4 * precision.ratio)
        wrong &= ~(gap <= cancellation(problem, self._size))
        wrong &= ~self._some_step_agrees(gap)
        for index in wrong.nonzero()[:2, 0].tolist():
            if self._is_differentiable(index, gap[index].item()):
                return Conviction(index, slope[index].item())
        return None

    def plain_conviction(self, among: Tensor) -> Conviction | None:
        """Finds an entry that a precise estimate contradicts, away from kinks and ties. It has little margin."""
        slope, error, _ = self._estimates(math.ulp(0))[0]
        gap, tolerance, kinked = (slope - self._analytic).abs(), self._options.tolerance(slope), self._ladders[0].kinked
        wrong = among & (gap > tolerance + error) & (error <= tolerance / 4) & ~self._some_step_agrees(gap)
        found = (wrong if kinked is None else wrong & ~kinked).nonzero()[:1, 0].tolist()
        return Conviction(found[0], slope[found[0]].item()) if found and not self._problem.may_tie else None

    def _some_step_agrees(self, gap: Tensor) -> Tensor:
        """Finds the entries that a steady slope at some step is much nearer to than the gap."""
        agrees = torch.zeros_like(gap, dtype=torch.bool)
        for ladder in (*self._ladders, self._afar):
            slopes = torch.stack([ladder.rung(level).slope for level in sorted(ladder.rungs)])
            agrees |= (((slopes - self._analytic).abs() < gap / 4)[1:] & (slopes.diff(dim=0).abs() < gap)).any(0)
        return agrees

    def _estimates(self, target: float | Tensor) -> list[Estimate]:
        return [ladder.climb(target, self._widest) for ladder in (*self._ladders, self._afar)]

    def _is_differentiable(self, index: int, gap: float) -> bool:
        """Whether the output is linear in small joint moves. At a tie it is not, though each slope may exist."""
        problem, precision, whole = self._problem, self._precision, self._problem.columns.whole
        # A gradient that is not finite can leak from any other output.
        rows = self._rows[index : index + 1] if math.isfinite(gap) else None
        step = min(self._ladders[0].step(0), problem.room(whole))
        allowed: float | Tensor = gap / (4 * precision.ratio**2)

        def slope(direction: Tensor) -> Tensor:
            ladder = Ladder(problem, Direction(direction, whole), step, rows=rows)
            ladder.descend()
            ladder.begin(ladder.lowest)
            slope, error, _ = ladder.climb(allowed if math.isfinite(gap) else self._options.atol, self._widest)
            return slope.masked_fill(error > limit(slope), torch.nan)

        def limit(slope: Tensor) -> Tensor:
            if not math.isfinite(gap):
                return self._options.tolerance(slope)
            return allowed - precision.margin * precision.unit * slope.abs()

        directions = [problem.random_direction() / 4 for _ in range(_TRIALS if problem.may_tie else 2)]
        slopes = [slope(directions[0])]
        for direction, previous in zip(directions[1:], directions, strict=False):
            slopes.append(slope(direction))
            both = slope(direction + previous)
            if not ((both - slopes[-1] - slopes[-2]).abs() <= limit(both)).all():
                return False
        return True
