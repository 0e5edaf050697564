"""Why finite differences may disagree with a gradient that is not at fault."""

from itertools import groupby, pairwise

from torch import Tensor

from gradaudit.check.causes.discrepancy import Gauge, random_step
from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.derivatives.handwritten import Watch
from gradaudit.check.derivatives.reading import Reading, along
from gradaudit.check.differences.layout import largest, rms
from gradaudit.check.differences.options import DOUBLE
from gradaudit.check.differences.problem import Problem
from gradaudit.check.differences.secant import Secant
from gradaudit.check.errors import Explanation, Inconclusive, Topic, with_causes

_WIDE = 2.0**13  # times the usual step
_NOISY = 1e4  # times the rounding of the outputs
_CLOSE = 0.05
_LOOP = 4  # rounds


def kept_state(problem: Problem) -> Explanation | None:
    """Calls the function again, and allows for the rounding of sums whose order varies."""
    options, precision = problem.options, problem.precision
    gap = largest(problem.visit(problem.columns.zeros(), range(0))[1] - problem.value).item()
    if not gap > max(4 * precision.unit * largest(problem.value).item(), DOUBLE.atol * min(options.eps, DOUBLE.step)):
        return None
    return Explanation(
        Topic.STATE,
        f"The function gives other outputs for the same inputs, by up to {gap:.3g}. "
        "It keeps state between calls, or draws random numbers of its own.",
    )


def refuse_state(problem: Problem) -> None:
    if state := kept_state(problem):
        raise unjudged(problem, state)


def unjudged(problem: Problem, *causes: Explanation) -> Inconclusive:
    return with_causes(problem.options.inconclusive("The derivative cannot be judged."), *causes)


def noise(analytic: Analytic, row: int | None = None, gap: float = 0.0) -> Explanation | None:
    """Whether wide steps agree where fine ones show noise, and enough of it to explain the `gap` in this row."""
    problem = analytic.problem
    if problem.precision is not DOUBLE:
        return None
    whole, step = problem.columns.whole, random_step(analytic, problem.columns.whole)
    fine = Secant(problem, step, whole)
    seen = fine.noise if row is None else fine.noise[row : row + 1]
    if not rms(seen) > max(_NOISY * DOUBLE.unit * rms(problem.value), gap * problem.options.eps / 100):
        return None
    wide = Secant(problem, _WIDE * step, whole)
    if not rms(wide.noise) < _WIDE / 16 * rms(fine.noise):  # the noise of kinks grows with the step
        return None
    readings = [along(wide, analytic, cotangent, DOUBLE.rtol) for cotangent in _cotangents(problem)]
    if not (all(each.excess <= 1 for each in readings) and min(each.resolution for each in readings) <= _CLOSE):
        return None
    return Explanation(
        Topic.NOISE,
        f"The outputs hold noise of about {rms(fine.noise):.1g}, as a solver's tolerance or a shorter format leaves. "
        f"At a wide step the derivative agrees to {min(each.resolution for each in readings):.1%}.",
    )


def stops_early(analytic: Analytic) -> Explanation | None:
    """Whether the function loops until a value is small enough, and the derivative is all but right."""
    problem = analytic.problem
    with Watch() as watch:
        problem.point.again()
    if not _converges(watch.tests):
        return None
    gauge = Gauge(analytic, None, random_step(analytic, problem.columns.whole), problem.columns.whole)
    readings = [gauge.read(cotangent) for cotangent in _cotangents(problem)]
    if not (share := _share_off(readings)) <= _CLOSE:
        return None
    return Explanation(
        Topic.NOISE,
        f"The function loops until a test is met, as a solver does, and as a whole the derivative is only "
        f"{share:.2%} off. That may be the solver's noise: tighten its tolerance.",
    )


def _converges(tests: list[float]) -> bool:
    """Whether a test gave one answer many times and then the other, or a number that was read kept falling."""
    answers = [len(list(run)) for _, run in groupby(test for test in tests if isinstance(test, bool))]
    sizes = [abs(test) for test in tests if not isinstance(test, bool)][-_LOOP:]
    falls = len(sizes) == _LOOP and all(a > b for a, b in pairwise(sizes)) and sizes[-1] < _CLOSE * max(tests)
    return falls or max(answers[:-1], default=0) >= _LOOP


def _cotangents(problem: Problem) -> list[Tensor]:
    return [problem.random_cotangent() for _ in range(3)]


def _share_off(readings: list[Reading]) -> float:
    signal = sum(each.expected**2 for each in readings)
    return float((sum(each.gap**2 for each in readings) / signal) ** 0.5) if signal else float("inf")
