"""One number, `cotangent @ jacobian @ direction`, as the derivative claims it and as it should be."""

import math
from typing import NamedTuple

from torch import Tensor

from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.differences.secant import Secant


class Reading(NamedTuple):
    claimed: float
    expected: float
    allowed: float  # the gap that noise and the tolerance can explain

    @property
    def gap(self) -> float:
        return self.claimed - self.expected

    @property
    def excess(self) -> float:
        """Gives the gap as a multiple of what is allowed."""
        excess = abs(self.gap) / (self.allowed or math.ulp(0))
        return math.inf if math.isnan(excess) else excess

    @property
    def resolution(self) -> float:
        """Gives the least error of scale that would show."""
        signal = max(abs(self.claimed), abs(self.expected))
        return self.allowed / signal if signal else math.inf


def reading(claimed: Tensor, expected: Tensor, slack: float, error: float = 0.0) -> Reading:
    """Adds up the terms of both sides. Each term, and each sum, may be off by the share `slack`."""
    total = expected.sum().item()
    scatter = max(min(2 * terms.norm().item(), terms.norm(1).item()) for terms in (claimed, expected))
    return Reading(claimed.sum().item(), total, error + slack * max(abs(total), scatter))


def along(line: Secant, analytic: Analytic, cotangent: Tensor, slack: float) -> Reading:
    return reading(analytic.terms(cotangent, line.shift), cotangent * line.change, slack, line.error(cotangent))
