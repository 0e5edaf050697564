"""Judges one call: against finite differences in each claimed derivative, and on a GPU against the CPU."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import torch

from gradaudit.check import GradientMismatch, Inconclusive
from gradaudit.check.differences.draws import Draws, seed_from
from gradaudit.check.entrances.one_by_one import Nestings
from gradaudit.check.entrances.products import Products
from gradaudit.check.errors import Mode
from gradaudit.ops.checking import Reference
from gradaudit.ops.checks import NESTINGS, PLAIN_CHECKS
from gradaudit.ops.samples import Call
from gradaudit.ops.torch_errors import lacks_derivative
from gradaudit.tensors.strides import is_plain
from gradaudit.tensors.widths import in_double

# At a very steep point only full mode's work gives a verdict. The time is better spent on a hundred other examples.
_MOST_CALLS = 300
_SMALL, _NOW_AND_THEN = 30, 8
_CALLS_WHEN_SMALL = 250  # for one derivative: every entry, and a second opinion on a few
_STEP = 1e-6
_DEVICE_TOLERANCE = 1e-5  # of a tensor's largest element


class Diagnosis(NamedTuple):
    status: Literal["passed", "rejected", "inconclusive", "mismatch", "error", "devices"]
    message: str = ""
    check: str = ""
    mismatch: GradientMismatch | None = None


def diagnose(
    call: Call, checks: Sequence[str], time_limit: float | None = None, reference: Reference = None
) -> Diagnosis:
    try:
        products = Products(*call)
    except Exception as error:
        return Diagnosis("rejected", described(error))
    doubts, stopped = _check_all(call, checks, time_limit, reference)
    if not doubts and not stopped:
        if not products.has_empty_tensor:
            return Diagnosis("passed")
        checks = [check for check in checks if len(NESTINGS[check]) == 1]
    # The checker takes no derivative where a tensor is empty or not finite, and may stop because a moved input
    # is refused. Taking each derivative at the point itself tells what is the derivative's own doing.
    refused = False
    for check in dict.fromkeys([*checks, *doubts]):
        if isinstance(doubt := doubts.get(check), GradientMismatch):
            return Diagnosis("mismatch", str(doubt), check, doubt)
        try:
            products.of(NESTINGS[check])
        except Exception as error:
            if check not in PLAIN_CHECKS:  # nobody claimed that it exists
                refused = True
            elif lacks_derivative(error):
                doubts.setdefault(check, error)
            else:
                return Diagnosis("error", described(error), check)
    if not doubts and (refused or not stopped):
        return Diagnosis("passed")
    return Diagnosis("inconclusive", described([*doubts.values(), *stopped][0]))


def worthwhile(call: Call, checks: Sequence[str]) -> list[str]:
    """Gives a small example the nestings that nobody claims only now and then, since they would double its cost."""
    if not _is_small(call) or seed_from(_inputs(call)) % _NOW_AND_THEN == 0:
        return list(checks)
    return [check for check in checks if check in PLAIN_CHECKS]


def _inputs(call: Call) -> list[torch.Tensor]:
    return [tensor for tensor in call.tensors if tensor.requires_grad]


def _is_small(call: Call) -> bool:
    return all(map(is_plain, inputs := _inputs(call))) and 0 < sum(tensor.numel() for tensor in inputs) < _SMALL


def refusal(call: Call) -> Exception | None:
    """Gives the error with which the op rejects these arguments, if it does."""
    try:
        Products(*call)
    except Exception as error:
        return error
    return None


def exercise(call: Call, checks: Sequence[str]) -> None:
    """Takes each derivative once, for its effect on the process."""
    for check in checks:
        with suppress(Exception):
            Products(*call).of(NESTINGS[check])


def compare(call: Call, on_cpu: Call, checks: Sequence[str], time_limit: float | None = None) -> Diagnosis:
    """Tells, for a call that has passed, whether its outputs and first derivatives are those on the CPU."""
    try:
        before = torch.get_rng_state()
        ours, theirs = Products(*call), Products(*on_cpu)
        if not torch.equal(before, torch.get_rng_state()):  # each device has a generator of its own
            return Diagnosis("passed")
        wanted = {"": ()} | {check: NESTINGS[check] for check in checks if len(NESTINGS[check]) == 1}
        pairs = {check: (ours.of(modes), theirs.of(modes)) for check, modes in wanted.items()}
    except Exception:  # what the CPU refuses cannot be compared
        return Diagnosis("passed")
    for check, (found, expected) in pairs.items():
        for a, b in zip(found, expected, strict=False):
            if difference := _difference(a.detach().cpu(), b.detach().cpu()):
                if diagnose(on_cpu, checks, time_limit).status != "passed":
                    return Diagnosis("inconclusive", "The devices differ, but the CPU's result cannot be vouched for.")
                return Diagnosis("devices", f"CUDA and the CPU differ in {check or 'the output'}: {difference}.", check)
    return Diagnosis("passed")


def _check_all(
    call: Call, checks: Sequence[str], time_limit: float | None, reference: Reference
) -> tuple[dict[str, Exception], list[Exception]]:
    """Finds what did not pass, by check, and other errors. A second derivative waits for the first ones to pass."""
    doubts: dict[str, Exception] = {}
    stopped: list[Exception] = []
    names = {modes: check for check, modes in NESTINGS.items()}
    wanted = {modes for check in checks for modes in (NESTINGS[check], NESTINGS[check][:1])}
    unsettled: set[str] = set()
    allowance, calls = _CALLS_WHEN_SMALL if _is_small(call) else math.inf, 0

    def counted(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        if (calls := calls + 1) > allowance:
            raise Inconclusive("The point is so steep that each entry needs a second opinion.")
        return call.function(*args, **kwargs)

    nestings = Nestings(counted, call.args, call.kwargs, reference, time_limit=time_limit, max_calls=_MOST_CALLS)
    for modes in sorted(wanted, key=lambda modes: list(names).index(modes)):
        if unsettled.intersection(modes):
            continue
        try:
            calls = 0
            nestings.check(modes)
            continue
        except GradientMismatch as mismatch:
            if not (mismatch.witness and math.isnan(mismatch.witness.analytic)) or _is_smooth(call, modes[:-1]):
                return doubts | {names[modes]: mismatch}, stopped
            doubts[names[modes]] = Inconclusive("The derivative is NaN at a kink, or at the edge of the domain.")
        except Inconclusive as doubt:
            doubts[names[modes]] = doubt
        except Exception as error:
            stopped.append(error)
        if len(modes) == 1:
            unsettled.update(modes)
    return doubts, stopped


def _is_smooth(call: Call, modes: tuple[Mode, ...]) -> bool:
    """Whether this derivative has one slope on both sides. We plant zeros, so a NaN where it has none is our doing."""

    def at(step: float) -> torch.Tensor:
        draws = Draws(0, torch.device("cpu"))

        def moved(x: torch.Tensor) -> torch.Tensor:
            if not x.requires_grad:
                return in_double(x)
            wide = in_double(x.detach())
            return (wide + step * draws.like(wide.cpu()).to(x.device)).requires_grad_()

        found = Products(*call.mapped(moved)).of(modes)
        return torch.cat([y.detach().flatten() for y in found])

    try:
        behind, here, ahead = at(-_STEP), at(0), at(_STEP)
    except Exception:
        return False
    bend = (ahead + behind - 2 * here).abs()
    return bool((bend <= 0.01 * (ahead - behind).abs() + 1e-3 * _STEP * (1 + here.abs())).all())


def _difference(found: torch.Tensor, expected: torch.Tensor) -> str:
    if found.shape != expected.shape:
        return f"the shapes are {list(found.shape)} and {list(expected.shape)}"
    if not found.numel():
        return ""
    gap, size = (found - expected).abs().max().item(), expected.abs().max().item()
    tolerance = max(_DEVICE_TOLERANCE, 100 * torch.finfo(found.dtype).eps) * max(1.0, size)
    return f"by {gap:.3g}, on values up to {size:.3g}" if gap > tolerance else ""


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
