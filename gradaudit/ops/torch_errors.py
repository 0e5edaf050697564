"""Causes that torch tells only in words. They are read here, once, and have a name from then on."""

import re

import torch

_NO_KERNEL = re.compile(r"not implemented|unsupported dtype|not support|low precision dtypes", re.IGNORECASE)
_NO_DERIVATIVE = re.compile(
    r"not (yet |currently )?(implemented|support)|unsupported|only support|ill-defined|not differentiable"
    r"|differentiate twice|out of memory",
    re.IGNORECASE,
)
_NO_MEMORY = re.compile(
    r"can't allocate memory|(CUDA|HIP)( error:)? out of memory|_ALLOC_FAILED|_ALLOCATION_FAILED|bad_alloc"
)
_OUT_OF_RANGE = re.compile("index|bound|range|between", re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_NO_MEMORY.search(str(error)))


def lacks_kernel(error: BaseException) -> bool:
    """Whether the op has no kernel for this dtype."""
    return isinstance(error, RuntimeError | TypeError) and bool(_NO_KERNEL.search(str(error)))


def lacks_device(error: BaseException) -> bool:
    """Whether the op refuses a device, though its OpInfo claims it."""
    return "only supported on" in str(error)


def lacks_derivative(error: BaseException) -> bool:
    """Whether the derivative is not offered, or cannot be had here. That is not the same as wrong."""
    if isinstance(error, NotImplementedError | torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        return True
    return is_out_of_memory(error) or bool(_NO_DERIVATIVE.search(str(error)))


def would_assert_on_gpu(error: BaseException) -> bool:
    """Whether a GPU would refuse the same arguments with an assertion, which costs the process its device."""
    return isinstance(error, IndexError) or bool(_OUT_OF_RANGE.search(str(error)))
