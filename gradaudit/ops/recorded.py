"""What a `recorded_ops.py` builds its samples with, beyond `make`. Files that users commit import these names."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradaudit.common.errors import require_known
from gradaudit.ops.samples import Make, declare_range, declared_range
from gradaudit.tensors.structure import PATTERNS, Pattern, Structure
from gradaudit.tensors.trees import tensors_returned
from gradaudit.tensors.widths import is_inexact

T = TypeVar("T")


def shaped(tensor: Tensor, pattern: Pattern, dim: int = -1) -> Tensor:
    """Turns random values into ones that obey the pattern. Vectors lie along `dim`."""
    require_known("pattern", [pattern], PATTERNS)
    result = Structure(pattern, dim).imposed(tensor).requires_grad_(tensor.requires_grad)
    return declare_range(result, declared_range(tensor))


def stored(make: Make, values: Any, dtype: torch.dtype | None = None, requires_grad: bool = True) -> Tensor:
    """Makes a tensor of these values, where random ones will not do."""
    tensor = torch.tensor(values, dtype=dtype or make.dtype, device=make.device)
    if not is_inexact(tensor):
        return tensor
    bounds = (tensor.real.min().item(), tensor.real.max().item()) if tensor.numel() else None
    return declare_range(tensor.requires_grad_(requires_grad), bounds)


def along(op: Callable[..., T], structures: Mapping[int, tuple[Pattern, int]]) -> Callable[..., T]:
    """Keeps the arguments at these places on their structures, however a check moves them."""

    @wraps(op)
    def kept(*args: Any, **kwargs: Any) -> T:
        moved = (Structure(*structures[i]).along(x) if i in structures else x for i, x in enumerate(args))
        return op(*moved, **kwargs)

    return kept


def outputs(op: Callable[..., Any], places: Sequence[int]) -> Callable[..., tuple[Tensor, ...]]:
    """Keeps those of the op's floating-point outputs that have a derivative. torch's checker takes nothing else."""

    @wraps(op)
    def chosen(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        found = [y for y in tensors_returned(op(*args, **kwargs)) if is_inexact(y)]
        return tuple(found[place] for place in places)

    return chosen


def rebuilt(cls: type[T], /, **attributes: Any) -> T:
    """Makes an object with these attributes, without calling its `__init__`."""
    instance = cls.__new__(cls)
    if isinstance(instance, nn.Module):
        nn.Module.__init__(instance)
    for name, value in attributes.items():
        if isinstance(instance, nn.Module) and isinstance(value, Tensor):
            setattr(instance, name, nn.Parameter(value) if value.requires_grad else nn.Buffer(value))
        elif isinstance(instance, nn.Module):
            setattr(instance, name, value)
        else:
            vars(instance)[name] = value
    return instance
