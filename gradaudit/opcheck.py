"""Runs one check of one OpInfo over its samples. The scan and the generated tests both come here."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.autograd import gradcheck, gradgradcheck

from gradaudit.names import LOW_DTYPES, NESTINGS, dtype_name
from gradaudit.opinfo import Make, OpInfo

CI_SEED = 0

_TORCH_CHECKS: dict[str, tuple[Callable[..., bool], dict[str, bool]]] = {
    "grad": (gradcheck, {}),
    "gradgrad": (gradgradcheck, {}),
    "forward_ad": (gradcheck, {"check_forward_ad": True, "check_backward_ad": False}),
    "fwgrad_bwgrad": (
        gradgradcheck,
        {"check_fwd_over_rev": True, "check_rev_over_rev": False, "check_undefined_grad": False},
    ),
}
NO_KERNEL = re.compile(r"not implemented|unsupported dtype|not support|low precision dtypes", re.IGNORECASE)


class Unchecked(Exception):
    """No sample could be checked in this precision."""


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def describe(self) -> str:
        def show(value: Any) -> str:
            shown = map_tensors(value, lambda tensor: _Text(f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"))
            return repr(shown)

        return ", ".join([*map(show, self.args), *(f"{key}={show(value)}" for key, value in self.kwargs.items())])


class _Text(str):
    __repr__ = str.__str__


def our_samples(op: OpInfo, device: str, dtype: str, seed: int) -> list[Call]:
    torch.manual_seed(seed)
    samples = op.samples(Make(device, getattr(torch, dtype)))
    return [Call(op.function, (sample.input, *sample.args), sample.kwargs) for sample in samples]


def check_op(op: OpInfo, check: str, device: str, dtype: str, *, fast: bool, seed: int = CI_SEED) -> None:
    """Raise if any sample fails. The exception's message starts with the sample."""
    calls = our_samples(op, device, dtype, seed)
    if not calls:
        raise ValueError(f"{op.name} has no samples for {device} and {dtype}, so nothing was checked.")
    if dtype in LOW_DTYPES:
        return check_low_precision(op.name, calls, check)
    checker, options = _TORCH_CHECKS[check]
    nondet_tol = op.cuda_nondet_tol if device == "cuda" else 0.0
    for index, call in enumerate(calls):
        with _naming(op.name, index, call):
            checker(*_bind(call), fast_mode=fast, nondet_tol=nondet_tol, check_grad_dtypes=True, **options)


def check_options(check: str) -> dict[str, Any]:
    """The order and modes of `check_grads` that include this check."""
    modes = NESTINGS[check]
    return {"order": len(modes), "modes": tuple(mode for mode in ("rev", "fwd") if mode in modes)}


def check_low_precision(name: str, calls: Iterable[Call], check: str) -> None:
    """Samples with no kernel in this dtype, or with no derivative after rounding, are passed over."""
    from gradaudit.check import Inconclusive, check_grads

    checked, why = 0, "it has no samples"
    for index, call in enumerate(calls):
        try:
            with _naming(name, index, call):
                check_grads(*call, **check_options(check))
            checked += 1
        except Inconclusive as error:
            why = str(error)
        except (RuntimeError, TypeError) as error:
            if not NO_KERNEL.search(why := str(error)):
                raise
    if not checked:
        raise Unchecked(why.partition("\n")[0])


def tensors(value: object) -> Iterator[torch.Tensor]:
    """However nested, and in torch's named tuples too."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors(item)


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, change) for item in value)
    if type(value) is dict:
        return {key: map_tensors(item, change) for key, item in value.items()}
    return value


@contextmanager
def _naming(name: str, index: int, call: Call) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        error.args = (f"sample {index}, {name}({call.describe()}): {error}",)
        raise


def _bind(call: Call) -> tuple[Callable[..., Any], tuple[torch.Tensor, ...]]:
    """The call as a function of its differentiable tensors alone, wherever in the sample they are."""
    arguments = (call.args, call.kwargs)
    found: dict[int, torch.Tensor] = {}
    map_tensors(arguments, lambda tensor: tensor.requires_grad and found.setdefault(id(tensor), tensor))

    def function(*inputs: torch.Tensor) -> Any:
        given = dict(zip(found, inputs, strict=True))
        args, kwargs = map_tensors(arguments, lambda tensor: given.get(id(tensor), tensor))
        return call.function(*args, **kwargs)

    return function, tuple(found.values())
