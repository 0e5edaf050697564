"""Pickles what tests pass around and `pickle` refuses: lambdas, closures, local classes, modules, ops and locks.

Only a process with the same Python and the same modules reads them.
"""

import marshal
import sys
import threading
import weakref
from contextlib import suppress
from functools import reduce
from importlib import import_module
from types import CellType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import torch

from gradaudit.watch.torch_private import MADE_WITH_A_FUNCTION, OP_TYPES

_VIEWS = ("dict_keys", "dict_values", "dict_items")
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_MADE_WITH_THE_CLASS = {"__dict__", "__weakref__", "_abc_impl", MADE_WITH_A_FUNCTION}


def is_importable(value: Any) -> bool:
    with suppress(KeyError, AttributeError):
        return reduce(getattr, value.__qualname__.split("."), sys.modules[value.__module__]) is value
    return False


def reduced(value: Any) -> Any:
    """Does the work of a pickler's `reducer_override`."""
    if isinstance(value, FunctionType):
        if "origin" in vars(value):
            return vars(value)["origin"]
        return NotImplemented if is_importable(value) else _function(value)
    if isinstance(value, type) and value.__module__ != "builtins" and not is_importable(value):
        attributes = {name: found for name, found in vars(value).items() if name not in _MADE_WITH_THE_CLASS}
        return _new_class, (type(value), value.__name__, value.__bases__), attributes, None, None, _fill_class
    if isinstance(value, OP_TYPES):
        return _op, (str(value),)
    if type(value).__name__.endswith(_VIEWS) and type(value).__module__ == "builtins":
        return list, (list(value),)
    if isinstance(value, MappingProxyType):
        return dict, (dict(value),)
    if isinstance(value, weakref.ref) and value() is not None:
        return _holder, (value(),)
    if isinstance(value, _LOCKS):
        return threading.RLock, ()
    if isinstance(value, ModuleType):
        return import_module, (value.__name__,)
    if isinstance(value, staticmethod | classmethod):
        return type(value), (value.__func__,)
    if isinstance(value, property):
        return property, (value.fget, value.fset, value.fdel)
    return NotImplemented


def _function(function: FunctionType) -> Any:
    """Leaves the closure for later, since it may hold the function itself."""
    cells = {}
    for place, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # it is empty
            cells[place] = cell.cell_contents
    made_of = marshal.dumps(function.__code__), function.__globals__["__name__"]
    state = cells, function.__defaults__, function.__kwdefaults__, vars(function)
    return _new_function, made_of, state, None, None, _fill_function


def _new_function(compiled: bytes, module: str) -> FunctionType:
    code = marshal.loads(compiled)
    return FunctionType(code, vars(import_module(module)), closure=tuple(CellType() for _ in code.co_freevars))


def _fill_function(function: FunctionType, state: Any) -> None:
    cells, function.__defaults__, function.__kwdefaults__, attributes = state
    vars(function).update(attributes)
    for place, value in cells.items():
        (function.__closure__ or ())[place].cell_contents = value


def _new_class(kind: type[type], name: str, bases: tuple[type, ...]) -> type:
    return kind(name, bases, {})


def _fill_class(cls: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(cls, name, value)


def _holder(target: Any) -> Any:
    return lambda: target


def _op(path: str) -> Any:
    return reduce(getattr, path.split("."), torch.ops)
