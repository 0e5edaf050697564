"""Staircases, such as floor and remainder. A step that passes many of their jumps takes those for a slope."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradaudit.check.causes.discrepancy import Discrepancy
from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.derivatives.reading import along
from gradaudit.check.differences.passes import Tensors
from gradaudit.check.differences.problem import Problem
from gradaudit.check.differences.secant import Secant
from gradaudit.check.errors import Explanation, Topic
from gradaudit.tensors.widths import is_inexact

_STAIRS = {"floor", "ceil", "round", "trunc", "fix", "floor_divide", "floordiv", "rfloordiv", "ifloordiv"}
_CASTS = {"to", "type", "long", "int", "short", "char", "byte"}
_SAWS = {"remainder", "fmod", "frac", "mod", "rmod", "imod"}  # a dividend, less a staircase times the divisor
_LEFT = 0.25  # of a gap: the most that may remain of one that counts as explained


def staircase(analytic: Analytic, discrepancy: Discrepancy) -> Explanation | None:
    """Whether the gap closes when each staircase is held on the tread on which it stands."""
    problem, point = analytic.problem, analytic.problem.point
    with _Treads() as given:
        point.again()
    if not given.treads:
        return None

    def held(*inputs: Tensor) -> Tensors:
        with _Treads(given.treads):
            return point.function(*inputs)

    level = Problem(replace(point, function=held), problem.options)
    line = Secant(level, discrepancy.step, problem.columns.spans[discrepancy.input])
    if not abs(along(line, analytic, discrepancy.cotangent, problem.precision.slack).gap) <= _LEFT * abs(
        discrepancy.gap
    ):
        return None
    return Explanation(
        Topic.STAIRS,
        f"The steps pass jumps of {', '.join(sorted(given.names))}, and without those the gap closes. "
        "Check in float64 away from a jump, or against a reference.",
    )


class _Treads(TorchFunctionMode):
    """Records the value of each staircase. Given an earlier call's, it keeps to those."""

    def __init__(self, held: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.treads: list[Tensor] = []
        self.names: set[str] = set()
        self._held = iter(held)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = "" if torch.compiler.is_compiling() else getattr(func, "__name__", "").strip("_")
        if name in _SAWS:
            return self._saw(func, name, args, kwargs)
        result = func(*args, **kwargs)
        is_cast = name in _CASTS and args[0].is_floating_point() and _is_whole(result)
        if is_cast or name in _STAIRS or (name and kwargs.get("rounding_mode")):
            result.detach().copy_(self._tread(name, result.detach().clone()))
        return result

    def _saw(self, func: Callable[..., Tensor], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        operands = [x.detach().double().clone() if isinstance(x, Tensor) else x for x in (*args, *kwargs.values())]
        dividend, divisor = operands[::-1] if name == "rmod" else (*operands, 1)[:2]
        result = func(*args, **kwargs)
        tread = self._tread(name, ((dividend - result.detach()) / divisor).round())
        result.detach().copy_(dividend - tread * divisor)
        return result

    def _tread(self, name: str, own: Tensor) -> Tensor:
        self.names.add(name)
        self.treads.append(own)
        return next(self._held, own)


def _is_whole(result: object) -> bool:
    return isinstance(result, Tensor) and not is_inexact(result)
