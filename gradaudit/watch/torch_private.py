"""Every private name of torch that watching needs."""

import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

OP_TYPES = (OpOverload, OpOverloadPacket)
REGISTRARS: tuple[Any, ...] = (torch.library, CustomOpDef)  # each has a `register_autograd`
without_overrides = torch._C.DisableTorchFunction
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
MADE_WITH_A_FUNCTION = "_backward_cls"  # the attribute that a Function's metaclass adds


def op_name(op: Any) -> str:
    """Gives `namespace::name`, without the overload, for a name, an op or what `custom_op` returns."""
    if isinstance(op, CustomOpDef):
        op = op._opoverload
    if isinstance(op, OpOverload):
        op = op.overloadpacket
    return str(op if isinstance(op, str) else op._qualified_op_name).partition(".")[0]


def is_traced() -> bool:
    """Whether tensors are stand-ins, or what is done with them is being recorded."""
    transformed = torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack() > 0
    return transformed or torch._C._is_tracing()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_wanted(node: Any) -> bool:
    """Whether the running backward pass needs the gradient that goes to this node."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # it refuses to answer for a leaf whose gradient was asked for
        return True


def has_cpp_backward(outputs: Iterable[Tensor], inputs: Iterable[Tensor]) -> bool:
    """Whether a `torch::autograd::Function` stands in the graph between the inputs and the outputs."""
    seen = {None, *(tensor.grad_fn for tensor in inputs)}
    pending: list[Any] = [tensor.grad_fn for tensor in outputs]
    while pending:
        if (node := pending.pop()) not in seen:
            if node.name().startswith("torch::autograd::CppNode"):
                return True
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
    return False


def is_from_the_engine(error: BaseException) -> bool:
    """Whether autograd itself has raised it, and no backward in Python."""
    return traceback.extract_tb(error.__traceback__)[-1].name == "_engine_run_backward"
