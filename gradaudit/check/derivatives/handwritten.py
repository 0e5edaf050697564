"""Only a hand-written derivative skips, clips or thresholds its weights. This notices one, and says where to look.

Random weights are nowhere zero, so they hide a rule that skips a block which looks empty.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradaudit.check.differences.layout import Layout
from gradaudit.check.torch_private import graph_nodes, is_native

_LONGEST_WALK = 128  # elements, over all tensors
_READS = {"item", "tolist", "__bool__", "__float__", "is_nonzero", "equal", "allclose"}  # values, and not metadata


def in_graph(outputs: Iterable[Tensor]) -> bool:
    """Whether a custom Function, in Python or C++, stands behind the outputs."""
    return not all(map(is_native, graph_nodes(outputs)))


class Watch(TorchFunctionMode):
    """Sees the Python code in a backward pass, hooks included, and keeps what it could branch on."""

    def __init__(self) -> None:
        super().__init__()
        self.saw_python = False
        self.readings: list[Tensor | float] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            self.saw_python = True
            for value in result if isinstance(result, tuple) else (result,):
                if (type(value) in (bool, float) and func.__name__ in _READS) or _is_discrete(value):
                    self.readings.append(value)
        return result

    @property
    def tests(self) -> list[float]:
        """Lists the single values that were read, as a loop's condition reads one each time round."""
        return [reading for reading in self.readings if not isinstance(reading, Tensor)]

    def read_the_same(self, other: "Watch") -> bool:
        return len(self.readings) == len(other.readings) and all(map(_equal, self.readings, other.readings))


def _is_discrete(value: object) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and value.dtype in (torch.bool, torch.int64)


def _equal(a: Tensor | float, b: Tensor | float) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.device == b.device and torch.equal(a, b)
    return type(a) is type(b) and bool(a == b)


def corners(layout: Layout, live: Tensor | None = None) -> list[int]:
    """Picks each tensor's first and last element, and the last of its first tile along every axis and in memory.

    The tile is the largest that is a power of two, so its last element ends a tile of each smaller such size too.
    One that is not `live` would show nothing, so the nearest live ones along each axis stand in for it.
    """
    found = []
    for tensor, span, width in zip(layout.tensors, layout.spans, layout.widths, strict=True):
        if not span:
            continue
        shape = tuple(tensor.shape)
        places = {0, tensor.numel() - 1, _tile_end(tensor.numel()), _flat([_tile_end(size) for size in shape], shape)}
        if live is not None:
            alive = live[span.start : span.stop].view(-1, width).any(1)
            dead = [place for place, lives in zip(places, alive[list(places)].tolist(), strict=True) if not lives]
            places.update(near for place in dead for near in _nearest(alive, place, shape))
        found += [span[place * width] for place in places]
    return found


def walk(layout: Layout) -> list[int]:
    """Picks every element if they are few, and otherwise some that meet each index of each axis, from the end."""
    found = []
    share = max(8, _LONGEST_WALK // len(layout.spans))
    for tensor, span, width in zip(layout.tensors, layout.spans, layout.widths, strict=True):
        shape = tuple(tensor.shape)
        places: Sequence[int] = range(tensor.numel())
        if len(places) > share:
            places = [_flat([(-1 - k) % size for size in shape], shape) for k in range(min(max(shape), share))]
        found += [span[place * width] for place in places]
    return found


def _tile_end(size: int) -> int:
    return (1 << size.bit_length() - 1) - 1


def _flat(index: Sequence[int], shape: Sequence[int]) -> int:
    place = 0
    for position, size in zip(index, shape, strict=True):
        place = place * size + position
    return place


def _nearest(alive: Tensor, place: int, shape: tuple[int, ...]) -> list[int]:
    (places,) = alive.nonzero().T
    if not len(places) or not shape:
        return []
    centre = torch.unravel_index(places.new_tensor(place), shape)
    offsets = torch.stack([(a - b).abs() for a, b in zip(torch.unravel_index(places, shape), centre, strict=True)])
    return list(map(int, places[(offsets * sum(shape) + offsets.sum(0)).argmin(1)]))
