"""Finds the op whose backward made a NaN."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradaudit.check import torch_private
from gradaudit.check.causes.places import line_in, line_of
from gradaudit.check.differences.layout import dense
from gradaudit.check.differences.passes import Gradients
from gradaudit.check.differences.problem import Problem
from gradaudit.check.errors import Explanation, Topic
from gradaudit.check.function_calls import wrapping_functions


def maker_of_nan(problem: Problem, cotangent: Tensor, index: int) -> list[Explanation]:
    """Follows the NaN in input `index` back through the graph, and then any infinity that it came from."""
    with (
        warnings.catch_warnings(),
        torch.autograd.set_detect_anomaly(True, check_nan=False),
        torch_private.uncompiled(),
    ):
        warnings.simplefilter("ignore")
        with wrapping_functions(lambda f, args, apply: (torch_private.checkpointed(f, args) or apply)()):
            point = problem.point.again()
    sent: dict[Any, list[tuple[Any, bool]]] = {}  # by node, those that sent it a value that is not finite, and if NaN

    def hook(node: Any, leaving: Gradients, _: Gradients) -> None:
        for (following, _number), gradient in zip(node.next_functions, leaving, strict=True):
            if gradient is not None and not dense(gradient).isfinite().all():
                sent.setdefault(following, []).append((node, bool(dense(gradient).isnan().any())))

    with ExitStack() as hooks:
        for node in torch_private.graph_nodes(point.outputs):
            hooks.enter_context(node.register_hook(partial(hook, node)))
        problem.pull_back(point, cotangent, point.inputs)

    def origin(node: Any, follows: Callable[[bool], bool]) -> Any:
        while senders := [sender for sender, is_nan in sent.get(node, ()) if follows(is_nan)]:
            node = senders[0]
        return node

    start = torch_private.edge_of(point.inputs[index])[0]
    maker = origin(start, lambda is_nan: is_nan)
    if maker is start:
        return []
    source = origin(maker, lambda _: True)
    infinity = "" if source is maker else f", from an infinity made by {_described(source)}"
    return [Explanation(Topic.NAN, f"The NaN was made by {_described(maker)}{infinity}.")]


def _described(node: Any) -> str:
    if function := torch_private.function_of(node):
        return (
            f"the backward of {torch_private.name_of(function)} at {line_of(torch_private.written_backward(function))}"
        )
    line = line_in(torch_private.forward_stack(node))
    return f"{node.name()} for the op at {line}" if line else str(node.name())
