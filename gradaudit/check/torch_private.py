"""Every private name of torch that the checker needs."""

import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import Tensor
from torch._vmap_internals import _vmap
from torch.autograd.graph import GradientEdge, _engine_run_backward
from torch.overrides import TorchFunctionMode, has_torch_function
from torch.utils.checkpoint import CheckpointFunction

_NATIVE_NODES = {kind for kind in vars(torch._C._functions).values() if isinstance(kind, type)}
_LEAF_NODE = vars(torch._C._functions)["AccumulateGrad"]
# `torch.autograd.gradcheck` is the function; the module of that name is hidden behind it.
GRADCHECK = importlib.import_module("torch.autograd.gradcheck")
CHECKER = "_gradcheck_helper"  # in which both of torch's functions end, and which they look up at each call
EXPLAINER = "_run_slow_mode_and_get_error"  # which builds the full Jacobian for the message of a failed fast check
torch_checker: Any = getattr(GRADCHECK, CHECKER, None)
torch_explainer: Any = getattr(GRADCHECK, EXPLAINER, None)
MODULE_FIELDS = frozenset(vars(torch.nn.Module()))  # the attributes that every module has


def fast_mode_passes(
    function: Callable[..., Any], inputs: tuple[Tensor, ...], *, forward: bool, **options: Any
) -> bool:
    """Whether torch's fast mode passes the Jacobian of one mode, side checks apart."""
    skipped = ("check_undefined_grad", "check_grad_dtypes", "check_batched_grad", "check_batched_forward_grad")
    options |= dict.fromkeys(skipped, False) | {"check_forward_ad": forward, "check_backward_ad": not forward}
    try:
        with patch.object(GRADCHECK, EXPLAINER, lambda *_: ""), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Input #")  # which has been given once already
            return bool(torch_checker(function, inputs, fast_mode=True, **options))
    except GRADCHECK.GradcheckError:
        return False


def backward(
    outputs: Sequence[Tensor] | Sequence[GradientEdge],
    inputs: tuple[Tensor, ...] | tuple[GradientEdge, ...],
    cotangents: Sequence[Tensor],
    *,
    create_graph: bool = False,
    mode: TorchFunctionMode | None = None,
    keep: bool = True,
) -> Sequence[Tensor | None]:
    """Does `torch.autograd.grad`, and may `keep` the graph. That one's argument checks cost more than a small pass.

    The `mode` is active in the Python code that the pass runs.
    """
    overridden = has_torch_function((*outputs, *inputs))
    with mode or nullcontext():
        if overridden:
            return torch.autograd.grad(outputs, inputs, cotangents, keep, create_graph, allow_unused=True)
        return _engine_run_backward(
            tuple(outputs), tuple(cotangents), keep, create_graph, inputs, True, accumulate_grad=False
        )


def accumulate(outputs: Sequence[Tensor], cotangents: Sequence[Tensor], mode: TorchFunctionMode | None) -> None:
    """Does `torch.autograd.backward`, with the `mode` active in the Python code that the pass runs."""
    with mode or nullcontext():
        _engine_run_backward(tuple(outputs), tuple(cotangents), False, False, (), True, accumulate_grad=True)


def legacy_vmap(function: Callable[[Tensor], tuple[Tensor, ...]], batch: Tensor) -> tuple[Tensor, ...]:
    """Runs the vmap behind `is_grads_batched`, which is the one that `check_batched_grad` is about."""
    return tuple(_vmap(function)(batch))


def with_undefined_gradient(output: Tensor) -> Tensor:
    """Makes a copy whose backward hands `output` an undefined gradient."""
    node: Any = torch._C._functions.UndefinedGrad()
    return cast(Tensor, node(output))


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Gives indices and values, coalesced or not, sharing the tensor's memory."""
    return tensor._indices(), tensor._values()


def edge_of(tensor: Tensor) -> tuple[Any, int]:
    """Finds where the tensor's gradient goes. Unlike `get_gradient_edge`, this works for sparse leaves."""
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    node: Any = tensor.clone().grad_fn
    return node.next_functions[0][0], 0


def graph_edges(outputs: Iterable[Tensor]) -> list[tuple[Any, int]]:
    """Lists each node of the autograd graph behind the outputs, with the number of the result that is used.

    The order depends on the graph alone, and not on addresses, so that a check repeats.
    """
    pending = [edge_of(output) for output in outputs if output.requires_grad]
    edges: dict[tuple[Any, int], None] = {}
    while pending:
        edge = pending.pop()
        if edge[0] is not None and edge not in edges:
            edges[edge] = None
            pending += edge[0].next_functions
    return list(edges)


def graph_nodes(outputs: Iterable[Tensor]) -> Iterator[Any]:
    nodes: list[Any] = [node for output in outputs if (node := output.grad_fn) is not None]
    seen = {None, *nodes}
    for node in nodes:
        yield node
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                nodes.append(following)


def graph_leaves(outputs: Iterable[Tensor]) -> list[Tensor]:
    return leaves_among(graph_nodes(outputs))


def leaves_among(nodes: Iterable[Any]) -> list[Tensor]:
    return [node.variable for node in nodes if type(node) is _LEAF_NODE]


def graph_dtypes(outputs: Iterable[Tensor]) -> set[torch.dtype]:
    """Lists the dtypes of all the results in the graph, such as those that autocast chose."""
    return {result.dtype for node in graph_nodes(outputs) for result in node._input_metadata}


def cpu_matmul_format() -> str:
    """Names the format in which the CPU has been allowed to multiply float32 matrices."""
    return str(getattr(getattr(torch.backends.mkldnn, "matmul", None), "fp32_precision", "none"))


def forward_stack(node: Any) -> list[str]:
    """Gives the formatted frames in which a node was made under anomaly detection, outermost first."""
    return list(node.metadata.get("traceback_", ()))


def function_of(node: Any) -> type | None:
    """Gives the custom Function that made a node, if one in Python did."""
    return getattr(node, "_forward_cls", None)


def written_backward(function: Any) -> Callable[..., Any]:
    """Gives a custom Function's backward as its author wrote it. That of a `torch.library` op lies in a closure."""
    backward = inspect.unwrap(
        function.vjp if function.backward is torch.autograd.Function.backward else function.backward
    )
    cells = (cell.cell_contents for cell in getattr(backward, "__closure__", None) or ())
    if backward.__module__ == "torch._library.autograd":
        backward = next((cell._backward_fn for cell in cells if hasattr(cell, "_backward_fn")), backward)
    return cast(Callable[..., Any], backward)


def name_of(function: type) -> str:
    """Names a custom Function. One that `torch.library` made goes by its op."""
    return function.__name__.removeprefix("GeneratedBackwardFor_")


def checkpointed(function: type, args: tuple[Any, ...]) -> Callable[[], Any] | None:
    """Gives the plain call behind a reentrant checkpoint, if this is one."""
    return partial(args[0], *args[2:]) if function is CheckpointFunction else None


def uncompiled() -> AbstractContextManager[object]:
    """Runs compiled functions as they were written. Where there are none, it spares the compiler's import."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def module_tables(module: torch.nn.Module) -> tuple[Any, Any, Any]:
    """Gives the mappings in which a module keeps its own parameters, buffers and submodules."""
    return module._parameters, module._buffers, module._modules


def uncompiled_name(name: str) -> str:
    """Gives the path of a module's tensor without what `torch.compile` puts into it."""
    return name.replace("._orig_mod.", ".")


def is_native(node: object) -> bool:
    """Whether a node of the autograd graph is one of torch's own formulas."""
    return type(node) in _NATIVE_NODES


def is_about_in_place_change(error: RuntimeError) -> bool:
    """Whether autograd refuses a saved tensor that has been written to. It says so only in words."""
    return "inplace operation" in str(error)


def raise_if_once_differentiable(outputs: Iterable[Tensor]) -> None:
    """Runs the node that `once_differentiable` leaves to raise. It is cut off from the inputs, so no pass does."""
    for node in graph_nodes(outputs):
        if node.name() == "torch::autograd::Error":
            node(*[None] * len(node._input_metadata))
