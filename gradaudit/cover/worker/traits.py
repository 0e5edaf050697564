"""Describes a call by what a backward may branch on."""

from collections.abc import Hashable, Iterator
from enum import Enum
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradaudit.cover.worker.settings import CallSettings
from gradaudit.tensors.binding import requires_grad

SMALL = 4096  # numbers in a call
TRIVIAL = 2  # numbers in a tensor, at which most formulas coincide
_MOST_NUMBERS, _MOST_CHOICES = 8, 16  # values of one argument that count
_MOST_ITEMS = 8  # of a container that are looked at


class Trait(NamedTuple):
    name: str
    value: Hashable
    most: int = 4  # values of it that count as new


def options(arguments: dict[str, Any]) -> Iterator[Trait]:
    yield Trait("settings", CallSettings.now())
    for name, value in arguments.items():
        found = summary(value)
        yield Trait(f"argument {name}", found, _MOST_NUMBERS if isinstance(found, int | float) else _MOST_CHOICES)


def sizes(tensors: dict[str, Tensor]) -> Iterator[Trait]:
    """Gives each tensor's order of size, and whether it extends along several axes."""
    for name, tensor in tensors.items():
        axes = 0 if tensor.is_nested else sum(size > 1 for size in tensor.shape)
        yield Trait(f"size of {name}", (_order(tensor.numel()), axes > 1), _MOST_CHOICES)


def switches(arguments: dict[str, Any]) -> Iterator[Trait]:
    values = arguments.values()
    yield Trait("differentiated", tuple(requires_grad(value) and torch.is_grad_enabled() for value in values))
    yield Trait("flags", tuple(value for value in values if isinstance(value, bool)))


def geometry(arguments: dict[str, Any], size: int) -> Iterator[Trait]:
    tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
    yield Trait("size", _order(size))
    yield Trait("shapes", tuple(tuple(tensor.shape) for tensor in tensors if not tensor.is_nested))
    yield Trait(f"at rank {min(tensors[0].ndim, 2) if tensors else 0}", tuple(map(summary, arguments.values())))


def _order(size: int) -> int:
    return (size > TRIVIAL) + (size > 16) + (size > SMALL)


def outline(value: Any) -> Hashable:
    """Gives what an argument's traits are made of, which is cheaper than they are."""
    if isinstance(value, Tensor):
        return summary(value), value.is_nested or value.shape, value.requires_grad
    return glance(value, exact=True)


def glance(value: Any, exact: bool) -> Hashable:
    """Describes an argument roughly, and far faster."""
    if isinstance(value, Tensor):
        return value.ndim, value.requires_grad, exact and (value.numel() - 1).bit_length()
    if type(value) in (int, float):
        return exact and (value, value < 0)  # -1 and -2 have one hash
    if type(value) in (list, tuple) and value and isinstance(value[0], Tensor):
        return summary(value), glance(value[0], exact)
    return summary(value)


def summary(value: Any, depth: int = 2) -> Hashable:
    if isinstance(value, Tensor):
        if value.is_cpu and not value.ndim and not value.requires_grad:  # an option, in all but its type
            return value.item()
        return value.ndim, value.is_complex(), value.layout is torch.strided and value.is_contiguous()
    if isinstance(value, str):
        return value[:100]
    if isinstance(value, int | float | Enum | torch.dtype | None):
        return value
    if depth and isinstance(value, tuple | list | dict):
        items = islice(value.items() if isinstance(value, dict) else value, _MOST_ITEMS)
        return tuple([summary(item, depth - 1) for item in items])
    return type(value).__name__, getattr(value, "training", None) is True
