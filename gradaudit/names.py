"""The names of checks, devices and dtypes, and the error for input that a user can correct."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches
from typing import Literal

PLAIN_CHECKS = ("grad", "gradgrad", "forward_ad", "fwgrad_bwgrad")
CHECKS = (*PLAIN_CHECKS, "inplace_grad", "inplace_gradgrad", "inplace_forward_ad")
DEVICES = ("cpu", "cuda")
DOUBLE_DTYPES = ("float64", "complex128")
# Each low precision, with the double precision that stands for it in declarations.
LOW_DTYPES = {"float32": "float64", "complex64": "complex128", "bfloat16": "float64", "float16": "float64"}
DTYPES = (*DOUBLE_DTYPES, *LOW_DTYPES)

# The modes of each derivative, in the order applied. Of several faults, the fuzzer reports the earliest.
NESTINGS: dict[str, tuple[Literal["rev", "fwd"], ...]] = {
    "grad": ("rev",),
    "gradgrad": ("rev", "rev"),
    "forward_ad": ("fwd",),
    "fwgrad_bwgrad": ("rev", "fwd"),
    "fwgrad_fwgrad": ("fwd", "fwd"),
    "bwgrad_fwgrad": ("fwd", "rev"),
}

# The class and method that run each check in PyTorch's own suite.
TORCH_TESTS = {
    "grad": ("TestBwdGradients", "test_fn_grad"),
    "gradgrad": ("TestBwdGradients", "test_fn_gradgrad"),
    "inplace_grad": ("TestBwdGradients", "test_inplace_grad"),
    "inplace_gradgrad": ("TestBwdGradients", "test_inplace_gradgrad"),
    "forward_ad": ("TestFwdGradients", "test_forward_mode_AD"),
    "fwgrad_bwgrad": ("TestFwdGradients", "test_fn_fwgrad_bwgrad"),
    "inplace_forward_ad": ("TestFwdGradients", "test_inplace_forward_mode_AD"),
}


class InputError(ValueError):
    """Bad usage or input. The message names the cause and what to do; it needs no traceback."""


def unknown(kind: str, name: object, known: Collection[str]) -> InputError:
    """The error for a mistyped name, with the likeliest corrections."""
    if close := get_close_matches(str(name), known, n=3):
        hint = f" Did you mean {' or '.join(close)}?"
    else:
        hint = f" Choose from {', '.join(known)}." if 0 < len(known) <= 12 else ""
    return InputError(f"Unknown {kind} {name!r}.{hint}")


def require_known(kind: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise unknown(kind, name, known)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def summarize(names: Sequence[str], most: int = 2) -> str:
    """`a, b and 5 more`."""
    if len(names) <= most + 1:
        return ", ".join(names)
    return f"{', '.join(names[:most])} and {len(names) - most} more"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
