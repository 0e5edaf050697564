"""A function at a point, and its finite differences."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gradaudit.check import domain
from gradaudit.check.draws import Draws, home_of
from gradaudit.check.layout import Layout
from gradaudit.check.movers import mover_for
from gradaudit.check.options import CheckOptions

Tensors = tuple[Tensor, ...]
Function = Callable[..., Tensors]

_TINY = 12  # rows and columns: comparing every entry is then quicker than probing


@dataclass(frozen=True)
class Point:
    """A function of tensors alone, evaluated at `inputs`, with a name for everything."""

    function: Function
    inputs: Tensors
    outputs: Tensors
    input_names: Sequence[str]
    output_names: Sequence[str]


class Problem:
    """The Jacobian has a column for each input coordinate and a row for each output coordinate."""

    def __init__(self, point: Point, options: CheckOptions) -> None:
        self.point = point
        self.options = options
        device = home_of(point.inputs[0])
        self.columns = Layout(point.inputs, point.input_names, device)
        self.rows = Layout(point.outputs, point.output_names, device)
        self.draws = Draws(options.seed, device)
        self.value = self.rows.flatten(point.outputs)
        self.is_tiny = self.columns.size + self.rows.size <= _TINY
        self.calls = 0
        self._movers = [mover_for(tensor, options.masked) for tensor in point.inputs]
        self._kinds = [(output.shape, output.dtype) for output in point.outputs]
        self._started = time.perf_counter()

    @cached_property
    def position(self) -> Tensor:
        return self.columns.flatten(self.point.inputs)

    @cached_property
    def wide_steps(self) -> dict[int, float]:
        """For a cautious check, a step for each input so large that rounding would swallow eps."""
        options = self.options
        if not options.cautious:
            return {}
        least = self.position.abs() * (options.precision.unit / options.precision.rtol / 4)
        (lost,) = (least > options.eps).nonzero().T
        return dict(zip(lost.tolist(), least[lost].log2().ceil().exp2().tolist(), strict=True))

    @cached_property
    def _safe_steps(self) -> Tensor:
        return domain.safe_steps(self.position, self.columns, self.options.eps)

    def room(self, span: range) -> float:
        """The widest step that the span may take. Never less than eps."""
        if not domain.refusal_is_fatal(self.columns.device):
            return math.inf
        return self._safe_steps[span.start : span.stop].min().item()

    def holds_zeros(self) -> list[bool]:
        """For each input, whether an element is exactly zero."""
        return [mover.holds_zeros() for mover in self._movers]

    def count_call(self) -> None:
        self.calls += 1
        if time.perf_counter() > self.options.deadline:
            raise self.options.inconclusive("The time limit ran out. Raise time_limit, or use smaller inputs.")

    def forecast(self, calls: int) -> tuple[float, bool]:
        """The seconds that so many more calls would take, and whether the time limit allows them."""
        now = time.perf_counter()
        seconds = calls * (now - self._started) / max(self.calls, 1)
        return seconds, now + seconds <= self.options.deadline

    def slope(self, direction: Tensor, step: float, span: range) -> Tensor:
        """The central difference along a direction that is zero outside the span."""
        ahead, behind = self._both_sides(direction, step, span, forgiving=True)
        return ahead.sub_(behind).div_(2 * step)

    def slope_and_bend(self, direction: Tensor, step: float, span: range) -> tuple[Tensor, Tensor]:
        """The bend is half the gap between the one-sided slopes. Only at a kink does it outlast the step."""
        ahead, behind = self._both_sides(direction, step, span, forgiving=True)
        slope = (ahead - behind).div_(2 * step)
        return slope, ahead.add_(behind).sub_(self.value, alpha=2).div_(2 * step)

    def entries(self, direction: Tensor, step: float, span: range) -> Tensor:
        """The numeric side of torch's rule. A cautious check gets NaN where the two sides disagree."""
        options = self.options
        if options.cautious:
            slope, bend = self.slope_and_bend(direction, step, span)
            return slope.masked_fill_(bend.abs() > options.atol + options.rtol * slope.abs(), torch.nan)
        ahead, behind = self._both_sides(direction, step, span, forgiving=False)
        return ahead.sub_(behind).div_(2 * step)

    def numeric(self, columns: Sequence[int]) -> Tensor:
        """These columns of the Jacobian, one in each row of the result."""
        block, unit = self.rows.zeros(len(columns), self.rows.size), self.columns.zeros()
        for row, column in zip(block.unbind(), columns, strict=True):
            one = unit[column].fill_(1)
            row.copy_(self.entries(unit, self.wide_steps.get(column, self.options.eps), range(column, column + 1)))
            one.zero_()
        return block

    def _both_sides(self, direction: Tensor, step: float, span: range, forgiving: bool) -> list[Tensor]:
        moves = [(self._movers[i], self.columns.piece(direction, i, copy=False)) for i in self.columns.touched(span)]
        sides = []
        for signed in (step, -step):
            self.count_call()
            try:
                for mover, piece in moves:
                    mover.shift(piece, signed)
                sides.append(self._evaluate())
            except Exception:
                # Moving many elements at once can leave a domain that moving any one of them would not.
                if not forgiving:
                    raise
                sides.append(torch.full_like(self.value, torch.nan))
            finally:
                for mover, _ in moves:
                    mover.reset()
        return sides

    def _evaluate(self) -> Tensor:
        outputs = self.point.function(*[mover.argument() for mover in self._movers])
        kinds = [(output.shape, output.dtype) for output in outputs]
        if kinds != self._kinds:
            raise AssertionError(
                f"The outputs changed from {self._kinds} to {kinds} when an input moved by "
                f"{self.options.eps}. Check at a point where their shapes and dtypes hold still."
            )
        return self.rows.flatten(outputs)
