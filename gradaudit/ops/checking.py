"""Runs one check of one OpInfo over its samples. The scan and the generated tests both come here."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradaudit.ops.checks import CHECKS
from gradaudit.ops.dtypes import LOW_DTYPES, dtype_name
from gradaudit.ops.opinfo import OpInfo
from gradaudit.ops.samples import CI_SEED, Call, Make
from gradaudit.ops.torch_errors import lacks_kernel
from gradaudit.tensors.binding import Binding

Reference = Callable[..., Any] | None


class Unchecked(Exception):
    """No sample could be checked in this precision."""


def our_samples(op: OpInfo, device: str, dtype: str, seed: int) -> list[Call]:
    torch.manual_seed(seed)
    samples = op.samples(Make(device, getattr(torch, dtype)))
    return [Call.of(op.function, sample) for sample in samples]


def check_op(op: OpInfo, check: str, device: str, dtype: str, *, fast: bool, seed: int = CI_SEED) -> None:
    """Raises if any sample fails. The exception's message starts with the sample."""
    calls = our_samples(op, device, dtype, seed)
    if not calls:
        raise ValueError(f"{op.name} has no samples for {device} and {dtype}, so nothing was checked.")
    if dtype in LOW_DTYPES:
        check_low_precision(op.name, calls, check, op.reference)
        return
    checker, options = getattr(torch.autograd, CHECKS[check].torch_function), CHECKS[check].torch_options
    nondet_tol = op.cuda_nondet_tol if device == "cuda" else 0.0
    for index, call in enumerate(calls):
        with _naming(op.name, index, call):
            if op.reference is None and _is_in_double(call):
                checker(*_bind(call), fast_mode=fast, nondet_tol=nondet_tol, check_grad_dtypes=True, **options)
            else:
                _check_call(call, check, op.reference)


def _check_call(call: Call, check: str, reference: Reference) -> None:
    """Runs `check_grads` in the order and modes that include the check, against the op's reference if it has one."""
    from gradaudit.check import check_grads

    check_grads(call.function, call.args, call.kwargs, reference=reference, **CHECKS[check].options)


def check_low_precision(name: str, calls: Iterable[Call], check: str, reference: Reference = None) -> None:
    """Checks the samples, passing over those with no kernel in this dtype or no derivative after rounding."""
    from gradaudit.check import Inconclusive

    checked, why = 0, "it has no samples"
    for index, call in enumerate(calls):
        try:
            with _naming(name, index, call):
                _check_call(call, check, reference)
            checked += 1
        except Inconclusive as error:
            why = str(error)
        except Exception as error:
            if not lacks_kernel(error):
                raise
            why = str(error)
    if not checked:
        raise Unchecked(why.partition("\n")[0])


@contextmanager
def _naming(name: str, index: int, call: Call) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        error.args = (f"sample {index}, {name}({call.describe()}): {error}",)
        raise


def _is_in_double(call: Call) -> bool:
    """Whether torch's checker can judge it. A sample may name a dtype of its own, for a kernel that has no other."""
    return all(dtype_name(x.dtype) not in LOW_DTYPES for x in Binding.nested((call.args, call.kwargs)).tensors)


def _bind(call: Call) -> tuple[Callable[..., Any], tuple[torch.Tensor, ...]]:
    """Gives a function and its inputs, as torch's checker takes them."""
    binding = Binding.nested((call.args, call.kwargs))

    def function(*inputs: torch.Tensor) -> Any:
        args, kwargs = binding.given(inputs)
        return call.function(*args, **kwargs)

    return function, tuple(binding.tensors)
