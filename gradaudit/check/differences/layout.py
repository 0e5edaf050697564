"""Several tensors seen as one float64 vector. A complex element takes two neighbouring coordinates."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from math import prod, sqrt

import torch
from torch import Tensor

from gradaudit.check.errors import Place

_ARM = 8  # elements of a tail, along each axis


def dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def part(vector: Tensor, span: range) -> Tensor:
    return vector[span.start : span.stop]


def restrict(vector: Tensor, span: range) -> Tensor:
    """Gives the vector, or each row of a matrix, with zeros outside the span."""
    if len(span) == vector.shape[-1]:
        return vector
    result = torch.zeros_like(vector)
    result[..., span.start : span.stop] = vector[..., span.start : span.stop]
    return result


def only(vector: Tensor, indices: Tensor) -> Tensor:
    """Gives the vector with zeros at all other indices."""
    return torch.zeros_like(vector).index_copy_(0, indices, vector[indices])


def halve(indices: Tensor, score: Callable[[Tensor], Tensor]) -> int:
    """Halves the indices down to one, following the higher score."""
    while len(indices) > 1:
        halves = indices.tensor_split(2)
        first, second = torch.stack([score(half) for half in halves]).nan_to_num(torch.inf).tolist()
        indices = halves[0] if first >= second else halves[1]
    return int(indices)


def span_of(indices: Tensor) -> range:
    """Gives the range from the first of these sorted indices to the last."""
    return range(int(indices[0]), int(indices[-1]) + 1)


def largest(values: Tensor) -> Tensor:
    """Gives the largest magnitude along the last dimension; NaN if there is one."""
    return values.abs().amax(-1)


def rms(values: Tensor) -> float:
    return float(values.norm()) / sqrt(max(len(values), 1))


def typical(sizes: Tensor) -> float:
    """Gives a size that a few huge or many zero ones do not sway."""
    sample = sizes[:: len(sizes) // 256 | 1].nan_to_num(0, 0)
    return sample.kthvalue((2 * len(sample) + 2) // 3).values.item()


@lru_cache(maxsize=256)
def _contiguous(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Gives the shape and its strides."""
    return shape, tuple(prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


class Layout:
    """Says where each tensor's coordinates lie in the vector, and converts between the two."""

    def __init__(self, tensors: Sequence[Tensor], names: Sequence[str], device: torch.device) -> None:
        self.tensors = tensors
        self.names = names
        self.device = device
        self.widths = [2 if t.is_complex() else 1 for t in tensors]
        sizes = (t.numel() * width for t, width in zip(tensors, self.widths, strict=True))
        self._edges = [0, *accumulate(sizes)]
        self.spans = list(map(range, self._edges, self._edges[1:]))
        self.size = self._edges[-1]
        self.whole = range(self.size)
        self._shapes = [_contiguous((*t.shape, 2) if t.is_complex() else tuple(t.shape)) for t in tensors]

    @cached_property
    def opens_pair(self) -> Tensor:
        """Tells for each coordinate whether it is the real part of a complex element."""
        flags = torch.zeros(self.size, dtype=torch.bool, device=self.device)
        for span, width in zip(self.spans, self.widths, strict=True):
            flags[span.start : span.stop : 2].fill_(width == 2)
        return flags

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape or self.size, dtype=torch.float64, device=self.device)

    def unit(self, coordinate: int) -> Tensor:
        vector = self.zeros()
        vector[coordinate].fill_(1)
        return vector

    def flatten(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """Makes a new vector. None stands for zeros."""
        if len(tensors) == 1 and tensors[0] is not None:
            return self.coordinates(tensors[0]).clone()
        pairs = zip(tensors, self.spans, strict=True)
        pieces = [self.zeros(len(span)) if t is None else self.coordinates(t) for t, span in pairs]
        return torch.cat(pieces) if pieces else self.zeros()

    def accumulate(self, total: Tensor, tensors: Sequence[Tensor | None]) -> None:
        for index, tensor in enumerate(tensors):
            if tensor is not None:
                self._share(total, index).add_(self._real(tensor))

    def _share(self, vector: Tensor, index: int) -> Tensor:
        """Gives a view of one tensor's coordinates in a contiguous vector, shaped as `_real` gives them."""
        shape, strides = self._shapes[index]
        if len(shape) == 1 and shape[0] == self.size:
            return vector
        return vector.as_strided(shape, strides, vector.storage_offset() + self._edges[index])

    def coordinates(self, tensor: Tensor) -> Tensor:
        """Gives those of one tensor. They may share its memory."""
        tensor = self._real(tensor)
        return tensor if tensor.dim() == 1 else tensor.flatten()

    def _real(self, tensor: Tensor) -> Tensor:
        tensor = dense(tensor.detach() if tensor.requires_grad else tensor)
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        if tensor.dtype is not torch.float64 or tensor.device != self.device:
            tensor = tensor.to(self.device).double()
        return tensor

    def piece(self, vector: Tensor, index: int, *, copy: bool = True) -> Tensor:
        """Gives one tensor's share of the vector, with that tensor's shape, dtype and device."""
        like, vector = self.tensors[index], self._share(vector, index)
        if self.widths[index] == 2:
            vector, copy = torch.view_as_complex(vector.clone()), False
        if vector.dtype is not like.dtype or like.device != self.device:
            vector, copy = vector.to(like.dtype).to(like.device), False
        return vector.clone() if copy else vector

    def split(self, vector: Tensor) -> list[Tensor]:
        return [self.piece(vector, index) for index in range(len(self.spans))]

    def rounded(self, vector: Tensor) -> Tensor:
        """Gives the nearest vector that the tensors' formats can hold."""
        return self.flatten(self.split(vector))

    def touched(self, span: range) -> list[int]:
        """Lists the tensors with a coordinate in the span."""
        if not span:
            return []
        first, last = self.owner(span.start), self.owner(span.stop - 1)
        return [first] if first == last else [i for i in range(first, last + 1) if self.spans[i]]

    def owner(self, coordinate: int) -> int:
        return bisect_right(self._edges, coordinate) - 1

    def element(self, coordinate: int) -> range:
        index = self.owner(coordinate)
        start = coordinate - (coordinate - self._edges[index]) % self.widths[index]
        return range(start, start + self.widths[index])

    def elements(self, coordinates: Tensor) -> Tensor:
        """Adds the other part of each complex element, and sorts."""
        if 2 not in self.widths:
            return coordinates.sort().values
        first = coordinates - self.opens_pair.roll(1)[coordinates].long()
        both: Tensor = torch.cat([first, first + self.opens_pair[first].long()]).unique()
        return both

    def indices(self, span: range | None = None) -> Tensor:
        """Lists the coordinates of the span, or all."""
        span = self.whole if span is None else span
        return torch.arange(span.start, span.stop, device=self.device)

    def coordinate(self, place: Place) -> int:
        owner = self.names.index(place.name)
        strides = _contiguous(tuple(self.tensors[owner].shape))[1]
        element = sum(position * stride for position, stride in zip(place.index, strides, strict=True))
        return self.spans[owner][element * self.widths[owner] + (place.part == "imag")]

    def tails(self) -> Tensor:
        """Marks each tensor's last element, and those just before it along each axis. Half lie in any last tile."""
        marks = self.zeros()
        for index, tensor in enumerate(self.tensors):
            for axis in range(tensor.dim() if tensor.numel() else 0):
                arm = tuple(slice(-_ARM, None) if other == axis else -1 for other in range(tensor.dim()))
                self._share(marks, index)[arm] = 1
        return marks

    def place(self, coordinate: int) -> Place:
        owner = self.owner(coordinate)
        position, imaginary = divmod(coordinate - self._edges[owner], self.widths[owner])
        index: list[int] = []
        for size in reversed(self.tensors[owner].shape):
            position, last = divmod(position, size)
            index.insert(0, last)
        if self.widths[owner] == 1:
            return Place(self.names[owner], tuple(index))
        return Place(self.names[owner], tuple(index), "imag" if imaginary else "real")
