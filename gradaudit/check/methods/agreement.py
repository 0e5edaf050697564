"""Compares a derivative with a trusted one: its own in float64, or a reference's.

A difference is a fault only if it stays when the inputs move by a few roundings. One that rounding causes does not.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from gradaudit.check.causes.discrepancy import Discrepancy
from gradaudit.check.causes.explain import explained
from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.derivatives.context import Response
from gradaudit.check.differences import domain
from gradaudit.check.differences.layout import Layout, halve, largest, only, part, restrict, rms, span_of
from gradaudit.check.differences.options import DOUBLE
from gradaudit.check.differences.problem import cancellation
from gradaudit.check.differences.secant import reach
from gradaudit.check.errors import GradientMismatch, Witness, with_advice
from gradaudit.check.judges.judge import describe_entry
from gradaudit.check.methods.differing import Differences, Tolerance
from gradaudit.check.methods.finite import first

_NEIGHBOURS = 6  # in a row, at which no difference drops out
_MOST_NEIGHBOURS = 24
_FEW_NEIGHBOURS = 3  # for a difference that so many numbers share:
_MANY = 256
_WIDEST_NUDGE = 2.0**-5
_NOISIEST = 0.25  # of the derivative as a whole: rounding that does more leaves nothing to compare
_LONGEST_SEARCH = 2**12  # weights, among which a short format's witness is looked for


class Sides(NamedTuple):
    found: Analytic
    truth: Analytic
    peer: Analytic | None = None  # the truth's formula in the given dtypes, which shows what rounding may do

    def at(self, position: Tensor) -> "Sides":
        return Sides(self.found.at(position), self.truth.at(position), self.peer and self.peer.at(position))


@dataclass(frozen=True)
class Agreement:
    sides: Sides
    tolerance: Tolerance

    @property
    def _trusted(self) -> str:
        return "reference" if self.tolerance.is_reference else "float64"

    def check_outputs(self) -> None:
        found, truth = self.sides.found.problem, self.sides.truth.problem
        gaps = self._differences(self.sides, None)
        if (suspect := self._lasting(gaps, None)) is not None:
            row = gaps.coordinate(suspect)
            raise found.options.mismatch(
                f"{found.rows.names[found.rows.owner(row)]} differs from the reference's {gaps.describe(suspect)}.\n"
                f"  output:     {found.rows.place(row)}\n"
                f"  value:      {found.value[row].item():.9g}\n"
                f"  reference:  {truth.value[row].item():.9g}"
            )

    def check(self, vectors: Sequence[Tensor]) -> float:
        """Raises unless the products with these agree. Gives the least error of scale that the first would show."""
        resolutions = [self._check(vector) for vector in vectors]
        return resolutions[0]

    def is_met_by(self, trial: Response) -> bool:
        """Whether the trusted derivative gives this result too."""
        return not self._differences(self.sides, trial.weights, trial.result).suspects().any()

    def _check(self, vector: Tensor) -> float:
        analytic = self.sides.found
        options, gaps = analytic.problem.options, self._differences(self.sides, vector)
        if (beyond := ~analytic.target.rounded(gaps.wanted).isfinite()).any():
            raise options.inconclusive(
                f"The derivative of {analytic.target.place(first(beyond))} is not finite in {self._trusted}, or "
                "would overflow the given dtype. Check at another point."
            )
        if (suspect := self._lasting(gaps, vector)) is not None:
            raise self._mismatch(gaps, suspect, vector)
        if self.tolerance.precision is DOUBLE and largest(gaps.error) > options.atol:
            # Within the tolerance of a sum, one entry can still be outside its own.
            index = int((gaps.error.abs() / options.tolerance(gaps.wanted)).argmax())
            witness = self._witness(vector, index)
            if abs(witness.analytic - witness.numeric) > options.atol + options.rtol * abs(witness.numeric):
                raise self._mismatch(gaps, index, vector)
        some_differ = gaps.suspects()[: gaps.layout.size].any()
        if some_differ and rms(gaps.error) > _NOISIEST * rms(gaps.wanted) + self._sway(gaps, vector):
            raise options.inconclusive(
                f"Rounding swamps the derivative in the given dtypes: it is {rms(gaps.error):.3g} from its value in "
                f"{self._trusted}, on values of about {rms(gaps.wanted):.3g}. Check at another point."
            )
        return gaps.resolution()

    def _differences(self, sides: Sides, vector: Tensor | None, found: Tensor | None = None) -> Differences:
        """Takes those of the products with the vector, or without one those of the outputs."""

        def result(side: Analytic) -> Tensor:
            return side.problem.value if vector is None else side.product(vector)

        problem = sides.found.problem
        layout: Layout = problem.rows if vector is None else sides.found.target
        peer = None if sides.peer is None else result(sides.peer)
        found = result(sides.found) if found is None else found
        return Differences(layout, found, result(sides.truth), peer, self.tolerance, cancellation(problem))

    def _lasting(self, gaps: Differences, vector: Tensor | None) -> int | None:
        """Finds the most telling of the differences that rounding does not explain."""
        suspects = gaps.suspects()
        counts = [int(suspects.sum())]
        while counts[-1] and self.tolerance.precision is not DOUBLE and not _has_settled(counts, gaps.pools(suspects)):
            # A fault may lie on an exact value, such as a clamp's end. A reference shows what rounding does there.
            is_held = self.tolerance.is_reference and gaps.layout.size == self.sides.found.problem.columns.size
            held = gaps.coordinate(gaps.worst(suspects)) if is_held else None
            suspects &= gaps.recur_in(self._nearby(gaps, vector, held))
            counts.append(int(suspects.sum()))
        if suspects.any() and not suspects[: gaps.layout.size].any() and self._may_saturate:
            suspects &= gaps.recur_in(self._nearby(gaps, vector, shrink=True))
        if suspects.any() and vector is not None and not self.tolerance.is_reference:
            self._refuse_absorbed(gaps, vector, suspects)
        return gaps.worst(suspects) if suspects.any() else None

    def _refuse_absorbed(self, gaps: Differences, vector: Tensor, suspects: Tensor) -> None:
        """Raises `Inconclusive` if the differences go when the inputs move by roundings of their tensors' size.

        A small input that is added to larger ones rounds as those do, and no nudge of its own size changes that.
        """
        problem = self.sides.found.problem
        position, columns = problem.position, problem.columns
        move = domain.safe_steps(position, columns, DOUBLE.unit).to(position.device).masked_fill_(position == 0, 0)
        for span, size in zip(columns.spans, problem.sizes, strict=True):
            part(move, span).clamp_(max=2 * self.tolerance.precision.unit * size)
        lasting = suspects.clone()
        for sign in (1, -1):
            with suppress(RuntimeError, ValueError):  # the point is at the edge of the function's domain
                lasting &= self._differences(self.sides.at(columns.rounded(position + sign * move)), vector).suspects()
        if not lasting.any() and gaps.error.isfinite().all():
            index = gaps.coordinate(gaps.worst(suspects))
            doubt = problem.options.inconclusive(
                f"The derivative of {gaps.layout.place(index)} is {gaps.found[index].item():.3g}, and "
                f"{gaps.wanted[index].item():.3g} in float64, but they agree when the inputs move by two roundings of "
                "their tensors' size. A small input may round onto a kink."
            )
            raise with_advice(doubt, "Check at another point, or pass reference=.")

    @property
    def _may_saturate(self) -> bool:
        """Whether nothing shows what rounding does to a derivative that is all but zero, as that of tanh(5) is."""
        return self.sides.peer is None and self.tolerance.precision is not DOUBLE

    def _nearby(
        self, gaps: Differences, vector: Tensor | None, held: int | None = None, *, shrink: bool = False
    ) -> Differences:
        """Moves the inputs and the vector far enough to change every rounding that could have caused such gaps."""
        analytic = self.sides.found
        problem, position = analytic.problem, analytic.problem.position
        share = rms(gaps.error.nan_to_num(0, 0, 0)) / (rms(gaps.wanted) or 1)
        nudge = max(2 * self.tolerance.precision.unit, min(4 * share, _WIDEST_NUDGE / 2))
        move = position * problem.draws.weights(len(position)) * nudge
        if shrink:
            move -= position / 2
        if held is not None:
            move[held] = 0
        # A probability must stay one: on a GPU, a kernel's refusal is fatal.
        leaves = (position.abs() <= 1) & ((position + move).abs() > 1)
        if vector is not None:
            vector = analytic.source.rounded(vector * (1 + nudge * problem.draws.weights(len(vector))))
        try:
            sides = self.sides.at(problem.columns.rounded(position + move.where(~leaves, -move)))
        except (RuntimeError, ValueError):  # the point is at the edge of the function's domain
            sides = self.sides
        return self._differences(sides, vector)

    def _sway(self, gaps: Differences, vector: Tensor) -> float:
        """Measures how far the trusted derivative itself moves when the inputs move by a few roundings."""
        return rms(self._nearby(gaps, vector).wanted - gaps.wanted)

    def _mismatch(self, gaps: Differences, suspect: int, vector: Tensor) -> GradientMismatch:
        analytic, index = self.sides.found, gaps.coordinate(suspect)
        problem, target, label = analytic.problem, analytic.target, f"{self._trusted}:"
        span = target.spans[target.owner(index)]
        is_reverse, name = analytic.is_reverse, target.names[target.owner(index)]
        if self.tolerance.precision is DOUBLE or analytic.source.size <= _LONGEST_SEARCH:
            witness = self._witness(vector, index)
            lines = describe_entry(witness, self._trusted)
            error = problem.options.mismatch("\n".join(lines), witness)
        else:
            error = problem.options.mismatch(
                f"The {'gradient' if is_reverse else 'tangent'} of {name} differs from that in {self._trusted} "
                f"{gaps.describe(suspect)}.\n"
                f"  place:      {target.place(index)}\n"
                f"  analytic:   {gaps.found[index].item():.9g}\n"
                f"  {label:<12}{gaps.wanted[index].item():.9g}",
                input_name=name if is_reverse else None,
            )
        if not is_reverse or not gaps.error.isfinite().all():
            return error
        step = restrict(gaps.error.sign() * reach(problem) * problem.precision.stride, span)
        discrepancy = Discrepancy(target.owner(index), step, vector, (gaps.error @ step).item())
        return explained(error, analytic, discrepancy, self.sides.truth)

    def _witness(self, vector: Tensor, index: int) -> Witness:
        found, truth = self.sides.found, self.sides.truth
        problem, source = found.problem, found.source

        def score(indices: Tensor) -> Tensor:
            weights, span = only(vector, indices), span_of(indices)
            return (found.apply(weights, span)[index] - truth.apply(weights, span)[index]).abs()

        element = source.element(halve(source.indices(), score))
        pairs = {c: (found.line(c)[index].item(), truth.line(c)[index].item()) for c in element}
        coordinate = max(pairs, key=lambda c: abs(pairs[c][0] - pairs[c][1]))
        column, row = (index, coordinate) if found.is_reverse else (coordinate, index)
        return Witness(problem.columns.place(column), problem.rows.place(row), *pairs[coordinate])


def _has_settled(counts: list[int], pooled: int) -> bool:
    """Whether the differences that are left, counted after each neighbour, are more than the survivors of chance."""
    if len(counts) > _FEW_NEIGHBOURS and (pooled >= _MANY or counts[-1] >= max(_MANY, counts[0] / 2)):
        return True
    return len(counts) > _MOST_NEIGHBOURS or (len(counts) > _NEIGHBOURS and counts[-1] == counts[-1 - _NEIGHBOURS])
