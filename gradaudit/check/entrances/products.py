"""A call's outputs and derivatives, taken once and compared with nothing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gradaudit.check.differences.draws import Draws
from gradaudit.check.differences.layout import dense
from gradaudit.check.differences.passes import Tensors
from gradaudit.check.entrances.call import PureCall
from gradaudit.check.entrances.derive import derive, weighted_by
from gradaudit.check.errors import Mode


class Products:
    """Evaluates the call as `check_grads` does, and raises whatever that raises."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._point = PureCall(fn, args, kwargs).evaluate().point
        self.has_empty_tensor = not all(tensor.numel() for tensor in self._point.inputs + self._point.outputs)

    def of(self, modes: Sequence[Mode]) -> Tensors:
        """Gives the derivative's product with random vectors, the same on every device. With no mode: the outputs."""
        point, draws = self._point, Draws(0, torch.device("cpu"))
        for depth, mode in enumerate(modes, 1):
            weights = [draws.like(like.cpu()).to(like.device) for like in weighted_by(point, mode)]
            if mode == "rev" and depth == len(modes):  # without a graph, which only the next order may ask for
                pairs = [(y, v) for y, v in zip(point.outputs, weights, strict=True) if y.requires_grad]
                outputs, cotangents = [y for y, _ in pairs], [v for _, v in pairs]
                with point.passes.around():
                    found = torch.autograd.grad(
                        outputs, point.inputs, cotangents, retain_graph=True, materialize_grads=True
                    )
                return tuple(map(dense, found))
            point = derive(point, mode, weights, nested=modes.count("fwd") > 1)
        return tuple(map(dense, point.outputs))
