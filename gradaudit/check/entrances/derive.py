"""Derivatives as functions in their own right, so that the next order is a first-order check again."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradaudit.check.derivatives.forward import jvp
from gradaudit.check.derivatives.side_checks import or_zeros
from gradaudit.check.differences.layout import dense
from gradaudit.check.differences.passes import Tensors
from gradaudit.check.differences.problem import Point
from gradaudit.check.errors import Mode


def weighted_by(point: Point, mode: Mode) -> Tensors:
    """Gives the tensors that the mode's weights resemble: cotangents the outputs, tangents the inputs."""
    return point.outputs if mode == "rev" else point.inputs


def derive(point: Point, mode: Mode, weights: Sequence[Tensor], *, nested: bool) -> Point:
    """Gives the vector-Jacobian or Jacobian-vector product, as a function of the inputs and the vector.

    `nested` asks for `torch.func`, which is needed when forward mode occurs twice in the whole derivative.
    """
    count = len(point.inputs)

    def reverse(*values: Tensor) -> Tensors:
        cotangents = tuple(cotangent.clone() for cotangent in values[count:])
        if nested:
            pullback = torch.func.vjp(point.function, *values[:count])[1]
            with point.passes.of_latest_call().around():
                return tuple(pullback(cotangents))
        inputs = values[:count]
        pairs = [(o, v) for o, v in zip(point.function(*inputs), cotangents, strict=True) if o.requires_grad]
        outputs, used = [o for o, _ in pairs], [v for _, v in pairs]
        with point.passes.of_latest_call().around():
            found = torch.autograd.grad(outputs, inputs, used, create_graph=True, allow_unused=True)
        return tuple(map(dense, or_zeros(found, inputs)))

    def forward(*values: Tensor) -> Tensors:
        return or_zeros(jvp(point.function, values[:count], values[count:], nested=nested), point.outputs)

    if mode == "rev":
        function, outputs = reverse, [f"the gradient of {name}" for name in point.input_names]
        extra = [f"the cotangent of {name}" for name in point.output_names]
    else:
        function, outputs = forward, [f"the tangent of {name}" for name in point.output_names]
        extra = [f"the direction of {name}" for name in point.input_names]
    pairs = zip(weights, weighted_by(point, mode), strict=True)
    inputs = (*point.inputs, *(weight.detach().to(like.dtype).requires_grad_() for weight, like in pairs))
    return replace(point, input_names=[*point.input_names, *extra], output_names=outputs).again(function, inputs)
