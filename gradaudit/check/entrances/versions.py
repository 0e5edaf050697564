"""Evaluates a call in the ways that `check_grads` needs: as given, in float64, and by its reference."""

from contextlib import suppress
from functools import partial

from gradaudit.check.causes.explain import attempt
from gradaudit.check.causes.symmetry import is_symmetric, needs_symmetry, symmetrised
from gradaudit.check.differences.options import DOUBLE, precision_of, precision_of_dtypes
from gradaudit.check.differences.problem import Point
from gradaudit.check.entrances.call import PureCall
from gradaudit.check.entrances.nesting import Request, Versions
from gradaudit.check.entrances.resolution import is_blind_to_double
from gradaudit.check.errors import Explanation, Mode, Topic, with_causes


def versions_of(call: PureCall, mode: Mode, request: Request) -> Versions:
    given, overwritten = call.evaluate()
    if overwritten:
        error = request.options((mode,), DOUBLE).mismatch(
            f"The forward stores into its input {overwritten[0]} unannounced."
        )
        advice = "Whatever else reads that tensor gets wrong values. Write to a new one, or call ctx.mark_dirty on it."
        raise with_causes(error, Explanation(Topic.CONTEXT, advice))
    if call.has_reference:
        return _with_reference(call, given, mode, request)
    double = _in_double(call, given, mode, request)
    indices = [index for index, tensor in enumerate(given.inputs) if is_symmetric(tensor)]
    if indices:
        analytic = request.pose(double or given, (mode,))
        indices = [index for index in indices if attempt(partial(needs_symmetry, analytic, index))]
    request.notes.extend(
        f"{given.input_names[i]} must stay symmetric, so it took only symmetric steps." for i in indices
    )
    return Versions(symmetrised(given, indices), double and symmetrised(double, indices))


def _in_double(call: PureCall, given: Point, mode: Mode, request: Request) -> Point | None:
    """Evaluates the same call in float64, if it is given in less and can run in that."""
    if precision_of(given.inputs) is DOUBLE:
        return None
    with suppress(Exception):  # kernels refuse a dtype with all kinds of errors
        double = call.evaluate(double=True).point
        if precision_of(double.outputs).unit < precision_of_dtypes(given.dtypes).unit and _is_same(given, double):
            # A kernel that computes in float32 whatever it gets has only its entries to add, which are then too many.
            problem = request.pose(double, (mode,)).problem
            return None if problem.is_large and is_blind_to_double(problem) else double
    return None


def _with_reference(call: PureCall, given: Point, mode: Mode, request: Request) -> Versions:
    double = None
    if precision_of(given.inputs) is not DOUBLE:
        with suppress(Exception):  # it need not take both dtypes
            double = call.evaluate(double=True, reference=True).point
    try:
        short = call.evaluate(reference=True).point
    except Exception:
        if double is None:
            raise
        short = double
    shapes, wanted = ([list(output.shape) for output in point.outputs] for point in (given, short))
    if shapes != wanted or [y.is_complex() for y in given.outputs] != [y.is_complex() for y in short.outputs]:
        kinds, others = ([f"{y.dtype}{list(y.shape)}" for y in point.outputs] for point in (given, short))
        raise request.options((mode,), DOUBLE).mismatch(f"The outputs are {kinds}, and the reference's {others}.")
    if double is None or double is short:
        return Versions(given, truth=short)
    if _is_same(short, double):
        is_as_coarse = short.working_precision.unit >= given.working_precision.unit
        return Versions(given, truth=double, peer=short if is_as_coarse else None)
    return Versions(given, truth=min(double, short, key=lambda point: _distance(given, point)))


def _is_same(short: Point, double: Point) -> bool:
    """Whether widening left the outputs as they were. It changes the draws of some random ops."""
    if [o.shape for o in short.outputs] != [o.shape for o in double.outputs]:
        return False
    drift = 8 * short.working_precision.drift
    return all(
        a.numel() == 0 or bool((a - b).abs().max() <= drift * b.abs().max().clamp(min=1))
        for a, b in zip(short.outputs, double.outputs, strict=True)
    )


def _distance(one: Point, other: Point) -> float:
    pairs = zip(one.outputs, other.outputs, strict=True)
    return sum((a.detach() - b.detach()).abs().nan_to_num(1e30).sum().item() for a, b in pairs)
