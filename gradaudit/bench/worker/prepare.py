"""Inside a worker: sets torch up for one case, and gives the function to time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from gradaudit.bench.records import Row
from gradaudit.bench.worker.points import Unsupported
from gradaudit.bench.worker.torch_private import libraries
from gradaudit.ops.samples import Call
from gradaudit.tensors.binding import Binding
from gradaudit.tensors.trees import tensors_in, tensors_returned

_GRAD_OFF = {"no_grad": torch.no_grad, "inference_mode": torch.inference_mode}


@contextmanager
def prepared(call: Call, case: Row) -> Iterator[Callable[[], Any]]:
    args, kwargs = _inputs(call, case)
    forward = partial(call.function, *args, **kwargs)
    leaves = [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]
    with _only_backend(case.asked), _GRAD_OFF.get(case.mode, torch.enable_grad)():
        if case.mode != "backward":
            with _autocast(case):
                yield forward
            return
        with _autocast(case):
            outputs = [output for output in tensors_returned(forward()) if output.requires_grad]
        if not (leaves and outputs):
            raise Unsupported("no output has a gradient")
        cotangents = [_cotangent(output) for output in outputs]
        yield partial(torch.autograd.grad, outputs, leaves, cotangents, retain_graph=True, allow_unused=True)


def _inputs(call: Call, case: Row) -> Any:
    """Makes new leaves on the sample's memory."""
    binding = Binding.nested((call.args, call.kwargs), chosen=lambda _: True)
    leaves = [tensor.detach() for tensor in binding.tensors]
    if case.opaque:
        leaves[0] = leaves[0].to_mkldnn()
    for leaf, tensor in zip(leaves, binding.tensors, strict=True):
        leaf.requires_grad_(tensor.requires_grad and case.mode != "plain")
    return binding.given(leaves)


def _cotangent(output: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(output) if output.layout == torch.strided else output.detach().clone()


def _autocast(case: Row) -> AbstractContextManager[object]:
    """Turns autocast on without its cache, which would let every call but the first skip the casts."""
    if case.autocast == "off":
        return nullcontext()
    return torch.autocast(case.device, getattr(torch, case.autocast), cache_enabled=False)


def _only_backend(asked: str) -> AbstractContextManager[object]:
    if asked == "auto":
        return nullcontext()
    return libraries(mkldnn=asked == "mkldnn", nnpack=asked == "nnpack", cudnn=asked == "cudnn")
