"""Checks a derivative that exists only in a short format, by sums of many entries.

Each input moves along the signs of its own gradient, and the change of the outputs comes back as a cotangent. So the
signal adds up while the rounding averages out. This sees a wrong scale, a missing term or a wrong last tile, but not a
single wrong entry.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit.check.causes.discrepancy import Discrepancy
from gradaudit.check.causes.excuses import refuse_state
from gradaudit.check.causes.explain import explained
from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.derivatives.context import Context
from gradaudit.check.derivatives.reading import Reading, along
from gradaudit.check.differences.layout import largest, part, restrict, rms
from gradaudit.check.differences.options import SINGLE
from gradaudit.check.differences.secant import Secant, normalised, reach, thorough
from gradaudit.check.errors import GradientMismatch, with_advice

_SHARP = 0.035  # a resolution that needs no better step
_SHARP_TAIL = 0.4
_BLUNTEST = 0.2  # that still counts as a pass, if the sums themselves agree sharply
_TAIL_STRIDE = 2  # times that of a whole tensor: so few elements bend the function less
_WIDEST = 0.5  # stride
_MANY = 4096  # outputs, over which chance evens out
_FINER = 4  # strides below the first
_STEADY = 0.25  # of a gap: how far it may differ at another step


class _Move(NamedTuple):
    """One input, or its tail, and the way in which it moves."""

    input: int
    direction: Tensor
    is_tail: bool


class _LineReading(NamedTuple):
    """What one line shows. `reading` is the worst, and `cotangent` gave it."""

    stride: float
    many: bool  # whether it has many points
    line: Secant
    cotangent: Tensor
    reading: Reading
    sharpest: Reading

    @property
    def resolution(self) -> float:
        return self.sharpest.resolution if self.line.is_finite else math.inf


class Sums:
    def __init__(self, analytic: Analytic, context: Context, slack: float) -> None:
        self._analytic, self._problem, self._slack = analytic, analytic.problem, slack
        problem, rows = self._problem, analytic.problem.rows
        if analytic.is_reverse:  # it has just met these, so they cost no pass
            cotangents = context.vectors
        else:
            weights = problem.random_cotangent()
            cotangents = [weights, torch.ones_like(weights), weights * rows.tails()]
        # Normalisations cancel a constant and their own output, so there a missing term is all that is left.
        self._cotangents = [*cotangents, *self._by_output([problem.value], together=True)]
        self._stride, self._ratio = problem.precision.stride, 4 if problem.precision is SINGLE else 2
        self._doubts: list[str] = []  # they wait, since another input may show a plain fault
        self._reach = reach(problem)
        self._direction = self._signs() * self._reach

    def _signs(self) -> Tensor:
        """Follows the gradients. Where they are zero it leans one way, since what is missing there often does."""
        columns, (random, constant, _, *own) = self._problem.columns, self._cotangents
        total = columns.zeros()
        for weight, cotangent in zip((3, 1, 1), (random, constant, *own), strict=False):
            gradient = self._analytic.gradient(cotangent).nan_to_num(0, 0, 0)
            for span in columns.spans:
                part(total, span).add_(normalised(part(gradient, span)), alpha=weight)
        return total.where(total != 0, self._problem.random_direction() + 1.5).sign_()

    def check(self) -> float:
        """Raises unless the sums agree. Gives the least error in the scale of any one input's gradient that shows."""
        spans, tails = self._problem.columns.spans, self._problem.columns.tails()
        whole = [_Move(i, restrict(self._direction, span), is_tail=False) for i, span in enumerate(spans) if span]
        resolution = max(self._settle_all(whole))
        ends = [_Move(move.input, _TAIL_STRIDE * tails * move.direction, is_tail=True) for move in whole]
        self._settle_all([end for end in ends if 0 < part(tails, spans[end.input]).sum() < len(spans[end.input])])
        if self._doubts:
            doubt = self._problem.options.inconclusive(
                f"In this precision, finite differences confirm the derivative in {self._doubts[0]}: a kink, a tie, "
                "or slopes that rounding hides."
            )
            raise with_advice(doubt, "Check at another point, or pass reference=.")
        return max(resolution, self._slack)

    def _settle_all(self, moves: list[_Move]) -> list[float]:
        """Lets a few moves at a time share the pass for their echoes, which are all but orthogonal."""
        resolutions = []
        for start in range(0, len(moves), 4):
            lines = [(move, self._line(self._analytic, move, self._stride)) for move in moves[start : start + 4]]
            echoes = self._by_output([line.echo for _, line in lines if line.is_finite])
            resolutions += [self._settle(move, line, [*self._cotangents, *echoes]) for move, line in lines]
        return resolutions

    def _settle(self, move: _Move, first: Secant, cotangents: list[Tensor]) -> float:
        """Tries other steps until the sums agree sharply, or show a fault."""
        sharp = max(_SHARP_TAIL if move.is_tail else _SHARP, 2 * self._slack)
        best, is_close, is_flat = math.inf, False, False
        for moved, attempt in self._all_attempts(move, first, cotangents):
            if attempt.reading.excess > 1:
                if self._is_steady(moved, attempt) and self._fails_nearby(moved, attempt):
                    raise self._mismatch(moved, attempt)
                continue
            if attempt.resolution < best:
                best, is_close = attempt.resolution, attempt.sharpest.excess * attempt.resolution <= sharp
            is_flat |= attempt.resolution >= 1 and self._would_show(move, attempt.line)
            if best <= sharp:
                return best
        if best <= _BLUNTEST and is_close:
            return best
        if move.is_tail or (is_flat and best >= 0.5):
            return 0.0
        how = f"only to within {best:.0%}" if best < 1 else "at no step"
        self._doubts.append(f"{self._problem.columns.names[move.input]} {how}")
        return best

    def _all_attempts(self, move: _Move, first: Secant, given: list[Tensor]) -> Iterator[tuple[_Move, _LineReading]]:
        """Tries the input's own steps, and for a small one those of size 1: it may be added to such, as a bias is."""
        yield from ((move, attempt) for attempt in self._attempts(move, first, given))
        if (size := self._problem.sizes[move.input]) < 0.5 and not move.is_tail:
            move = move._replace(direction=move.direction / size)
            first = self._line(self._analytic, move, self._stride)
            given = [*given, *self._by_output([first.echo])]
            yield from ((move, attempt) for attempt in self._attempts(move, first, given))

    def _attempts(self, move: _Move, first: Secant, given: list[Tensor]) -> Iterator[_LineReading]:
        """Goes to finer steps for as long as they do better, and then with many points to wider ones."""

        def attempt(stride: float, many: bool = False) -> _LineReading:
            line = self._line(self._analytic, move, stride, many)
            return self._read(stride, line, [*given, *self._by_output([line.echo])], many=many)

        def is_better(new: _LineReading, old: _LineReading) -> bool:
            return new.resolution < old.resolution or old.reading.excess > 1 or not old.line.is_finite

        best = self._read(self._stride, first, given, many=False)
        yield best
        if best.reading.excess > 1 or best.resolution > _BLUNTEST:
            refuse_state(self._problem)
        for _ in range(_FINER):
            yield (finer := attempt(best.stride / self._ratio))
            if not is_better(finer, best):
                break
            best = finer
        stride = best.stride
        while stride <= _WIDEST:
            yield (wider := attempt(stride, many=True))
            if stride > self._stride and best.resolution < min(wider.resolution, _SHARP_TAIL):
                break
            best, stride = min(best, wider, key=lambda each: each.resolution), stride * self._ratio

    def _read(self, stride: float, line: Secant, cotangents: list[Tensor], *, many: bool) -> _LineReading:
        readings = [along(line, self._analytic, cotangent, self._slack) for cotangent in cotangents]
        worst = max(range(len(readings)), key=lambda number: readings[number].excess)
        sharpest = min(readings, key=lambda each: each.resolution)
        return _LineReading(stride, many, line, cotangents[worst], readings[worst], sharpest)

    def _line(self, analytic: Analytic, move: _Move, stride: float, many: bool = False) -> Secant:
        problem = analytic.problem
        stencil = thorough(problem.rows.size) if many else None
        return Secant(problem, stride * move.direction, problem.columns.spans[move.input], stencil)

    def _by_output(self, vectors: list[Tensor], *, together: bool = False) -> list[Tensor]:
        """Adds them up as equals into a cotangent for each output, so that a large one hides no other."""
        rows, total = self._problem.rows, self._problem.rows.zeros()
        for span in filter(None, rows.spans):
            for vector in vectors:
                part(total, span).add_(normalised(part(vector, span)))
        total = rows.rounded(total.nan_to_num_(0, 0, 0))
        return [restrict(total, span) for span in ([rows.whole] if together else rows.spans) if part(total, span).any()]

    def _is_steady(self, move: _Move, suspect: _LineReading) -> bool:
        """Whether the gap stays at finer steps, or at a wider one if they are lost in noise. Truncation's does not."""
        gap, seen = suspect.reading.gap, False
        if not math.isfinite(gap) or suspect.line.is_ragged(suspect.cotangent):
            return False
        for factor in (1 / 2, 1 / 4, 2):
            if factor > 1 and seen:
                break
            line = self._line(self._analytic, move, factor * suspect.stride, suspect.many)
            again = along(line, self._analytic, suspect.cotangent, self._slack)
            if again.allowed < 1.5 * factor * abs(gap):
                if abs(again.gap / factor - gap) > max(_STEADY * abs(gap), again.allowed / factor / 3):
                    return False
                seen = True
        return seen

    def _fails_nearby(self, move: _Move, suspect: _LineReading) -> bool:
        """Whether the gap is much the same at points that have left any kink or tie, on both of its sides."""
        problem, gap = self._problem, suspect.reading.gap
        first, second = (problem.random_direction() for _ in range(2))
        is_pooled = suspect.cotangent.count_nonzero() > _MANY and not move.is_tail
        for away in [first] if is_pooled else [first, -first, second]:
            try:
                moved = self._analytic.at(problem.position + away * self._reach * min(suspect.stride, 1 / 8))
            except (RuntimeError, ValueError):  # the point is at the edge of the function's domain
                return False
            again = along(self._line(moved, move, suspect.stride, suspect.many), moved, suspect.cotangent, self._slack)
            if not (0.5 < again.gap / gap < 2 and again.excess > 0.6):
                return False
        return True

    def _would_show(self, move: _Move, line: Secant) -> bool:
        """Whether a slope as small as the tolerance would stand out from the noise."""
        step = rms(part(line.shift, self._problem.columns.spans[move.input]))
        return largest(line.noise).item() <= max(self._problem.options.atol, self._problem.precision.atol) * step

    def _mismatch(self, move: _Move, suspect: _LineReading) -> GradientMismatch:
        name, found = self._problem.columns.names[move.input], suspect.reading
        moved = "its last elements" if move.is_tail else "all its elements"
        error = self._problem.options.mismatch(
            f"Jacobian mismatch with respect to {name}, in a weighted sum over {moved}.\n"
            f"  analytic:   {found.claimed:.6g}\n"
            f"  numeric:    {found.expected:.6g}  (give or take {found.allowed:.2g})",
            input_name=name,
        )
        discrepancy = Discrepancy(move.input, suspect.stride * move.direction, suspect.cotangent, found.gap)
        return explained(error, self._analytic, discrepancy)
