"""Walks nested arguments, with torch's pytree. That module is private, and nothing else of ours names it."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Size, Tensor
from torch.utils import _pytree

Nest = Callable[[Iterable[Any]], Any]


def flatten(tree: Any) -> tuple[list[Any], Nest]:
    """Gives the leaves of nested containers, and a function that nests other leaves the same way."""
    found, spec = _pytree.tree_flatten(tree, _is_size)
    return found, spec.unflatten


def paths(tree: Any) -> list[str]:
    """Gives the subscripts that lead to each leaf, such as `[0]['w']`."""
    return [_pytree.keystr(path) for path, _ in _pytree.tree_flatten_with_path(tree, _is_size)[0]]


def leaves(tree: Any) -> list[Any]:
    return _pytree.tree_leaves(tree, _is_size)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def tensors_returned(result: Any) -> list[Tensor]:
    """Also looks into subclasses of containers, which pytree leaves shut because it could not rebuild them."""
    found = []
    for leaf in leaves(result):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif isinstance(leaf, dict | list | tuple):
            found += tensors_returned(list(leaf.values() if isinstance(leaf, dict) else leaf))
    return found


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    return _pytree.tree_map(change, tree, is_leaf=_is_size)


def map_tensors(tree: Any, change: Callable[[Tensor], Any]) -> Any:
    return map_leaves(tree, lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf)


def _is_size(value: Any) -> bool:
    """Whether it is a `torch.Size`, which pytree would rebuild as a plain tuple."""
    return type(value) is Size
