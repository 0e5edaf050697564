"""Stands around the calls of custom Functions. It relies on how each release of torch implements `apply`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, cast
from unittest.mock import patch

from torch import Tensor
from torch.autograd.function import Function, _SingleLevelFunction
from torch.utils.checkpoint import CheckpointFunction

_APPLY_IS_PYTHON = isinstance(vars(Function)["apply"], classmethod)

Wrap = Callable[[type, tuple[Any, ...], Callable[[], Any]], Any]  # is given a Function, its arguments and the call


def plain_apply() -> Callable[..., Any]:
    """Gives today's `Function.apply`, as a function of the class and the arguments. From torch 2.14 it is C++."""
    found = vars(Function)["apply"]
    return cast(Callable[..., Any], getattr(found, "__func__", found))


def wrapping_functions(wrap: Wrap) -> AbstractContextManager[object]:
    """Hands each call of a custom Function to `wrap`, even one through an `apply` that was looked up earlier."""
    if not _APPLY_IS_PYTHON:
        return _wrapping_without_python(wrap)

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        return wrap(function, args, lambda: cast(Any, super(_SingleLevelFunction, function)).apply(*args, **kwargs))

    return patch.object(_SingleLevelFunction, "apply", classmethod(apply), create=True)  # which each call asks


@contextmanager
def _wrapping_without_python(wrap: Wrap) -> Iterator[None]:
    """A C++ `apply` that was looked up earlier shows itself only by calling the forward, so that is wrapped too."""
    original = plain_apply()
    applied: list[type] = []  # the Functions whose calls `wrap` is already around

    def apply(function: type, *args: Any, **kwargs: Any) -> Any:
        def call() -> Any:
            applied.append(function)
            try:
                return original(function, *args, **kwargs)
            finally:
                applied.pop()

        return wrap(function, args, call)

    def wrapped(function: Any) -> Any:
        plain = function.forward

        def call(*args: Any, **kwargs: Any) -> Any:
            # Autograd would put an input that comes back untouched into a view, which `wrap` would never see.
            versions = {id(x): x._version for x in args if isinstance(x, Tensor)}
            result = plain(*args, **kwargs)
            parts = result if isinstance(result, tuple) else (result,)
            parts = tuple(y.view_as(y) if id(y) in versions and versions[id(y)] == y._version else y for y in parts)
            return parts if isinstance(result, tuple) else parts[0]

        @wraps(plain)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if function in applied:
                return plain(*args, **kwargs)
            return wrap(function, args, partial(call, *args, **kwargs))

        return staticmethod(forward)

    functions: list[type[Function]] = [Function]
    for function in functions:
        functions += (each for each in function.__subclasses__() if each not in functions)
    forwards = {function: wrapped(function) for function in functions[1:] if function is not CheckpointFunction}
    with ExitStack() as patches:
        patches.enter_context(patch.object(Function, "apply", classmethod(apply)))
        for function, forward in forwards.items():
            patches.enter_context(patch.object(function, "forward", forward))
        yield
