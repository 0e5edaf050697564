"""What outlasts a check: its count, and the random generators and tensors that it must put back."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradaudit.check.differences.sparse import memory_of

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}

checks_started = 0  # calls of gradcheck, gradgradcheck and check_grads: shows that a test used the checker


def count_check() -> None:
    global checks_started
    checks_started += 1


class RandomState:
    """The state of torch's generators for the CPU and the values' devices, and of generators among them."""

    def __init__(self, values: Iterable[Any]) -> None:
        generators, devices = [torch.default_generator], set()
        for value in values:
            if isinstance(value, torch.Generator):
                generators.append(value)
            elif isinstance(value, Tensor) and not (value.is_cpu or value.is_meta):
                devices.add(value.device)
        if torch.cuda.is_initialized():
            devices.add(torch.device("cuda", torch.cuda.current_device()))
        self._generators = [(generator, generator.get_state()) for generator in generators]
        self._devices = [(d, torch.get_device_module(d).get_rng_state(d)) for d in devices]

    def restore(self) -> None:
        for generator, state in self._generators:
            generator.set_state(state)
        for device, state in self._devices:
            torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def preserved(values: Sequence[Any]) -> Iterator[None]:
    """Leaves the generators, and the tensors among the values, as they are now, however the block ends."""
    random_state = RandomState(values)
    tensors = [
        v for v in values if isinstance(v, Tensor) and not (v.is_mkldnn or v.is_nested or v.is_meta or is_lazy(v))
    ]
    saved = [(t.requires_grad, memory, memory.clone()) for t in tensors for memory in [_contents(t)]]
    try:
        yield
    finally:
        random_state.restore()
        for perturbed, memory, before in saved:
            # A constant may be read-only, so it is written only if the function changed it.
            if perturbed or changed(memory, before):
                memory.copy_(before)


def _contents(tensor: Tensor) -> Tensor:
    """Gives its memory, each place once. Short constants are read as integers: many dtypes cannot be compared."""
    memory = memory_of(tensor)
    if tensor.requires_grad or type(memory) is not Tensor or memory.is_quantized:
        return memory
    if 0 in memory.stride():
        memory = memory[tuple(slice(None if stride else 1) for stride in memory.stride())]
    if memory.itemsize in _INTEGERS and not (memory.is_conj() or memory.is_neg()):
        return memory.view(_INTEGERS[memory.itemsize])
    return memory


def changed(now: Tensor, before: Tensor) -> bool:
    if now.dtype is torch.complex32 or (now.is_floating_point() and now.itemsize == 1):  # torch cannot compare these
        now, before = now.to(torch.complex64), before.to(torch.complex64)
    return not torch.equal(now, before) and not torch.allclose(now, before, 0, 0, equal_nan=True)
