"""Guesses, without running it, whether a test may call a gradient checker.

It follows the names in the test's code through wrappers, base classes and fixtures. It errs towards yes:
the run confirms.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import pytest

from gradaudit.targets.suite.items import parameters
from gradaudit.targets.suite.pytest_internals import fixture_functions

_CHECKER = re.compile(r"grad_?check|check_grads|GradAndGradgradChecks|_check_helper", re.IGNORECASE)
_FOREIGN = {*sys.stdlib_module_names, "torch", "numpy", "scipy", "pytest", "_pytest", "hypothesis", "sympy"} - {"test"}


class Reach:
    def __init__(self, is_goal: Callable[[FunctionType], bool] | None = None) -> None:
        """Without `is_goal`, looks for a gradient checker."""
        self._is_goal = is_goal or _is_checker
        self._barren: dict[tuple[int, type | None], object] = {}  # holds each value, so its id is not reused
        self._fruitful: dict[tuple[int, type | None], object] = {}

    def from_test(self, item: pytest.Item) -> bool:
        if isinstance(item, pytest.DoctestItem):
            return self._is_goal is _is_checker and any(_CHECKER.search(each.source) for each in item.dtest.examples)
        if not isinstance(item, pytest.Function):
            return False
        used = [*fixture_functions(item), *filter(callable, parameters(item).values())]
        return self.from_value(item.function, item.cls) or any(map(self.from_value, used))

    def from_value(self, value: object, cls: type | None = None) -> bool:
        """Whether the value may lead to the goal. Attributes of `self` are looked up in `cls`."""
        seen: dict[tuple[int, type | None], object] = {}
        pending = [(value, cls)]
        while pending:
            current, owner = pending.pop()
            key = id(current), owner
            if key in seen or key in self._barren:
                continue
            seen[key] = current
            if key in self._fruitful or (type(current) is FunctionType and self._is_goal(current)):
                self._fruitful[id(value), cls] = value
                return True
            pending += _leads(current, owner)
        self._barren |= seen
        return False


def _is_checker(value: FunctionType) -> bool:
    if _CHECKER.search(value.__name__) and not value.__name__.startswith("test"):  # a test's name proves nothing
        return True
    # A local import, or a method of an object that we cannot see, shows only among the names in the code.
    return not _is_foreign(value) and any(map(_CHECKER.search, _names(value.__code__)))


def _is_foreign(value: object) -> bool:
    module = value.__globals__.get("__name__") if type(value) is FunctionType else getattr(value, "__module__", "")
    return str(module).partition(".")[0] in _FOREIGN


def _leads(value: Any, cls: type | None) -> Iterator[tuple[object, type | None]]:
    kind = type(value)  # isinstance would ask a lazy proxy for its class, and so load it
    if kind in (MethodType, staticmethod, classmethod):
        yield value.__func__, cls
    elif kind is property:
        yield value.fget, cls
    elif kind is partial:
        yield from ((part, cls) for part in (value.func, *value.args, *value.keywords.values()))
    elif kind in (list, tuple, dict):
        yield from ((item, None) for item in (value.values() if kind is dict else value) if callable(item))
    elif type(value) is FunctionType:
        yield from _function_leads(value, cls)
    elif issubclass(kind, type):
        for base in value.__mro__:
            if not _is_foreign(base):
                yield from ((member, None) for name, member in vars(base).items() if not name.startswith("test"))
    elif not _is_foreign(kind):
        yield kind, None


def _function_leads(function: FunctionType, cls: type | None) -> Iterator[tuple[object, type | None]]:
    yield vars(function).get("__wrapped__"), cls
    yield vars(function).get("hypothesis") and vars(function)["hypothesis"].inner_test, cls
    for cell in function.__closure__ or ():
        try:
            if not inspect.isclass(cell.cell_contents):  # `super()` puts the whole class here
                yield cell.cell_contents, cls
        except ValueError:  # an empty cell
            continue
    if _is_foreign(function):
        return
    yield from ((default, None) for default in function.__defaults__ or ())
    names = _names(function.__code__)
    spaces, visited = [function.__globals__], set()
    spaces += [
        vars(sys.modules[name]) for name in names if type(sys.modules.get(name)) is ModuleType and name not in _FOREIGN
    ]
    for space in spaces:
        for name in names:
            value = space.get(name)
            if type(value) is not ModuleType:
                yield value, None
            elif value.__name__.partition(".")[0] not in _FOREIGN and value not in visited:
                visited.add(value)
                spaces.append(vars(value))
    for base in cls.__mro__ if cls else ():
        yield from ((vars(base)[name], cls) for name in names if name in vars(base))


@cache
def _names(code: CodeType) -> frozenset[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*inner)
