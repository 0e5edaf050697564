"""Copies tensors with their strides, on which kernels branch."""

import torch
from torch import Tensor

_MOST_PLACES_EACH = 16  # the copy of a view into a far larger tensor loses its gaps
_SPARE_PLACES = 4096


def is_plain(tensor: Tensor) -> bool:
    """Whether sizes, strides and values say all there is to say about it."""
    special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not special


def extent(tensor: Tensor) -> int | None:
    """Counts the places in memory that a tensor spans. None if elements may share one, as after `expand`."""
    places = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < places:
            return None
        places += stride * (size - 1)
    return places


def copy_with_strides(values: Tensor, like: Tensor | None = None) -> Tensor:
    """Copies the values into the strides of `like`, or their own, but gives each element its own memory."""
    if like is None:
        if values.layout is not torch.strided or values.is_contiguous():
            return values.clone()
        like = values
    places = extent(like)
    if places is None:
        return values.clone(memory_format=torch.contiguous_format)
    if like is values and not like.numel() < places <= _MOST_PLACES_EACH * like.numel() + _SPARE_PLACES:
        return values.clone()
    return values.new_empty_strided(like.shape, like.stride()).copy_(values)
