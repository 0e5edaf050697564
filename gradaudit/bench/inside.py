"""Inside a worker: what the parent calls. `begin` builds a setup's inputs; the others run one of its cases."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from msgspec.structs import replace

from gradaudit.bench import clock, points, trace
from gradaudit.bench.model import Row, Setup
from gradaudit.bench.modes import prepared
from gradaudit.bench.points import Unsupported
from gradaudit.bench.torch_private import record
from gradaudit.bench.trace import Trace
from gradaudit.grid import Tag
from gradaudit.opcheck import NO_KERNEL, Call
from gradaudit.report.table import shorten
from gradaudit.results.model import Outcome
from gradaudit.targets.database import Database
from gradaudit.targets.inventory import Ran
from gradaudit.targets.timing import describe, storable

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_ELSEWHERE = "only supported on"  # how an op of torch's refuses a device that its OpInfo claims
_call: Call | None = None


def _answering(function: Callable[Arguments, Result]) -> Callable[Arguments, Result | Ran]:
    """What the op raises becomes the outcome of its case."""

    @wraps(function)
    def answer(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | Ran:
        try:
            return function(*args, **kwargs)
        except Unsupported as why:
            return Ran(Outcome.SKIPPED, str(why))
        except (Exception, SystemExit) as error:
            ran = describe(error)
            lacking = (
                isinstance(error, RuntimeError | TypeError) and NO_KERNEL.search(ran.message)
            ) or _ELSEWHERE in ran.message
            return Ran(Outcome.SKIPPED if lacking else ran.outcome, storable(ran.message))

    return answer


def warm(_: Database) -> None:
    """The first backward with cotangents imports much of torch's Python."""
    x = torch.ones(1, device="cpu", requires_grad=True)
    with torch.enable_grad():
        torch.autograd.grad(x.sin(), x, x.detach())


@_answering
def begin(database: Database, setup: Setup, tag: Tag) -> None:
    global _call
    _call = None
    clock.keep_freed_memory()
    torch.set_num_threads(setup.threads)
    _call = points.build(database, setup, tag)


@_answering
def inspect(_: Database, case: Row) -> tuple[Row, Trace]:
    assert _call
    case = replace(case, inputs=shorten(points.without_addresses(_call.describe())))
    found, backend = _trace(_call, case)
    if case.asked == "mkldnn" != backend:
        # Some of its kernels, pooling among them, take only tensors in its own layout.
        with suppress(Exception):
            opaque = replace(case, opaque=True)
            if (other := _trace(_call, opaque))[1] == "mkldnn":
                case, (found, backend) = opaque, other
    case = replace(case, backend=backend, kernel=shorten(found.kernel), allocated=found.allocated)
    if case.asked not in ("auto", backend):
        return replace(case, outcome=Outcome.SKIPPED, message=f"torch ran {backend}, not {case.asked}"), found
    return case, found


@_answering
def sample(_: Database, case: Row, min_time: float) -> Row:
    assert _call
    with prepared(_call, case) as function:
        seconds, pace = clock.sample(function, case.device, case.threads, min_time)
    return replace(
        case,
        outcome=Outcome.PASS,
        seconds=(*case.seconds, float(f"{seconds:.5g}")),
        yardstick=(*case.yardstick, float(f"{pace:.5g}")),
    )


def _trace(call: Call, case: Row) -> tuple[Trace, str]:
    def of(case: Row) -> Trace:
        with prepared(call, case) as function:
            return trace.read(record(function, case.device))

    found = of(case)
    needs_forward = case.mode == "backward" and case.device == "cuda"
    return found, found.backend(of(replace(case, mode="train")) if needs_forward else None)
