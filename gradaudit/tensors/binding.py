"""Turns a call into a function of its tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradaudit.tensors.trees import Nest, flatten


def requires_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class Binding:
    """Arguments in which the chosen tensors can be exchanged. A tensor that is given twice stays one tensor."""

    def __init__(self, leaves: Sequence[Any], nest: Nest, chosen: Callable[[Tensor], bool] = requires_grad) -> None:
        self.leaves, self._nest = leaves, nest
        self.tensors: list[Tensor] = []
        self.places: list[int] = []  # where each first stands among the leaves
        self._numbers: dict[int, int] = {}  # by place, an index into `tensors`
        known: dict[int, int] = {}
        for place, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and chosen(leaf):
                if id(leaf) not in known:
                    known[id(leaf)] = len(self.tensors)
                    self.tensors.append(leaf)
                    self.places.append(place)
                self._numbers[place] = known[id(leaf)]

    @classmethod
    def nested(cls, tree: Any, chosen: Callable[[Tensor], bool] = requires_grad) -> "Binding":
        return cls(*flatten(tree), chosen)

    def given(self, tensors: Sequence[Tensor]) -> Any:
        """Builds the arguments with these tensors in place of the chosen ones."""
        leaves = list(self.leaves)
        for place, number in self._numbers.items():
            leaves[place] = tensors[number]
        return self._nest(leaves)
