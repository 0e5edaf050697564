"""What one of torch's OpInfos claims, and how to call it. Its fields are private to torch's tests."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gradaudit.names import PLAIN_CHECKS, dtype_name
from gradaudit.opcheck import CI_SEED, Call


@dataclass(frozen=True)
class Checked:
    """The op inside the wrappers that make its gradient well defined, such as for a Hermitian input."""

    op: Any
    process: Callable[[Any], Any] | None = None  # a sample's: it checks a part of the output, or a function of it

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        output = self.op.gradcheck_wrapper(self.op.get_op(), *args, **kwargs)
        return output if self.process is None else self.process(output)


def calls(op: Any, device: str, dtype: str, seed: int) -> Iterator[Call]:
    torch.manual_seed(seed)
    for sample in op.sample_inputs(device, getattr(torch, dtype), requires_grad=True, set_seed=False):
        process = sample.output_process_fn_grad
        plain = getattr(process, "__qualname__", "").startswith("SampleInput.__init__.")  # its default, the identity
        yield Call(Checked(op, None if plain else process), (sample.input, *sample.args), sample.kwargs)


def claims(op: Any) -> list[str]:
    reverse = op.supports_autograd
    flags = reverse, reverse and op.supports_gradgrad, op.supports_forward_ad, reverse and op.supports_fwgrad_bwgrad
    return [check for check, claimed in zip(PLAIN_CHECKS, flags, strict=True) if claimed]


def dtypes(op: Any, device: str, *, backward: bool) -> set[str]:
    found = set(op.supported_dtypes(device))
    return set(map(dtype_name, found & set(op.supported_backward_dtypes(device)) if backward else found))


def is_wrapped(op: Any) -> bool:
    return op.gradcheck_wrapper is not type(op).gradcheck_wrapper


def agrees_across_devices(op: Any) -> bool:
    """Not if torch's own comparison of devices is marked, or the op draws random numbers under a seed of its own."""
    marked = any(getattr(marker, "test_name", None) == "test_compare_cpu" for marker in op.decorators)
    return not marked and "wrapper_set_seed" not in getattr(getattr(op.get_op(), "__code__", None), "co_names", ())


def lookup_source(database: str, name: str) -> str:
    return f"info = next(info for info in {database} if info.full_name == {name})"


def samples_source(dtype: str) -> list[str]:
    return [
        f"torch.manual_seed({CI_SEED})",
        f'samples = list(info.sample_inputs("cpu", torch.{dtype}, requires_grad=True, set_seed=False))',
    ]


def call_source(arguments: str, *, processed: bool) -> str:
    call = f"info.gradcheck_wrapper(info.get_op(), {arguments})"
    return f"sample.output_process_fn_grad({call})" if processed else call
