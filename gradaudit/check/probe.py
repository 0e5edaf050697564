"""Certifies a span of columns from a few random directions.

Every weight is at least 1 in size, so one entry that is off by atol moves every residual by atol or more.
Several can cancel, but only by chance, and the smaller the bound, the fewer tries rule that out.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradaudit.check.analytic import Analytic
from gradaudit.check.layout import largest, restrict
from gradaudit.check.options import DOUBLE

RUNGS = ((2, 0.008), (4, 0.1), (8, 0.8))  # random directions and cotangents; the bound, in units of atol
_TIGHT, _LOOSE = RUNGS[0][1], RUNGS[-1][1]
_WIDEST = 2**-10  # the step never grows beyond this, nor by more than its inverse
_CHEAP = 100  # calls: comparing every entry beats a descent
_GROSS = 1000  # atols: a residual that a better difference seldom removes
_BEND = 1e-3  # of the mean slope: a smaller bend passes for curvature


@dataclass(frozen=True)
class Lead:
    """A direction along which something is amiss: the slope, or else only the bend."""

    direction: Tensor
    step: float
    signs: bool = False
    bend: bool = False


class Probe:
    def __init__(self, analytic: Analytic) -> None:
        self._analytic = analytic
        self._problem = problem = analytic.problem
        self._options = problem.options
        self.dispensable = analytic.cost(problem.columns.size) <= _CHEAP
        self._may_widen = self._options.precision is DOUBLE and self._options.eps < _WIDEST
        weights = problem.draws.starter(3, problem.columns.size)
        self._signs, self._directions = weights[2].sub_(0.5).sign_(), weights[:2]
        self._holds_zeros = problem.holds_zeros()

    def doubt(self, span: range) -> Lead | None:
        """None if the span's columns are certified."""
        eps, loose = self._options.eps, _LOOSE * self._options.atol
        # Steps of exactly eps meet the same roundings and narrow features as full mode's.
        signs = restrict(self._signs, span)
        slope, bend = self._problem.slope_and_bend(signs, eps, span)
        residuals = self._analytic.residual(signs[None], slope[None], 2, signs=True)
        (residual,), smooth = self._read(residuals, Lead(signs, eps), slope, bend, span)
        if not smooth or (self.dispensable and residual > _GROSS * self._options.atol):
            return Lead(signs, eps, signs=True, bend=residual <= loose)
        step = self._step_for(residual, slope, span)
        plans = [(step, False)]  # a step, and whether to extrapolate
        if not residual <= loose and step == eps:
            precise = self._extrapolate(signs, eps, slope, span)
            left = self._analytic.residual(signs[None], precise[None], 2, signs=True).item()
            step, plans = self._step_for(left, slope, span), []
            if not left <= loose and step == eps:
                return Lead(signs, eps, signs=True)
        plans.append((step, True))
        if step > eps:  # too wide for a sharply curved function, or one with a kink nearby
            plans += [*[(eps, False)] * (residual <= loose), (math.sqrt(step * eps), True)]
        elif _TIGHT * self._options.atol < residual <= loose and self._may_widen:
            # Rounding inside the function cannot be predicted, but the signs have ruled out narrow features.
            plans.append((min(16 * eps, _WIDEST, self._problem.room(span)), True))
        for plan in plans:
            if (lead := self._climb(span, *plan)) is None:
                break
        return lead

    def clears(self, columns: range, numeric: Tensor) -> bool:
        """Whether these columns, measured one at a time, are certified."""
        units = torch.stack([self._problem.columns.unit(column) for column in columns])
        for count, bound in RUNGS:
            residual = self._analytic.residual(units, numeric, count).max().item()
            if not bound * self._options.atol < residual <= _LOOSE * self._options.atol:
                break
        return residual <= bound * self._options.atol

    def score(self, lead: Lead, span: range) -> Tensor:
        """How much of the lead lies in the span."""
        direction = restrict(lead.direction, span)
        if lead.bend:
            return largest(self._problem.slope_and_bend(direction, lead.step, span)[1])
        slope = self._problem.slope(direction, lead.step, span)
        return self._analytic.residual(direction[None], slope[None], 2, signs=lead.signs)[0]

    def _step_for(self, residual: float, slope: Tensor, span: range) -> float:
        """A step that brings rounding under the tightest bound, if rounding explains the residual."""
        eps, problem = self._options.eps, self._problem
        wanted = 4 * residual * math.sqrt(len(problem.columns.touched(span)))
        tight = _TIGHT * self._options.atol
        if not wanted > tight > 0 or not self._may_widen:
            return eps
        typical = problem.position[span.start : span.stop].norm() / math.sqrt(len(span))
        noise = self._analytic.spread(torch.hypot(problem.value, slope * typical)).item()
        predicted = DOUBLE.unit * noise / eps
        if not residual <= 8 * predicted < math.inf:
            return eps
        # A few residuals can be small by luck.
        return min(eps * wanted / tight * max(1, predicted / residual / 2), eps / _WIDEST, _WIDEST, problem.room(span))

    def _climb(self, span: range, step: float, precise: bool) -> Lead | None:
        """Adds random directions until the residuals are small enough for their number."""
        problem, atol = self._problem, self._options.atol
        step /= 2  # weights reach 2
        slopes: list[Tensor] = []
        for count, bound in RUNGS:
            if count > len(self._directions):
                more = problem.draws.weights(count - len(self._directions), problem.columns.size)
                self._directions = torch.cat([self._directions, more])
            directions = restrict(self._directions[:count], span)
            for direction in directions[len(slopes) :]:
                if slopes:
                    slope = problem.slope(direction, step, span)
                else:
                    slope, bend = self._piecemeal(direction, step, span)
                slopes.append(self._extrapolate(direction, step, slope, span, apart=not slopes) if precise else slope)
            gaps = self._analytic.residual(directions, torch.stack(slopes), count)
            if count == RUNGS[0][0]:
                residuals, smooth = self._read(gaps, Lead(directions[0], step), slopes[0], bend, span, apart=True)
            else:
                residuals = gaps.nan_to_num(torch.inf).tolist()
            worst = max(residuals)
            if worst > _LOOSE * atol:
                break
            if not smooth:
                return Lead(directions[0], step, bend=True)
            if worst <= bound * atol:
                return None
        return Lead(directions[residuals.index(worst)], step)

    def _piecemeal(self, direction: Tensor, step: float, span: range) -> tuple[Tensor, Tensor]:
        """Moves a few elements at a time, so that a branch on the exact value of another stays taken."""
        parts = (self._problem.slope_and_bend(part, step, where) for part, where in self._parts(direction, span))
        slope, bend = next(parts)
        for more in parts:
            slope.add_(more[0])
            bend.add_(more[1])
        return slope, bend

    def _parts(self, direction: Tensor, span: range) -> Iterator[tuple[Tensor, range]]:
        """Each input; and within one that holds zeros, two random halves of them and the other elements."""
        columns = self._problem.columns
        for index in columns.touched(span):
            where = columns.spans[index]
            if not self._holds_zeros[index]:
                yield direction, where
                continue
            groups = (self._problem.position == 0) * self._signs
            for group in (-1, 0, 1):
                yield direction * (groups == group), where

    def _extrapolate(self, direction: Tensor, step: float, slope: Tensor, span: range, apart: bool = False) -> Tensor:
        """Richardson's fourth-order slope. Its extra points lie inside the step, and move as the first ones did."""
        half = step / 2
        finer = self._piecemeal(direction, half, span)[0] if apart else self._problem.slope(direction, half, span)
        return (4 * finer - slope) / 3

    def _read(
        self, gaps: Tensor, along: Lead, slope: Tensor, bend: Tensor, span: range, apart: bool = False
    ) -> tuple[list[float], bool]:
        """Fetches the residuals from the device, and tells whether the bend is mere curvature."""
        sample = slope[:: len(slope) // 1024 | 1]
        numbers = torch.stack([*gaps.unbind(), *bend.aminmax(), sample.abs().mean()]).abs_().nan_to_num_(torch.inf)
        *residuals, below, above, mean = numbers.tolist()
        sharpest = max(below, above)
        allowed = self._options.atol + _BEND * mean
        if max(residuals) > 1e300 or sharpest <= allowed:
            return residuals, sharpest <= allowed
        measure = self._piecemeal if apart else self._problem.slope_and_bend
        kink = (bend - 2 * measure(along.direction, along.step / 2, span)[1]).abs_()
        rounding = 8 * self._options.precision.unit / along.step
        return residuals, kink.sub_(self._problem.value.abs(), alpha=rounding).max().item() <= allowed
