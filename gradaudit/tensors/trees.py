"""Walks nested arguments, with torch's pytree. That module is private, and nothing else of ours names it."""

from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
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
    return [leaf for _, leaf in named_results(result, "") if isinstance(leaf, Tensor)]


def named_results(result: Any, name: str) -> list[tuple[str, Any]]:
    """Gives each leaf of a result with its path, also within dataclasses and subclasses of containers."""
    if isinstance(result, Tensor):
        return [(name, result)]
    found = []
    for path, leaf in zip(paths(result), leaves(result), strict=True):
        if is_dataclass(leaf) and not isinstance(leaf, type):
            for field in fields(leaf):
                found += named_results(getattr(leaf, field.name, None), f"{name}{path}.{field.name}")
        elif isinstance(leaf, dict | list | tuple) and not _is_size(leaf):
            found += named_results(dict(leaf) if isinstance(leaf, dict) else list(leaf), name + path)
        else:
            found.append((name + path, leaf))
    return found


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    return _pytree.tree_map(change, tree, is_leaf=_is_size)


def map_tensors(tree: Any, change: Callable[[Tensor], Any]) -> Any:
    return map_leaves(tree, lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf)


def _is_size(value: Any) -> bool:
    """Whether it is a `torch.Size`, which pytree would rebuild as a plain tuple."""
    return type(value) is Size
