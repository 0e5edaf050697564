"""Inside a worker: what the parent calls. `begin` builds a setup's inputs; the others run one of its cases."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from msgspec.structs import replace

from gradaudit.bench import trace
from gradaudit.bench.records import Row, Setup
from gradaudit.bench.trace import Trace
from gradaudit.bench.worker import clock, points
from gradaudit.bench.worker.points import Unsupported
from gradaudit.bench.worker.prepare import prepared
from gradaudit.bench.worker.torch_private import record
from gradaudit.common.records import Ending, Outcome, storable
from gradaudit.ops.modes import Tag
from gradaudit.ops.samples import Call
from gradaudit.ops.torch_errors import lacks_device, lacks_kernel
from gradaudit.render.table import shorten
from gradaudit.targets.database.base import Database
from gradaudit.targets.endings import ending_of

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_call: Call | None = None


def _answering(function: Callable[Arguments, Result]) -> Callable[Arguments, Result | Ending]:
    """Makes what the op raises the outcome of its case."""

    @wraps(function)
    def answer(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | Ending:
        try:
            return function(*args, **kwargs)
        except Unsupported as why:
            return Ending(Outcome.SKIPPED, str(why))
        except (Exception, SystemExit) as error:
            ending = ending_of(error)
            lacking = lacks_kernel(error) or lacks_device(error)
            return Ending(Outcome.SKIPPED if lacking else ending.outcome, storable(ending.message))

    return answer


def warm(_: Database) -> None:
    """Runs a backward with cotangents, the first of which imports much of torch's Python."""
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
