"""Moves an input and puts it back.

Inputs move in place, as in torch: a function may ignore its arguments and read the same tensors elsewhere.
"""

import torch
from torch import Tensor

from gradaudit.check.differences.sparse import filled, is_sparse, memory_of, positions


class Mover:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._memory = memory_of(tensor)
        self._origin = self._memory.clone()

    def argument(self) -> Tensor:
        return self._tensor

    def shift(self, direction: Tensor, step: float) -> None:
        """Adds the move, so that the moves of inputs that share memory add up as their gradients do."""
        self._memory.add_(direction, alpha=step)

    def reset(self) -> None:
        self._memory.copy_(self._origin)


class _SparseMover(Mover):
    """Moves only the stored values. The copies of a repeated index share the move."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        self._positions = positions(tensor)
        self._copies = torch.bincount(self._positions.flatten(), minlength=1)[self._positions]

    def shift(self, direction: Tensor, step: float) -> None:
        super().shift(direction.flatten()[self._positions] / self._copies, step)


class _MkldnnMover(Mover):
    def argument(self) -> Tensor:
        return self._tensor.to_mkldnn()


def mover_for(tensor: Tensor, *, masked: bool) -> Mover:
    if is_sparse(tensor):
        return _SparseMover(tensor if masked else filled(tensor))
    return _MkldnnMover(tensor.to_dense()) if tensor.is_mkldnn else Mover(tensor)
