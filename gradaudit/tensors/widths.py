"""Moves tensors between floating-point formats."""

import torch
from torch import Tensor


def in_double(tensor: Tensor) -> Tensor:
    """Widens it to float64 or complex128. Whole numbers stay as they are."""
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def is_inexact(value: object) -> bool:
    """Whether it is a floating-point or complex tensor."""
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
