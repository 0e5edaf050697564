"""Inside a worker: everything that the benchmarks take from torch's private names.

The profiler's public view has neither addresses nor the order of allocations, so this reads its event tree.
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch._C._profiler import _EventType, _TensorMetadata

from gradaudit.bench.trace import Allocation, Event, Op, Recording
from gradaudit.tensors.trees import tensors_returned

_AUTOGRAD = ("autograd::", "torch::autograd::")
_RESEEDER = "wrapper_set_seed"


def record(function: Callable[[], Any], device: str) -> Recording:
    """Profiles one call, after another that fills the caches. A dispatch mode would see less, and change the path."""
    saved: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_mkldnn:  # asking for its address is an op, and would stand in the profile
            saved[_address(tensor)] = tensor.numel()
        return tensor.detach()

    with _onednn_log() as log:
        function()
    torch.cuda.empty_cache()  # a cached block counts with its whole size, which depends on what ran before
    profile = torch.autograd.profiler.profile(profile_memory=True, record_shapes=True, use_kineto=True)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), profile:
        result = function()
    tree: Any = profile.kineto_results
    return Recording(
        events=tuple(_events(tree.experimental_event_tree(), device)),
        outputs={_address(output): output.numel() for output in tensors_returned(result)},
        saved=saved,
        onednn_log="".join(log),
    )


def without_reseeding(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a random op of torch's database as users call it.

    Its OpInfo saves, seeds and restores the generators around every call, which takes far longer than a small op.
    """
    if not (isinstance(function, FunctionType) and _RESEEDER in function.__code__.co_names):
        return function
    names = function.__globals__ | {_RESEEDER: lambda op, /, *args, **kwargs: op(*args, **kwargs)}
    bare = FunctionType(function.__code__, names, argdefs=function.__defaults__, closure=function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    return bare


@contextmanager
def libraries(*, mkldnn: bool, nnpack: bool, cudnn: bool) -> Iterator[None]:
    """Allows or forbids each library. The public `flags` managers reset unrelated settings too, such as TF32."""
    wanted = {"mkldnn": mkldnn, "nnpack": nnpack, "cudnn": cudnn}
    before = {name: getattr(torch._C, f"_get_{name}_enabled")() for name in wanted}

    def apply(settings: dict[str, bool]) -> None:
        for name, enabled in settings.items():
            getattr(torch._C, f"_set_{name}_enabled")(enabled)

    apply(wanted)
    try:
        yield
    finally:
        apply(before)


def _events(nodes: Iterable[Any], device: str) -> Iterator[Event]:
    for node in sorted(nodes, key=lambda node: node.start_time_ns):
        kind, fields = node.typed
        if kind == _EventType.Allocation:
            if fields.device.type == device or (device == "cpu" and fields.device.type in ("mkldnn", "ideep")):
                yield Allocation(fields.ptr, fields.alloc_size)
        elif kind == _EventType.TorchOp and "::" in node.name and not node.name.startswith(_AUTOGRAD):
            given = (item for value in fields.inputs for item in (value if isinstance(value, list) else [value]))
            reads = frozenset(item.storage_data_ptr or 0 for item in given if isinstance(item, _TensorMetadata))
            yield Op(node.name.removeprefix("aten::"), reads, tuple(_events(node.children, device)))
        else:  # a node of the graph, or a custom Function: what counts is the ops inside
            yield from _events(node.children, device)


def _address(tensor: torch.Tensor) -> int:
    """Gives its address, or 0 where it has no single one, as for a sparse tensor."""
    if tensor.is_mkldnn:
        return int(torch.ops.mkldnn.data_ptr(tensor))
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return 0


@contextmanager
def _onednn_log() -> Iterator[list[str]]:
    """Captures what MKL-DNN says that it ran. The profiler misses it where torch calls it directly, as in backward."""
    log: list[str] = []
    if not torch.backends.mkldnn.is_available():
        yield log
        return
    stdout = os.dup(1)
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        os.dup2(file.fileno(), 1)
        try:
            with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
                yield log
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        file.seek(0)
        log.append(file.read())
