"""Checks one nesting of modes for `check_grads`, against the best that is at hand.

That is a reference, else finite differences in float64, else finite differences in the given dtypes.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from gradaudit.check.causes import excuses
from gradaudit.check.causes.explain import attempt, explained_entry
from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.derivatives.context import Context
from gradaudit.check.derivatives.handwritten import in_graph
from gradaudit.check.derivatives.side_checks import check_zero_cotangents
from gradaudit.check.differences.draws import Draws, home_of
from gradaudit.check.differences.options import (
    DOUBLE,
    SINGLE,
    CheckOptions,
    Precision,
    coarsest,
    precision_of,
    precision_of_dtypes,
)
from gradaudit.check.differences.problem import OutOfCalls, Point, Problem
from gradaudit.check.entrances.derive import derive, weighted_by
from gradaudit.check.entrances.report import Derivative
from gradaudit.check.entrances.resolution import resolving_step, rounds_inside, takes_other_branch
from gradaudit.check.errors import GradientMismatch, Inconclusive, Mode, Topic, with_causes
from gradaudit.check.judges.doubting import MOST_CALLS, CarefulJudge
from gradaudit.check.methods.agreement import Agreement, Sides
from gradaudit.check.methods.differing import Tolerance
from gradaudit.check.methods.engine import Method, analytic_for, check_jacobian
from gradaudit.check.methods.finite import refuse_nan, require_finite
from gradaudit.check.methods.sums import Sums
from gradaudit.check.notices import Stopwatch
from gradaudit.check.torch_private import is_about_in_place_change, raise_if_once_differentiable

_FEW_CALLS = 100  # for the entries of a 16-bit format, of which they show only gross faults
_MOST_BRANCHES = 16
_EXCUSES = (Topic.STATE, Topic.NOISE, Topic.SYMMETRY, Topic.STAIRS)


@dataclass(frozen=True)
class Request:
    atol: float | None
    rtol: float | None
    seed: int
    stopwatch: Stopwatch
    max_calls: float
    notes: list[str] = field(default_factory=list)  # gains what the report should say

    def options(self, modes: tuple[Mode, ...], precision: Precision) -> CheckOptions:
        return CheckOptions(
            eps=precision.step,
            atol=precision.atol if self.atol is None else self.atol,
            rtol=precision.rtol if self.rtol is None else self.rtol,
            seed=self.seed,
            precision=precision,
            modes=modes,
            stopwatch=self.stopwatch,
        )

    def pose(self, point: Point, modes: tuple[Mode, ...], precision: Precision | None = None) -> Analytic:
        precision = precision or precision_of(point.inputs + point.outputs)
        return analytic_for(Problem(point, self.options(modes, precision)))


class Versions(NamedTuple):
    """One call, evaluated in each of the ways that the check needs."""

    given: Point
    double: Point | None = None
    truth: Point | None = None  # the reference, in float64 if it can be
    peer: Point | None = None  # and then in the given dtypes too


class _RoundsInside(Exception):
    """The float64 version of a call computes in less."""


def check_nesting(versions: Versions, modes: tuple[Mode, ...], request: Request) -> Derivative:
    forwards = modes.count("fwd")
    try:
        return _check(_derived(versions, modes, request, nested=forwards > 1), modes, request)
    except RuntimeError as error:
        if not is_about_in_place_change(error) or forwards != 1 or modes[-1] == "fwd":
            raise
    # Some of torch's jvp rules, such as softmax's, work in place and so have no backward, except in torch.func.
    return _check(_derived(versions, modes, request, nested=True), modes, request)


def _derived(versions: Versions, modes: tuple[Mode, ...], request: Request, *, nested: bool) -> Versions:
    """Takes all the derivatives but the last, with the same weights in each version."""
    draws = Draws(request.seed, home_of(versions.given.inputs[0]), "weights")
    for mode in modes[:-1]:
        weights = [draws.like(tensor) for tensor in weighted_by(versions.given, mode)]
        others = (point and derive(point, mode, weights, nested=nested) for point in versions[1:])
        versions = Versions(derive(versions.given, mode, weights, nested=nested), *others)
    return versions


def _check(versions: Versions, modes: tuple[Mode, ...], request: Request) -> Derivative:
    analytic = request.pose(versions.given, modes)
    problem, options = analytic.problem, analytic.problem.options
    if not (problem.rows.size and problem.columns.size):
        return Derivative(modes, "empty", calls=0, atol=options.atol, rtol=options.rtol)
    try:
        if versions.truth:
            result = _against_reference(analytic, versions, request)
        else:
            result = _against_differences(analytic, versions.double, request)
    except GradientMismatch as error:
        raise_if_once_differentiable(problem.point.outputs)
        raise _excused(error, problem) from error.__cause__
    except Inconclusive as doubt:
        if not doubt.causes and (cause := attempt(lambda: excuses.kept_state(problem) or excuses.noise(analytic))):
            with_causes(doubt, cause)
        raise
    if modes[-1] == "rev":
        check_zero_cotangents(problem, undefined=len(modes) == 1, kinds=False)
    return replace(result, calls=result.calls + problem.calls)


def _excused(error: GradientMismatch, problem: Problem) -> GradientMismatch | Inconclusive:
    """Withdraws a mismatch for which the gradient may not be to blame."""
    causes = [cause for cause in error.causes if cause.topic in _EXCUSES]
    if not error.is_about(*_EXCUSES, Topic.NAN, Topic.CONTEXT):
        causes += filter(None, [attempt(lambda: excuses.kept_state(problem))])
    return excuses.unjudged(problem, *causes) if causes else error


def _begin(analytic: Analytic) -> Context:
    require_finite(analytic.problem)
    context = Context(analytic)
    refuse_nan(analytic, context.first)
    return context


def _against_reference(analytic: Analytic, versions: Versions, request: Request) -> Derivative:
    assert versions.truth
    modes = analytic.problem.options.modes
    truth = request.pose(versions.truth, modes)
    sides = Sides(analytic, truth, request.pose(versions.peer, modes) if versions.peer else None)
    precision = coarsest(analytic.problem.precision, truth.problem.precision)
    options = request.options(modes, DOUBLE)
    drift = options.rtol if precision is DOUBLE or request.rtol is not None else precision.drift
    agreement = Agreement(sides, Tolerance(precision, options.atol, drift, is_reference=True))
    require_finite(truth.problem)
    if len(modes) == 1:  # of a higher order, the outputs are derivatives that have been compared
        agreement.check_outputs()
    context = _begin(analytic)
    context.check(singles=True, is_meant=agreement.is_met_by)
    request.notes.extend(context.notes)
    vectors = context.vectors
    if in_graph(truth.problem.point.outputs):  # it may clip or threshold on purpose
        vectors += [scale * context.first.weights for scale in context.scales([])]
    resolution = agreement.check(vectors)
    return Derivative(modes, "reference", calls=0, atol=options.atol, rtol=drift, resolution=resolution)


def _against_differences(analytic: Analytic, double: Point | None, request: Request) -> Derivative:
    """Checks it by finite differences, in float64 if it runs in that. Counts only the float64 version's calls."""
    problem, modes = analytic.problem, analytic.problem.options.modes
    context = _begin(analytic)
    context.check(singles=problem.options.precision is not DOUBLE)
    request.notes.extend(context.notes)
    if double is None and problem.options.precision is not DOUBLE:
        return _in_short_format(analytic, context, request)
    if double is None:
        return _in_double(analytic, request, widened=False)
    # The given kernel has shown that it is linear, and among many 16-bit numbers some are round by chance.
    singles = not (problem.options.precision.is_short and problem.is_large)
    wide = analytic_for(Problem(double, replace(request.options(modes, DOUBLE), singles=singles)))
    require_finite(wide.problem)
    result = None
    if precision_of(double.outputs) is DOUBLE:
        with suppress(_RoundsInside):
            result = _between_roundings(wide, problem, request)
    if result is None:
        wide = request.pose(double, modes, SINGLE)
        result = _in_short_format(wide, Context(wide), request)
    precision = problem.precision
    drift = max(precision.drift, request.rtol or 0)
    tolerance = Tolerance(precision, request.options(modes, DOUBLE).atol, drift, is_reference=False)
    resolution = _on_same_branch(Agreement(Sides(analytic, wide), tolerance), context.vectors, request)
    if resolution is None:
        return _in_short_format(analytic, context, request)
    return replace(result, calls=wide.problem.calls, widened=True, resolution=max(resolution, result.resolution or 0))


def _on_same_branch(agreement: Agreement, vectors: list[Tensor], request: Request) -> float | None:
    """Compares them without the few outputs for which float64 takes another branch. None if those are many."""
    analytic, truth = agreement.sides.found, agreement.sides.truth
    for _ in range(_MOST_BRANCHES):
        try:
            return agreement.check(vectors)
        except GradientMismatch as error:
            if not (error.witness and takes_other_branch(analytic.problem, truth.problem, error.witness)):
                raise
            place = error.witness.output if analytic.is_reverse else error.witness.input
        request.notes.append(f"The function takes another branch in float64, so {place} was not compared with that.")
        vectors = [vector * (1 - analytic.source.unit(analytic.source.coordinate(place))) for vector in vectors]
    return None


def _between_roundings(wide: Analytic, given: Problem, request: Request) -> Derivative:
    """Checks the float64 version. With 16 bits, ties are the format's doing, so it may move within one rounding."""
    try:
        return _in_double(wide, request, widened=True)
    except Inconclusive as doubt:
        precision, problem = precision_of(given.point.inputs), wide.problem
        if doubt.causes or not precision.is_short:
            raise
    moved = wide.at(problem.position * (1 - problem.random_direction().abs() * precision.unit / 8))
    result = _in_double(moved, request, widened=True)
    request.notes.append("The inputs lie on a tie or a kink, so the formula was checked less than a rounding away.")
    return result


def _in_double(analytic: Analytic, request: Request, *, widened: bool) -> Derivative:
    problem, options = analytic.problem, analytic.problem.options

    def give_up_early() -> None:
        excuses.refuse_state(problem)
        if widened and rounds_inside(problem):
            raise _RoundsInside

    try:
        method = _compare_entries(analytic, CarefulJudge(problem, request.max_calls, give_up_early))
    except Inconclusive:
        if widened and rounds_inside(problem):
            raise _RoundsInside from None
        raise
    step = resolving_step(problem)
    if step is None:
        raise options.inconclusive(
            "Some outputs are so large that rounding hides their slopes. Check at another point."
        )
    if step > options.eps:
        wider = Problem(problem.point, replace(options, eps=step))
        _compare_entries(analytic_for(wider), CarefulJudge(wider, request.max_calls))
    return Derivative(options.modes, method, calls=0, atol=options.atol, rtol=options.rtol)


def _in_short_format(analytic: Analytic, context: Context, request: Request) -> Derivative:
    """Judges by sums, and then looks for a single wrong entry as far as that is cheap."""
    problem, options = analytic.problem, analytic.problem.options
    slack = max(options.precision.slack, request.rtol or 0)
    resolution = Sums(analytic, context, slack).check()
    by_sums = Derivative(options.modes, "sums", calls=0, atol=math.inf, rtol=slack, resolution=resolution)
    calls = request.max_calls if request.max_calls < math.inf else MOST_CALLS
    is_single = options.precision is SINGLE and precision_of_dtypes(problem.point.dtypes) in (SINGLE, DOUBLE)
    if is_single or analytic.cost(problem.columns.size, problem.rows.size) <= _FEW_CALLS:
        with suppress(Inconclusive, OutOfCalls), problem.allowing(2 * calls):
            method = _compare_entries(analytic, CarefulJudge(problem, calls))
            if resolving_step(problem) == options.eps:
                return replace(by_sums, method=method, atol=options.atol, rtol=options.rtol)
    return by_sums


def _compare_entries(analytic: Analytic, judge: CarefulJudge) -> Method:
    try:
        return check_jacobian(analytic, judge)
    except GradientMismatch as error:
        raise explained_entry(error, analytic) from None
