"""`check_grads`: any call, any order, any nesting of modes."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.derivatives.context import Context
from gradaudit.check.derivatives.side_checks import check_zero_cotangents
from gradaudit.check.differences.draws import Draws, home_of, seed_from
from gradaudit.check.differences.options import DOUBLE, SINGLE, CheckOptions, Precision, precision_of
from gradaudit.check.differences.problem import Point, Problem
from gradaudit.check.entrances.call import PureCall, widened
from gradaudit.check.entrances.derive import derive, weighted_by
from gradaudit.check.entrances.low_precision import compare_with_double, same_function
from gradaudit.check.entrances.report import Derivative, Report
from gradaudit.check.entrances.resolution import is_off_as_a_whole, resolving_step
from gradaudit.check.errors import GradientMismatch, Inconclusive, Mode
from gradaudit.check.judges.doubting import CarefulJudge
from gradaudit.check.methods.engine import analytic_for, check_jacobian
from gradaudit.check.notices import Stopwatch
from gradaudit.check.state import count_check
from gradaudit.check.torch_private import raise_if_once_differentiable


@dataclass(frozen=True)
class _Request:
    atol: float | None
    rtol: float | None
    seed: int
    stopwatch: Stopwatch
    max_calls: float

    def options(self, modes: tuple[Mode, ...], precision: Precision) -> CheckOptions:
        atol = precision.atol if self.atol is None else self.atol
        rtol = precision.rtol if self.rtol is None else self.rtol
        return CheckOptions(
            eps=precision.step,
            atol=atol,
            rtol=rtol,
            seed=self.seed,
            precision=precision,
            modes=modes,
            stopwatch=self.stopwatch,
        )


def check_grads(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    order: int = 1,
    modes: Sequence[Mode] = ("rev",),
    atol: float | None = None,
    rtol: float | None = None,
    seed: int | None = None,
    time_limit: float | None = None,
    max_calls: int | None = None,
) -> Report:
    """Checks the derivatives of `fn(*args, **kwargs)` up to `order`, in every nesting of `modes`.

    They are taken with respect to each tensor that requires grad: in `args` and `kwargs`, however nested,
    and among the parameters if `fn` is a module. Tolerances default to what the dtypes allow, and the seed
    to one made from the inputs. `time_limit` is in seconds. Where probing cannot settle a derivative, `max_calls`
    is the most calls that comparing its entries one by one may take.

    Raises `GradientMismatch`, a `GradcheckError`, for a wrong derivative. Raises `Inconclusive` where finite
    differences cannot tell, or at either limit. An unsupported mode raises torch's own error.
    """
    count_check()
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or list of arguments, such as (x,), not a {type(args).__name__}.")
    if not isinstance(order, int) or order < 1:
        raise ValueError(f"order must be a whole number from 1 up, not {order!r}.")
    if not modes or any(mode not in ("rev", "fwd") for mode in modes):
        raise ValueError(f'modes must hold "rev", "fwd" or both, such as ("rev",), not {modes!r}.')
    if time_limit is not None and not time_limit > 0:
        raise ValueError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
    if max_calls is not None and not max_calls > 0:
        raise ValueError(f"max_calls must be a positive number, not {max_calls!r}.")
    stopwatch = Stopwatch(time_limit)
    chosen = sorted(set(modes), reverse=True)  # forward over forward, the least supported, comes last
    call = PureCall(fn, args, kwargs or {})
    request = _Request(
        atol=atol,
        rtol=rtol,
        seed=seed_from(call.differentiable) if seed is None else seed,
        stopwatch=stopwatch,
        max_calls=max_calls or math.inf,
    )
    try:
        with torch.inference_mode(False), torch.enable_grad():
            point = call.evaluate().point
            double = _in_double(call, point)
            nestings = (n for depth in range(order) for n in product(chosen, repeat=depth + 1))
            checked = tuple(_check_nesting(point, double, nesting, request) for nesting in nestings)
    finally:
        call.random_state.restore()
    return Report(tuple(point.input_names), tuple(point.output_names), checked, request.seed)


def _in_double(call: PureCall, point: Point) -> Point | None:
    """Evaluates the same call in float64, if it is given in less and can run in that."""
    if precision_of(point.inputs) is not DOUBLE:
        with suppress(Exception):  # kernels refuse a dtype with all kinds of errors
            double = call.evaluate(double=True).point
            if precision_of(double.outputs) is DOUBLE and same_function(point, double):
                return double
    return None


def _check_nesting(point: Point, double: Point | None, modes: tuple[Mode, ...], request: _Request) -> Derivative:
    forwards = modes.count("fwd")
    try:
        return _check_derived(point, double, modes, request, nested=forwards > 1)
    except RuntimeError as error:
        if "inplace operation" not in str(error) or forwards != 1 or modes[-1] == "fwd":
            raise
    # Some of torch's jvp rules, such as softmax's, work in place and so have no backward, except in torch.func.
    return _check_derived(point, double, modes, request, nested=True)


def _check_derived(
    point: Point, double: Point | None, modes: tuple[Mode, ...], request: _Request, *, nested: bool
) -> Derivative:
    draws = Draws(request.seed, home_of(point.inputs[0]), "weights")
    for mode in modes[:-1]:
        weights = [draws.like(tensor) for tensor in weighted_by(point, mode)]
        point = derive(point, mode, weights, nested=nested)
        double = double and derive(double, mode, list(map(widened, weights)), nested=nested)
    options = request.options(modes, precision_of(point.inputs + point.outputs))
    if double is None:
        return _check(point, options, request.max_calls)[0]
    try:
        result, reference = _check(double, request.options(modes, DOUBLE), request.max_calls)
    except Inconclusive as doubt:
        if not _rounds_inside(Problem(double, request.options(modes, DOUBLE))):
            raise doubt from None
        result, reference = _check(double, request.options(modes, SINGLE), request.max_calls)
    if reference is not None:
        short = Problem(point, replace(options, atol=request.options(modes, DOUBLE).atol))
        _require_finite(short)
        compare_with_double(analytic_for(short), reference)
    return replace(result, widened=True)


def _rounds_inside(problem: Problem) -> bool:
    """Whether a float64 function goes through float32, as `x.float()` makes it: tiny moves then get lost."""
    direction = problem.draws.weights(problem.columns.size) * problem.position
    whole = problem.columns.whole
    fine, coarse = (
        problem.measure(direction, step, whole).slope for step in (2**-34, min(2**-12, problem.room(whole) / 2))
    )
    return bool(((fine - coarse).abs() > coarse.abs() / 100).sum() * 4 > (coarse != 0).sum())


def _check(point: Point, options: CheckOptions, max_calls: float) -> tuple[Derivative, Analytic | None]:
    problem = Problem(point, options)
    if not (problem.rows.size and problem.columns.size):
        return Derivative(options.modes, "empty", 0, options.atol, options.rtol, widened=False), None
    _require_finite(problem)
    analytic = analytic_for(problem)
    Context(analytic).check(singles=False)
    try:
        method = check_jacobian(analytic, CarefulJudge(problem, max_calls))
    except GradientMismatch:
        raise_if_once_differentiable(point.outputs)
        raise
    step = resolving_step(problem)
    if step is None:
        raise options.inconclusive(
            "Some outputs are so large that rounding hides their slopes. Check at another point."
        )
    if step > options.eps:
        wider = Problem(point, replace(options, eps=step))
        check_jacobian(analytic_for(wider), CarefulJudge(wider, max_calls))
    if options.precision is not DOUBLE and is_off_as_a_whole(analytic):
        raise options.inconclusive(
            "The derivative looks wrong as a whole, but its entries are too small to judge in this precision. "
            "Scale the function up, or give it a float64 kernel."
        )
    if options.modes[-1] == "rev":
        check_zero_cotangents(problem, undefined=len(options.modes) == 1, kinds=False)
    return Derivative(options.modes, method, problem.calls, options.atol, options.rtol, widened=False), analytic


def _require_finite(problem: Problem) -> None:
    for layout, values in ((problem.columns, problem.position), (problem.rows, problem.value)):
        broken = ~values.isfinite()
        if broken.any():
            first = int(broken.byte().argmax())
            raise problem.options.inconclusive(
                f"No derivative exists where {layout.place(first)} is {values[first].item()}. Check at another point."
            )
