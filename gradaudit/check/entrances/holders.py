"""Finds the tensors that modules, dataclasses and other objects hold, and puts others in their place for a while."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module

from gradaudit.check.torch_private import MODULE_FIELDS, module_tables
from gradaudit.tensors import trees

_DEEPEST = 4  # objects within objects, modules, dataclasses and partials apart
_LONGEST = 4096  # items: a longer container in an object is data, not parameters
_BOUND = ("func", "args", "keywords")  # what a `partial` holds


@dataclass(frozen=True)
class Holding:
    """An attribute that holds tensors, perhaps in containers."""

    put: Callable[[Any], None]
    value: Any
    names: Mapping[int, str]  # of the tensors to exchange, by their place among the leaves
    leaves: Sequence[Any]
    nest: trees.Nest

    def named(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.leaves[place]) for place, name in self.names.items())

    def given(self, others: Mapping[int, Tensor]) -> Any:
        """Builds the value with other tensors, which are given by the identity of those that they replace."""
        return self.nest([others[id(leaf)] if place in self.names else leaf for place, leaf in enumerate(self.leaves)])


@contextmanager
def exchanged(holdings: Sequence[Holding], values: Sequence[Any]) -> Iterator[None]:
    try:
        for holding, value in zip(holdings, values, strict=True):
            holding.put(value)
        yield
    finally:
        for holding in holdings:
            holding.put(holding.value)


def owner_of(fn: object) -> object:
    """Gives the object behind a callable: itself, or what a method is bound to, through any wrappers."""
    if isinstance(fn, Module):
        return fn
    if isinstance(fn, partial):
        return owner_of(fn.func)
    if inspect.ismethod(fn):
        return fn.__self__
    return owner_of(fn.__wrapped__) if inspect.isfunction(fn) and hasattr(fn, "__wrapped__") else fn


def holdings_in(roots: Iterable[tuple[str, object]]) -> list[Holding]:
    """Lists the holdings of these named objects and of all that they hold."""
    seen: set[int] = set()
    return [holding for name, root in roots for holding in _holdings(root, name, seen, _DEEPEST)]


def names_around(fn: Callable[..., Any]) -> dict[int, str]:
    """Names, by their identity, the tensors that a function could reach through its closure and its globals."""
    owner = owner_of(fn)
    variables: dict[str, Any] = {"self": getattr(fn, "__self__", None)}
    if isinstance(fn, partial):
        variables |= {"fn.args": fn.args, **fn.keywords}
        fn = fn.func
    with suppress(TypeError, ValueError):  # it is not written in Python, or a cell is empty
        found = inspect.getclosurevars(inspect.unwrap(owner.forward if isinstance(owner, Module) else fn))
        variables |= {**found.globals, **found.nonlocals}
    leaves = [pair for name, value in variables.items() for pair in _named_leaves(value, name)]
    held = [pair for holding in holdings_in(leaves) for pair in holding.named()]
    return {id(leaf): name for name, leaf in reversed(leaves + held) if isinstance(leaf, Tensor)}


def _holdings(holder: object, name: str, seen: set[int], depth: int) -> Iterator[Holding]:
    if inspect.ismethod(holder):
        holder, name = holder.__self__, f"{name}.__self__"
    declared = isinstance(holder, Module | partial) or is_dataclass(holder)
    if isinstance(holder, Tensor | type | ModuleType) or inspect.isroutine(holder):
        return
    if id(holder) in seen or not (declared or depth):
        return
    seen.add(id(holder))
    if isinstance(holder, Module):
        *tables, children = module_tables(holder)
        for table in tables:
            for key, tensor in table.items():
                if tensor is not None:
                    yield Holding(partial(table.__setitem__, key), tensor, {0: f"{name}.{key}"}, [tensor], _sole)
        for key, child in children.items():
            yield from _holdings(child, f"{name}.{key}", seen, depth)
    for key, value, put in _attributes(holder):
        named = _named_leaves(value, f"{name}.{key}")
        if names := {place: path for place, (path, leaf) in enumerate(named) if _is_exchanged(leaf, holder)}:
            yield Holding(put, value, names, *trees.flatten(value))
        for path, leaf in named:
            yield from _holdings(leaf, path, seen, depth if declared else depth - 1)


def _attributes(holder: object) -> Iterator[tuple[str, Any, Callable[[Any], None]]]:
    """Gives each attribute that could hold a tensor, with a setter that no `__setattr__` can refuse."""
    table = getattr(holder, "__dict__", None)
    table = table if isinstance(table, dict) else {}
    for key, value in list(table.items()):
        if not (isinstance(value, int | float | str | None) or (key in MODULE_FIELDS and isinstance(holder, Module))):
            yield key, value, partial(table.__setitem__, key)
    if is_dataclass(holder):
        for field in fields(holder):
            if field.name not in table and hasattr(holder, field.name):
                yield field.name, getattr(holder, field.name), partial(object.__setattr__, holder, field.name)
    if isinstance(holder, partial):
        for key in _BOUND:
            yield key, getattr(holder, key), partial(_rebind, holder, key)


def _rebind(bound: Any, key: str, value: Any) -> None:
    """Sets a read-only field of a `partial`, as unpickling does."""
    bound.__setstate__((*(value if name == key else getattr(bound, name) for name in _BOUND), vars(bound)))


def _named_leaves(value: Any, name: str) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple | dict) and len(value) > _LONGEST:
        return []
    try:
        return [(name + path, leaf) for path, leaf in zip(trees.paths(value), trees.leaves(value), strict=True)]
    except (RecursionError, ValueError):  # a container that holds itself, or one whose items have no keys
        return []


def _is_exchanged(leaf: Any, holder: object) -> bool:
    """Whether a copy takes its place.

    A dataclass or a partial is like any container. Of other objects, constants and a module's results stay.
    """
    if not isinstance(leaf, Tensor):
        return False
    if isinstance(holder, Module):
        return leaf.requires_grad and leaf.is_leaf
    return leaf.requires_grad or is_dataclass(holder) or isinstance(holder, partial)


def _sole(leaves: Iterable[Any]) -> Any:
    (leaf,) = leaves
    return leaf
