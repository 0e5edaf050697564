"""What one of torch's OpInfos claims, and how to call it. Its fields are private to torch's tests."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from gradaudit.ops.checks import CHECKS, PLAIN_CHECKS
from gradaudit.ops.dtypes import dtype_name
from gradaudit.ops.opinfo import OpInfo
from gradaudit.ops.samples import CI_SEED, Call
from gradaudit.targets.database.caller import CallSource
from gradaudit.targets.database.torch_disclaimers import disclaimed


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
    return [name for name in PLAIN_CHECKS if all(getattr(op, flag) for flag in CHECKS[name].torch_flags)]


def dtypes(op: Any, device: str, *, backward: bool) -> set[str]:
    found = set(op.supported_dtypes(device))
    return set(map(dtype_name, found & set(op.supported_backward_dtypes(device)) if backward else found))


class TorchCaller:
    declared: OpInfo | None = None

    def __init__(self, op: Any) -> None:
        self._name = op.full_name
        self.function: Callable[..., Any] = Checked(op)
        self.is_wrapped = op.gradcheck_wrapper is not type(op).gradcheck_wrapper
        # Not if torch's own comparison of devices is marked, or the op draws random numbers under a seed of its own.
        marked = any(getattr(marker, "test_name", None) == "test_compare_cpu" for marker in op.decorators)
        seeded = "wrapper_set_seed" in getattr(getattr(op.get_op(), "__code__", None), "co_names", ())
        self.agrees_across_devices = not (marked or seeded)

    def differentiates(self, output: torch.Tensor) -> bool:
        return output.requires_grad  # torch's ops return statistics that need no gradient on purpose

    def is_processed(self, sample: Call) -> bool:
        return isinstance(sample.function, Checked) and sample.function.process is not None

    def disclaimed(self, call: Call) -> str:
        with suppress(Exception):  # a user's op of the same name, or arguments that the op rejects
            return disclaimed(self._name, call)
        return ""

    def source(self, database: str, name: str, dtype: str, arguments: str, *, from_sample: bool) -> CallSource:
        call = f"info.gradcheck_wrapper(info.get_op(), {arguments})"
        return CallSource(
            lookup=[f"op_db = {database}", f"info = next(info for info in op_db if info.full_name == {name})"],
            samples=[
                f"torch.manual_seed({CI_SEED})",
                f'samples = list(info.sample_inputs("cpu", torch.{dtype}, requires_grad=True, set_seed=False))',
            ],
            call=f"sample.output_process_fn_grad({call})" if from_sample else call,
        )
