"""Finds the custom backward or the detach that is to blame, where it stands in the function.

A right backward keeps `cotangent @ change` the same from its outputs to its inputs. So what each one adds to that
number is its share of the gap, and one backward and two forward passes measure all the shares.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradaudit.check import torch_private
from gradaudit.check.causes.discrepancy import Discrepancy
from gradaudit.check.causes.places import calling_line, line_of
from gradaudit.check.differences.layout import dense
from gradaudit.check.differences.problem import Problem
from gradaudit.check.errors import Explanation, Topic
from gradaudit.check.function_calls import wrapping_functions
from gradaudit.tensors.trees import tensors_in
from gradaudit.tensors.widths import is_inexact

_NEAR = 0.3  # of the gap: what the shares that are named may leave of it
_MOST_NAMED = 3


@dataclass
class _TapedCall:
    """One call of a custom Function, or of an op that gives a result without a graph."""

    culprit: Explanation
    line: str | None
    inputs: list[Tensor]  # copies of their values
    outputs: list[Tensor] = field(default_factory=list)
    results: Sequence[Tensor] = ()  # the outputs themselves


class _Taping(TorchFunctionMode):
    """Records the calls of custom Functions.

    With `lift`, also each result that was cut off: it gets a graph of its own, so that its cotangent can be seen.
    """

    def __init__(self, lift: bool) -> None:
        super().__init__()
        self.calls: list[_TapedCall] = []
        self._lift, self._inside = lift, False

    @contextmanager
    def recording(self) -> Iterator[None]:
        with (
            torch_private.uncompiled(),
            wrapping_functions(self._apply),
            self if self._lift else nullcontext(),
        ):
            yield

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._inside or type(result) is not Tensor or result.requires_grad or not is_inexact(result):
            return result
        given = tensors_in((args, kwargs))
        if not any(tensor.requires_grad for tensor in given) or any(result is tensor for tensor in given):
            return result
        if (line := calling_line()) is None:
            return result
        how = "detach" if torch.is_grad_enabled() else "no_grad block, like a detach,"
        with torch.enable_grad():
            lifted = result.clone().requires_grad_().clone()
        culprit = Explanation(
            Topic.DETACH, f"The {how} at {line} is to blame: it cuts off a value that moves with the input"
        )
        self.calls.append(_TapedCall(culprit, line=None, inputs=[], outputs=[result.clone()], results=[lifted]))
        return lifted

    def _apply(self, function: type, args: tuple[Any, ...], apply: Callable[[], Any]) -> Any:
        if self._inside:
            return apply()
        if (body := torch_private.checkpointed(function, args)) is not None:
            return body()
        self._inside = True
        try:
            backward = torch_private.written_backward(function)
            text = f"The backward of {torch_private.name_of(function)} is to blame, at {line_of(backward)}"
            call = _TapedCall(Explanation(Topic.BACKWARD, text), calling_line(), _copies(args))
            result = apply()
            returned = result if isinstance(result, tuple) else (result,)
            call.outputs, call.results = _copies(returned), [each for each in returned if isinstance(each, Tensor)]
        finally:
            self._inside = False
        self.calls.append(call)
        return result


def blame(problem: Problem, discrepancy: Discrepancy, *, lift: bool) -> list[Explanation]:
    """Names what accounts for the discrepancy's gap, if anything does."""
    shares = _shares(problem, discrepancy, lift)
    totals: dict[Explanation, float] = defaultdict(float)
    for call, share in shares:
        totals[call.culprit] += share
    ranked = sorted(totals, key=lambda culprit: abs(totals[culprit] - 1))[:1]
    if not ranked or not abs(totals[ranked[0]] - 1) <= _NEAR:
        ranked = [culprit for culprit, total in totals.items() if abs(total) > _NEAR]
    if len(ranked) > _MOST_NAMED or not abs(sum(totals[culprit] for culprit in ranked) - 1) <= _NEAR:
        return []
    return [_with_call(culprit, [pair for pair in shares if pair[0].culprit == culprit]) for culprit in ranked]


def _with_call(culprit: Explanation, calls: list[tuple[_TapedCall, float]]) -> Explanation:
    """Says which call it is, if one alone accounts for the share."""
    number = max(range(len(calls)), key=lambda each: abs(calls[each][1]))
    call, share = calls[number]
    is_alone = abs(sum(other for _, other in calls) - share) <= _NEAR * abs(share) / 4
    which = f", in call {number + 1} of {len(calls)}" if is_alone and len(calls) > 1 else ""
    where = f", called at {call.line}" if is_alone and call.line else ""
    return Explanation(culprit.topic, f"{culprit.text}{which}{where}.")


def _shares(problem: Problem, discrepancy: Discrepancy, lift: bool) -> list[tuple[_TapedCall, float]]:
    centre = _Taping(lift)
    with centre.recording():
        point = problem.point.again()
    if not centre.calls:
        return []
    sides = _Taping(lift), _Taping(lift)
    for recorder, sign in zip(sides, (1, -1), strict=True):
        with recorder.recording():
            problem.visit(sign * discrepancy.step, problem.columns.spans[discrepancy.input])
        if [call.culprit for call in recorder.calls] != [call.culprit for call in centre.calls]:
            return []
    sums = [0.0] * len(centre.calls)

    def watch(number: int, call: _TapedCall, ahead: _TapedCall, behind: _TapedCall) -> None:
        def hook(leaving: Sequence[Tensor | None], arriving: Sequence[Tensor | None]) -> None:
            by_output = [arriving[each.output_nr] if each.grad_fn is node else None for each in call.results]
            given = _work(by_output, ahead.outputs, behind.outputs)
            sums[number] += _work(leaving, ahead.inputs, behind.inputs) - given

        if node := next((each.grad_fn for each in call.results if each.grad_fn), None):
            node.register_hook(hook)

    for number, trio in enumerate(zip(centre.calls, *(side.calls for side in sides), strict=True)):
        watch(number, *trio)
    problem.pull_back(point, discrepancy.cotangent, tuple(torch_private.graph_leaves(point.outputs)))
    return [(call, total / discrepancy.gap) for call, total in zip(centre.calls, sums, strict=True)]


def _work(cotangents: Sequence[Tensor | None], ahead: list[Tensor], behind: list[Tensor]) -> float:
    """Adds up each cotangent times the change in its tensor."""
    total = 0.0
    for cotangent, after, before in zip(cotangents, ahead, behind, strict=False):
        if cotangent is not None:
            wide = torch.complex128 if after.is_complex() else torch.float64
            change = (after.cpu().to(wide) - before.cpu().to(wide)).nan_to_num(0) / 2
            total += (dense(cotangent).detach().cpu().conj() * change).sum().real.item()
    return total


def _copies(values: Sequence[Any]) -> list[Tensor]:
    return [dense(value.detach()).clone() for value in values if isinstance(value, Tensor)]
