"""What the checker's benchmarks share: a cap on CPU time, planted faults and markdown tables."""

import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from gradaudit.check.torch_private import EXPLAINER, GRADCHECK


class Capped(BaseException):
    """The block used up its CPU time."""


@contextmanager
def cpu_cap(seconds: float) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise Capped

    previous = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


class _Fault(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, fault: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.fault = fault
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.fault(gradient), None


def with_fault(x: Tensor, fault: Callable[[Tensor], Tensor]) -> Tensor:
    """The identity, but its backward passes the gradient through `fault`."""
    return _Fault.apply(x, fault)


def fast_mode(function: Callable[..., Any], inputs: Any, **options: Any) -> bool:
    """Gives torch's fast verdict. A failing check would build the whole Jacobian for its message; that is left out."""
    with mock.patch.object(GRADCHECK, EXPLAINER, new=lambda *_: ""):
        return torch.autograd.gradcheck(function, inputs, fast_mode=True, raise_exception=False, **options)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
