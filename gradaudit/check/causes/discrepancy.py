"""Where a derivative is known to be wrong, and the means to look at it along other directions."""

from typing import NamedTuple

from torch import Tensor

from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.derivatives.reading import Reading, reading
from gradaudit.check.differences.layout import restrict
from gradaudit.check.differences.secant import Secant, normalised, reach


class Discrepancy(NamedTuple):
    """Where a derivative is wrong: it claims a `cotangent @ jacobian @ step` that is too large by `gap`."""

    input: int  # the only one that the step moves
    step: Tensor
    cotangent: Tensor
    gap: float


class Gauge:
    """Reads the true derivative along a step: from a trusted one if there is one, else from finite differences."""

    def __init__(self, analytic: Analytic, truth: Analytic | None, step: Tensor, span: range) -> None:
        self._analytic, self._truth = analytic, truth
        self.shift, self.line = step, None
        if truth is None:
            self.line = Secant(analytic.problem, step, span)
            self.shift = self.line.shift

    def read(self, cotangent: Tensor, claimed: Tensor | None = None) -> Reading:
        """Holds the derivative's own terms against the truth, or else the `claimed` ones."""
        precision = self._analytic.problem.precision
        claimed = self._analytic.terms(cotangent, self.shift) if claimed is None else claimed
        if self._truth is not None:
            return reading(claimed, self._truth.terms(cotangent, self.shift), max(precision.unit, precision.drift / 4))
        assert self.line
        return reading(claimed, cotangent * self.line.change, precision.slack, self.line.error(cotangent))

    def echo(self, outputs: Tensor) -> Tensor | None:
        """Gives a cotangent on the marked outputs with which the signal adds up, where rounding calls for one."""
        if self.line is None or not self.line.is_finite:
            return None
        return self._analytic.problem.rows.rounded(normalised(self.line.echo * outputs))


def random_step(analytic: Analytic, span: range) -> Tensor:
    problem = analytic.problem
    return restrict(problem.random_direction() * reach(problem) * (problem.precision.stride / 2), span)
