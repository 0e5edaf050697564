"""The names of an op's arguments."""

import inspect
from collections.abc import Callable
from keyword import iskeyword
from typing import Any

import torch

from gradaudit.tensors.torch_private import schema_of

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Lists the parameters, as far as the function tells them. Those of `Function.apply` are its forward's."""
    function, skipped = inspect.unwrap(function, stop=inspect.ismethod), 0
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        function, skipped = owner.forward, int(owner.setup_context is torch.autograd.Function.setup_context)
    elif (schema := schema_of(function)) is not None:
        kinds = {False: inspect.Parameter.POSITIONAL_OR_KEYWORD, True: inspect.Parameter.KEYWORD_ONLY}
        return [inspect.Parameter(_as_python(a.name), kinds[a.kwarg_only]) for a in schema.arguments]
    try:
        found = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # written in C++
        return []
    return found[skipped:] if found and found[0].kind in _POSITIONAL else found


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    """Names the first `count` positional arguments. Those of `*args` are `args[0]` and so on."""
    found = parameters(function)
    names = [parameter.name for parameter in found if parameter.kind in _POSITIONAL][:count]
    rest = next((p.name for p in found if p.kind is inspect.Parameter.VAR_POSITIONAL), "args")
    return names + [f"{rest}[{place}]" for place in range(count - len(names))]


def _as_python(name: str) -> str:
    return f"{name}_" if iskeyword(name) else name
