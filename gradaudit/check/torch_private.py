"""Every private name of torch that the checker needs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._vmap_internals import _vmap
from torch.autograd.graph import _engine_run_backward
from torch.overrides import has_torch_function

MKLDNN: torch.layout = torch._mkldnn  # type: ignore[attr-defined]


def backward(
    outputs: Sequence[Tensor], inputs: tuple[Tensor, ...], cotangents: Sequence[Tensor], create_graph: bool = False
) -> Sequence[Tensor | None]:
    """`torch.autograd.grad`, keeping the graph. Its argument checks cost more than a small backward pass."""
    if has_torch_function((*outputs, *inputs)):
        return torch.autograd.grad(outputs, inputs, cotangents, True, create_graph, allow_unused=True)
    return _engine_run_backward(
        tuple(outputs), tuple(cotangents), True, create_graph, inputs, True, accumulate_grad=False
    )


def legacy_vmap(function: Callable[[Tensor], tuple[Tensor, ...]], batch: Tensor) -> tuple[Tensor, ...]:
    """The vmap behind `is_grads_batched`, which is the one that `check_batched_grad` is about."""
    return tuple(_vmap(function)(batch))


def with_undefined_gradient(output: Tensor) -> Tensor:
    """A copy whose backward hands `output` an undefined gradient."""
    node: Any = torch._C._functions.UndefinedGrad()
    return cast(Tensor, node(output))


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values, coalesced or not, sharing the tensor's memory."""
    return tensor._indices(), tensor._values()


def edge_of(tensor: Tensor) -> tuple[Any, int]:
    """Where the tensor's gradient goes. Unlike `get_gradient_edge`, this works for sparse leaves."""
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    node: Any = tensor.clone().grad_fn
    return node.next_functions[0][0], 0


def graph_edges(outputs: Iterable[Tensor]) -> set[tuple[Any, int]]:
    """Each node of the autograd graph behind the outputs, with the number of the result that is used."""
    pending = [edge_of(output) for output in outputs if output.requires_grad]
    edges: set[tuple[Any, int]] = set()
    while pending:
        edge = pending.pop()
        if edge[0] is not None and edge not in edges:
            edges.add(edge)
            pending += edge[0].next_functions
    return edges


def raise_if_once_differentiable(outputs: Iterable[Tensor]) -> None:
    """`once_differentiable` leaves a node that raises, but cuts it off from the inputs, so it never runs."""
    for node, _ in graph_edges(outputs):
        if node.name() == "torch::autograd::Error":
            node(*[None] * len(node._input_metadata))
