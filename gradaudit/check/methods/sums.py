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

from gradaudit.check.causes.explain import explained
from gradaudit.check.causes.lead import Lead
from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.derivatives.context import Context
from gradaudit.check.derivatives.reading import Reading, along
from gradaudit.check.differences.layout import largest, part, restrict, rms
from gradaudit.check.differences.line import Line, normalised, quick, reach, thorough
from gradaudit.check.differences.options import SINGLE
from gradaudit.check.errors import GradientMismatch

_SHARP = 0.03  # a resolution that needs no better step
_SHARP_TAIL = 0.4
_BLUNTEST = 0.1  # that still counts as a pass
_TAIL_STRIDE = 2  # times that of a whole tensor: so few elements bend the function less
_WIDEST = 0.5  # stride
_STEADY = 0.3  # of a gap: how far it may differ at another step
# The steps to try, as powers of the ratio between them, and whether with many points.
_PLAN = ((1, False), (-1, False), (1, True), (2, True), (0, True), (-2, False), (-1, True), (-3, False), (-2, True))


class _Move(NamedTuple):
    """One input, or its tail, and the way in which it moves."""

    input: int
    direction: Tensor
    is_tail: bool


class _Suspicion(NamedTuple):
    cotangent: Tensor
    reading: Reading
    stride: float


class Sums:
    def __init__(self, analytic: Analytic, context: Context, slack: float) -> None:
        self._analytic, self._problem, self._slack = analytic, analytic.problem, slack
        problem, rows = self._problem, analytic.problem.rows
        if analytic.source is rows:  # it has just met these, so they cost no pass
            cotangents = [context.first.weights, context.constant, context.sparse]
        else:
            weights = rows.rounded(problem.draws.weights(rows.size))
            cotangents = [weights, torch.ones_like(weights), weights * rows.tails()]
        # Normalisations cancel a constant and their own output, so there a missing term is all that is left.
        self._cotangents = [*cotangents, *self._by_output([problem.value], together=True)]
        self._stride, self._ratio = problem.precision.stride, 4 if problem.precision is SINGLE else 2
        gradient = analytic.gradient(cotangents[0])
        self._reach = reach(problem)
        self._direction = gradient.where(gradient != 0, problem.draws.weights(len(gradient))).sign_() * self._reach

    def check(self) -> float:
        """Raises unless the sums agree. Gives the least error in the scale of any one input's gradient that shows."""
        spans, tails = self._problem.columns.spans, self._problem.columns.tails()
        whole = [_Move(i, restrict(self._direction, span), False) for i, span in enumerate(spans) if span]
        resolution = max(self._settle_all(whole))
        ends = [_Move(move.input, _TAIL_STRIDE * tails * move.direction, True) for move in whole]
        self._settle_all([end for end in ends if 0 < part(tails, spans[end.input]).sum() < len(spans[end.input])])
        return max(resolution, self._slack)

    def _settle_all(self, moves: list[_Move]) -> list[float]:
        """Lets a few moves at a time share the pass for their echoes, which are all but orthogonal."""
        resolutions = []
        for start in range(0, len(moves), 4):
            lines = [(move, self._line(self._analytic, move, self._stride)) for move in moves[start : start + 4]]
            echoes = self._by_output([line.echo for _, line in lines if line.is_finite])
            resolutions += [self._settle(move, line, [*self._cotangents, *echoes]) for move, line in lines]
        return resolutions

    def _settle(self, move: _Move, first: Line, cotangents: list[Tensor]) -> float:
        """Tries other steps until the sums agree sharply, or differ by the same amount at two steps."""
        best, is_flat, at_kink = math.inf, False, False
        suspicions: list[_Suspicion] = []
        for stride, line, used in self._attempts(move, first, cotangents):
            for suspicion in suspicions:
                if suspicion.stride != stride and self._is_steady(suspicion, line, stride):
                    if self._fails_nearby(move, suspicion):
                        raise self._mismatch(move, suspicion)
                    at_kink = True
            suspicions = [] if at_kink else suspicions
            readings = [along(line, self._analytic, cotangent, self._slack) for cotangent in used]
            worst = max(range(len(used)), key=lambda number: readings[number].excess)
            if readings[worst].excess > 1:
                suspicions.append(_Suspicion(used[worst], readings[worst], stride))
                continue
            resolution = min(each.resolution for each in readings)
            best, is_flat = min(best, resolution), is_flat or (resolution >= 1 and self._would_show(move, line))
            if best <= max(_SHARP_TAIL if move.is_tail else _SHARP, 2 * self._slack):
                return best
        if best <= max(_BLUNTEST, 4 * self._slack):
            return best
        if (is_flat and best >= 0.5) or (move.is_tail and not at_kink):
            return 0.0
        name = self._problem.columns.names[move.input]
        how = f"only to within {best:.0%}" if best < 1 else "at no step"
        raise self._problem.options.inconclusive(
            f"In this precision, finite differences confirm the derivative in {name} {how}: a kink, a tie, or slopes "
            "that rounding hides. Check at another point, or pass reference=."
        )

    def _attempts(self, move: _Move, first: Line, given: list[Tensor]) -> Iterator[tuple[float, Line, list[Tensor]]]:
        if first.is_finite:
            yield self._stride, first, given
        for power, many in _PLAN:
            stride = self._stride * self._ratio**power
            if stride <= _WIDEST and (line := self._line(self._analytic, move, stride, many)).is_finite:
                yield stride, line, [*given, *self._by_output([line.echo])]

    def _line(self, analytic: Analytic, move: _Move, stride: float, many: bool = False) -> Line:
        span = self._problem.columns.spans[move.input]
        return Line(analytic.problem, stride * move.direction, span, thorough() if many else quick())

    def _by_output(self, vectors: list[Tensor], *, together: bool = False) -> list[Tensor]:
        """Adds them up as equals into a cotangent for each output, so that a large one hides no other."""
        rows, total = self._problem.rows, self._problem.rows.zeros()
        for span in filter(None, rows.spans):
            for vector in vectors:
                part(total, span).add_(normalised(part(vector, span)))
        total = rows.rounded(total)
        return [restrict(total, span) for span in ([rows.whole] if together else rows.spans) if part(total, span).any()]

    def _is_steady(self, suspicion: _Suspicion, line: Line, stride: float) -> bool:
        """Whether the gap is the same at this step. One that truncation or a nearby kink causes is not."""
        again = along(line, self._analytic, suspicion.cotangent, self._slack)
        before = suspicion.reading.gap / suspicion.stride
        return again.excess > 0.5 and abs(again.gap / stride - before) <= _STEADY * abs(before)

    def _fails_nearby(self, move: _Move, suspicion: _Suspicion) -> bool:
        """Whether the sums also differ at a point that has left any kink or tie."""
        problem = self._problem
        away = problem.draws.weights(problem.columns.size) * self._reach * min(suspicion.stride, 1 / 8)
        try:
            moved = self._analytic.at(problem.position + away)
        except (RuntimeError, ValueError):  # the point is at the edge of the function's domain
            return False
        line = self._line(moved, move, suspicion.stride, many=problem.rows.size < 16)
        return line.is_finite and 0.7 < along(line, moved, suspicion.cotangent, self._slack).excess < math.inf

    def _would_show(self, move: _Move, line: Line) -> bool:
        """Whether a slope as small as the tolerance would stand out from the noise."""
        step = rms(part(line.shift, self._problem.columns.spans[move.input]))
        return largest(line.noise).item() <= self._problem.options.atol * step

    def _mismatch(self, move: _Move, suspicion: _Suspicion) -> GradientMismatch:
        name, found = self._problem.columns.names[move.input], suspicion.reading
        moved = "its last elements" if move.is_tail else "all its elements"
        error = self._problem.options.mismatch(
            f"Jacobian mismatch with respect to {name}, in a weighted sum over {moved}.\n"
            f"  analytic:   {found.claimed:.6g}\n"
            f"  numeric:    {found.expected:.6g}  (give or take {found.allowed:.2g})",
            input_name=name,
        )
        lead = Lead(move.input, suspicion.stride * move.direction, suspicion.cotangent, found.gap)
        return explained(error, self._analytic, lead)
