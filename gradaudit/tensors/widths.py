"""Moves tensors between floating-point formats."""

import torch
from torch import Tensor


def in_double(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64)) if is_inexact(tensor) else tensor


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
