"""Copies tensors with their strides, on which kernels branch."""

from enum import Enum

import torch
from torch import Tensor

_MOST_PLACES_EACH = 16  # the copy of a view into a far larger tensor loses its gaps
_SPARE_PLACES = 4096
_MARGIN = 64  # places before and after an arranged tensor; it keeps the alignment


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


class Arrangement(Enum):
    """A way for a tensor to lie in memory, as the ops after a kernel may leave its cotangent."""

    CONTIGUOUS = "contiguous"
    EXPANDED = "expanded, as after a sum"  # only for rows of equal values
    PERMUTED = "permuted, as after a transpose"
    SLICED = "a slice of wider rows, as after a cat"
    SPACED = "spaced out, as after a stack"


def arranged(values: Tensor, arrangement: Arrangement) -> Tensor:
    """Copies the values into a view amid other numbers. A kernel that ignores strides reads those, and cannot crash."""
    shape, count = values.shape, values.numel()
    if arrangement is Arrangement.CONTIGUOUS or count < 2:
        return values.clone(memory_format=torch.contiguous_format)
    memory = values.new_empty(2 * count + 2 * _MARGIN)
    memory[::2], memory[1::2] = -3, 5
    inside = memory[_MARGIN : _MARGIN + 2 * count]
    if arrangement is Arrangement.EXPANDED:
        corner = values[(slice(1),) * len(shape)]
        kept = corner if bool((values == corner).all()) else values[..., :1]
        return inside[: kept.numel()].view(kept.shape).copy_(kept).expand(shape)
    if arrangement is Arrangement.SPACED or max(shape) == count:
        return inside[::2].view(shape).copy_(values)
    if arrangement is Arrangement.SLICED:
        return inside.view(*shape[:-1], 2 * shape[-1])[..., : shape[-1]].copy_(values)
    # The second of several long axes goes last, as in channels_last; of two, the first.
    long = [axis for axis, size in enumerate(shape) if size > 1]
    axis = 1 if 1 in long[:-1] else long[-2]
    return inside[:count].view(values.movedim(axis, -1).shape).movedim(-1, axis).copy_(values)
