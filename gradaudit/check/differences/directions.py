"""Random directions over some of the columns, with the slopes along them."""

import math
from functools import cached_property, reduce

import torch
from torch import Tensor

from gradaudit.check.differences import domain
from gradaudit.check.differences.ascent import Estimate
from gradaudit.check.differences.draws import HEAVIEST, LIGHT
from gradaudit.check.differences.ladder import Direction, Ladder, power_of_two
from gradaudit.check.differences.layout import only, part, span_of
from gradaudit.check.differences.options import AFAR, DOUBLE
from gradaudit.check.differences.problem import Problem, Rung

_FINEST = 2.0**-44  # of an input's size: a finer step hardly moves it
_REACH = 1 / 8  # of an input's size: no element moves further
_WORSE = 4  # times the first direction's errors: a later one then needs finer steps than it was given


class Directions:
    """Gives plain central differences until `refine` is called, and each output's best estimate from then on.

    A slope that cannot be trusted is NaN.
    """

    def __init__(
        self, problem: Problem, *, accept_kinks: bool, columns: Tensor | None = None, rows: Tensor | None = None
    ) -> None:
        self._problem, self._accept_kinks, self._columns, self._rows = problem, accept_kinks, columns, rows
        self._span = problem.columns.whole if columns is None else span_of(columns)
        # Where a refusal is fatal, no element moves further than in full mode.
        furthest = problem.options.eps * (1 if domain.refusal_is_fatal(problem.columns.device) else 2)
        self._step = power_of_two(furthest / HEAVIEST)
        self.vectors: list[Tensor] = []
        self._ladders: list[Ladder] = []
        self._slopes: list[Tensor] = []
        self._summed: dict[int, Rung] = {}
        self._first: Estimate | None = None
        self._begun = 0  # ladders
        self._target: float | Tensor | None = None
        self.error: Tensor | None = None  # by output, the widest error bar since `refine`

    def __len__(self) -> int:
        return len(self._slopes)

    def slopes(self, count: int) -> list[Tensor]:
        while len(self._slopes) < count:
            number = len(self._slopes)
            ladder = self._ladder(number)
            self._slopes.append(self._plain(ladder, number) if self._target is None else self._refined(ladder, number))
        return self._slopes[:count]

    def refine(self, target: float | Tensor) -> None:
        self._target, self._slopes, self.error = target, [], None

    def jumps(self) -> Tensor | None:
        """Marks the outputs that jump at the point itself, once the first direction is refined."""
        return self._ladders[0].jumps()

    def within(self, columns: Tensor, row: Tensor) -> "Directions":
        """Gives the first direction alone, confined to these columns and seen in one output."""
        narrower = Directions(self._problem, accept_kinks=self._accept_kinks, columns=columns, rows=row)
        narrower.vectors.append(only(self.vectors[0], columns))
        return narrower

    def _ladder(self, number: int) -> Ladder:
        problem = self._problem
        if number == len(self.vectors):
            weights = problem.draws.weights(problem.columns.size, light=number < LIGHT)
            self.vectors.append(weights if self._columns is None else only(weights, self._columns))
        if number == len(self._ladders):
            self._ladders.append(Ladder(problem, Direction(self.vectors[number], self._span), self._step, self._rows))
        return self._ladders[number]

    def _plain(self, ladder: Ladder, number: int) -> Tensor:
        if number:
            return ladder.rung(0).slope
        rung = self._apart(0) or ladder.rung(0)
        if ladder.looks_smooth(rung):
            return rung.slope
        return rung.slope.masked_fill(ladder.rough(accept_kinks=self._accept_kinks), torch.nan)

    def _refined(self, ladder: Ladder, number: int) -> Tensor:
        slope, error, _ = self._estimate_later(ladder, number) if number else self._estimate_first(ladder)
        kinked = self._ladders[0].kinked
        if kinked is not None and self._accept_kinks:  # full mode goes by the central difference there
            central, finer = ladder.rung(0).slope, ladder.rung(-1).slope
            slope, error = central.where(kinked, slope), (central - finer).abs_().where(kinked, error)
        elif kinked is not None:
            error = error.masked_fill(kinked, math.inf)
        error = error.nan_to_num(math.inf, math.inf)
        self.error = error if self.error is None else torch.maximum(self.error, error)
        return slope.masked_fill(error == math.inf, torch.nan)

    def _estimate_first(self, ladder: Ladder) -> Estimate:
        """Goes through full mode's step, and doubts each output for which the other steps may tell another story."""
        assert self._target is not None
        if not self._begun:
            ladder.descend(finest=_FINEST * self._size)
            ladder.begin(ladder.lowest, ladder.beside_kinks)
            self._begun = 1
        self._first = ladder.climb(self._target, self._widest)
        slope, error, step = self._first
        if ladder.disturbed is not None:
            error = error.masked_fill(self._rounds_inside(ladder, slope, ladder.disturbed), math.inf)
        if apart := self._apart(level := min(0, ladder.lowest + 1)):
            allowed = ladder.rounding(level).add_(self._problem.options.atol / 4)
            error = error.masked_fill(~((apart.slope - ladder.rung(level).slope).abs_() <= allowed), math.inf)
        return Estimate(slope, error, step)

    def _estimate_later(self, ladder: Ladder, number: int) -> Estimate:
        """Takes only the steps that the first direction has found useful, unless those do much worse here."""
        assert self._target is not None and self._first
        first, (_, errors, steps) = self._ladders[0], self._first
        matters = errors / self._target < math.inf
        start = first.level(steps.where(matters, math.inf).min().clamp(max=first.step(first.highest)).item())
        widest = first.step(first.highest)
        if number >= self._begun:
            ladder.begin(start - 1, first.beside_kinks)
            self._begun = number + 1
        estimate = ladder.climb(self._target, widest)
        expected, found = ((each / self._target).where(matters, 0).norm().item() for each in (errors, estimate.error))
        if not found <= max(1, _WORSE * expected):
            ladder.descend(start, finest=_FINEST * self._size)
            ladder.begin(ladder.lowest, ladder.beside_kinks if first.beside_kinks is None else first.disturbed)
            estimate = ladder.climb(self._target, widest)
        return estimate

    def _rounds_inside(self, ladder: Ladder, slope: Tensor, disturbed: Tensor) -> Tensor:
        """Finds the outputs that are staircases, as after `x.float()`: flat from close by, but not from afar."""
        doubtful = disturbed & ((slope - ladder.rung(0).slope).abs() > self._problem.options.atol)
        if not doubtful.any():
            return doubtful
        level = ladder.level(min(max(AFAR, ladder.step(1)), self._widest))
        wider, finer = ladder.rung(level), ladder.rung(level - 1)
        error = (wider.slope - finer.slope).abs() + wider.bend.abs()
        stairs = doubtful & (4 * error < torch.minimum((wider.slope - slope).abs(), wider.slope.abs()))
        # Among many outputs that have passed kinks, a few look like that by chance.
        return stairs if 2 * stairs.sum() >= doubtful.sum() else torch.zeros_like(stairs)

    def _apart(self, level: int) -> Rung | None:
        """Measures the first direction part by part, if it has parts."""
        if self._parts and level not in self._summed:
            rungs = (self._ladders[0].measure(each, level) for each in self._parts)
            self._summed[level] = reduce(lambda a, b: Rung(a.slope.add_(b.slope), a.bend.add_(b.bend)), rungs)
        return self._summed.get(level)

    @cached_property
    def _parts(self) -> list[Direction]:
        """Splits the first direction if it moves round numbers, so that a branch on one stays taken as others move.

        All other numbers move together, and those of each input in two random halves.
        """
        problem, columns, vector = self._problem, self._problem.columns, self.vectors[0]
        if not (problem.options.singles and problem.is_round.any()):
            return []
        rest = vector * ~problem.is_round
        heads = (vector - rest) * (problem.random_direction() > 0)
        tails = vector - rest - heads
        halves = [Direction(half, columns.spans[i]) for i in columns.touched(self._span) for half in (heads, tails)]
        parts = [each for each in (Direction(rest, self._span), *halves) if part(each.vector, each.span).any()]
        return parts if len(parts) > 1 else []

    @cached_property
    def _size(self) -> float:
        return min(self._problem.sizes[index] for index in self._problem.columns.touched(self._span))

    @cached_property
    def _widest(self) -> float:
        if self._problem.options.precision is not DOUBLE:  # its step is the user's choice: a wider one leaves domains
            return self._step
        return max(self._step, min(_REACH * self._size, self._problem.room(self._span)) / HEAVIEST)
