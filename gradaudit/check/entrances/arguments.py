"""What `gradcheck` takes as inputs and outputs, and what it refuses."""

import warnings
from typing import Any

import torch
from torch import Tensor

from gradaudit.check.differences.passes import Tensors
from gradaudit.check.differences.sparse import is_sparse, stored_values
from gradaudit.tensors.binding import requires_grad
from gradaudit.tensors.trees import leaves


def differentiable(arguments: tuple[Any, ...], *, reverse: bool) -> list[Tensor]:
    """Lists the arguments that require grad."""
    tensors = []
    for place, value in enumerate(arguments):
        if requires_grad(value):
            tensors.append(value)
            if value.dtype not in (torch.float64, torch.complex128):
                warnings.warn(
                    f"Input #{place} requires gradient and is not a double precision tensor, so the "
                    "default step and tolerances will probably fail it. check_grads suits them to the dtype.",
                    stacklevel=3,
                )
            memory = stored_values(value) if is_sparse(value) else value
            if not value.is_mkldnn and 0 in memory.stride() and _is_expanded(memory):
                raise RuntimeError(
                    f"Input {place} has a dimension with stride 0, so its elements cannot move singly. "
                    "Call .contiguous() on it, or use check_grads."
                )
        elif reverse and isinstance(value, list | tuple) and any(map(requires_grad, leaves(value))):
            raise ValueError(
                f"Input {place} holds tensors that require grad, where gradcheck cannot reach them. "
                "Pass them as inputs of their own, or use check_grads."
            )
    if not tensors:
        raise ValueError("gradcheck needs at least one input tensor to require gradient, and none does.")
    return tensors


def _is_expanded(tensor: Tensor) -> bool:
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def outputs_of(result: Any) -> Tensors:
    outputs = as_tuple(result)
    for place, output in enumerate(outputs):
        if not isinstance(output, Tensor):
            raise TypeError(f"Output {place} of func is a {type(output).__name__}. Return tensors, or use check_grads.")
    return outputs


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)
