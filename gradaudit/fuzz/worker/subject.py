"""One op as the fuzzer sees it, whether its OpInfo is ours or torch's."""

import random
from contextlib import suppress
from functools import cache, partial, wraps
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st

from gradaudit.common.errors import InputError
from gradaudit.fuzz.records import Borrowed, Example, Fault, Value
from gradaudit.fuzz.worker import values
from gradaudit.ops.checks import NESTINGS, PLAIN_CHECKS
from gradaudit.ops.dtypes import DOUBLE_DTYPES, LOW_DTYPES, double_of
from gradaudit.ops.opinfo import OpInfo
from gradaudit.ops.samples import CI_SEED, Call, SampleInput
from gradaudit.source.reasons import About
from gradaudit.strategies.variations import MOST_ELEMENTS, arguments, variations
from gradaudit.targets.database.base import Database, new_case
from gradaudit.tensors.trees import map_tensors

_SHORT_DTYPES = (*[""] * 6, "float32", "bfloat16")  # most examples stay in double precision


class Subject:
    def __init__(self, database: Database, name: str) -> None:
        self.database, self.name, self.op = database, name, database.ops[name]
        self.caller = database.caller(self.op)
        self.reference = self.op.reference if isinstance(self.op, OpInfo) else None
        self.samples = cache(self._samples)

    @property
    def checks(self) -> tuple[str, ...]:
        """Lists the claimed checks and, for an op that claims all four plain ones, the other nestings too."""
        claimed = self.database.claims(self.op)
        return tuple(check for check in NESTINGS if check in claimed or set(claimed) == set(PLAIN_CHECKS))

    def checks_for(self, example: Example) -> tuple[str, ...]:
        """Lists its checks. A short dtype gets only first derivatives: higher ones are the same formulas, and drown."""
        return tuple(check for check in self.checks if example.dtype not in LOW_DTYPES or len(NESTINGS[check]) == 1)

    def dtypes(self, device: str) -> list[str]:
        claimed = self.database.dtypes(self.op, device, backward=True)
        return [dtype for dtype in DOUBLE_DTYPES if dtype in claimed]

    def examples(self, device: str) -> st.SearchStrategy[Example]:
        """Gives a strategy that draws on the CPU, for this device."""
        declared = self.caller.declared
        by_dtype = [
            arguments(declared, getattr(torch, dtype)).map(partial(self._encode, dtype, None))
            if declared
            else st.sampled_from(usable).flatmap(partial(self._varied, dtype))
            for dtype in self.dtypes(device)
            if declared or (usable := _usable(self.samples(dtype)))
        ]
        claimed = self.database.dtypes(self.op, device, backward=True)
        shorts = st.sampled_from([dtype for dtype in _SHORT_DTYPES if not dtype or dtype in claimed])
        return st.builds(values.shortened, shorts, st.one_of(by_dtype))

    def call(self, example: Example, device: str) -> Call:
        def borrow(place: int | str) -> Any:
            assert sample is not None
            found = sample.args[place] if isinstance(place, int) else sample.kwargs[place]
            return map_tensors(found, partial(on_device, device))

        sample = None if example.sample is None else self.samples(double_of(example.dtype))[example.sample]
        function = sample.function if sample else self.caller.function
        args = tuple(values.decode(value, device, borrow) for value in example.args)
        return Call(function, args, {name: values.decode(value, device, borrow) for name, value in example.kwargs})

    def kept_outputs(self, call: Call) -> list[int] | None:
        """Finds which of several outputs have a derivative, unless all have."""
        with suppress(Exception):  # the oracle meets it again
            outputs = call.mapped(torch.clone).run()
            if isinstance(outputs, tuple | list):
                inexact = (
                    i for i, y in enumerate(outputs) if y is not None and (y.is_floating_point() or y.is_complex())
                )
                kept = [i for i in inexact if self.caller.differentiates(outputs[i])]
                return kept if 0 < len(kept) < len(outputs) else None
        return None

    def restricted(self, call: Call) -> Call:
        """Gives the call with only the outputs that have a derivative."""

        @wraps(call.function)
        def function(*args: Any, **kwargs: Any) -> Any:
            outputs = call.function(*args, **kwargs)
            return tuple(outputs[index] for index in kept or ())

        return call._replace(function=function) if (kept := self.kept_outputs(call)) else call

    def known(self, fault: Fault, dtype: str) -> tuple[str, bool]:
        """Gives the reason of a marker that expects the check to fail or skips it, not for time, and whether it skips.

        A derivative is also covered by the markers of those that it is built on, and a crash by any skip.
        """
        modes = NESTINGS.get(fault.check)
        for check in (check for check in self.checks if check in PLAIN_CHECKS):
            if modes is None or check == fault.check or NESTINGS[check] in (modes[:1], modes[1:]):
                for marker, about in self.database.on(new_case(self.name, check, fault.device, dtype, "full")):
                    if (marker.action == "skip" or (modes and marker.action == "xfail")) and about is not About.TIME:
                        reason = marker.text or self.database.reason(marker) or "expected to fail"
                        return reason, marker.action == "skip"
        return "", False

    def _samples(self, dtype: str) -> list[Call]:
        random.seed(CI_SEED)
        np.random.seed(CI_SEED)
        return list(self.database.calls(self.op, "cpu", dtype, CI_SEED))

    def _varied(self, dtype: str, index: int) -> st.SearchStrategy[Example]:
        return variations(self.samples(dtype)[index]).map(partial(self._encode, dtype, index))

    def _encode(self, dtype: str, index: int | None, drawn: SampleInput) -> Example:
        def encode(place: int | str, value: object) -> Value:
            try:
                return values.encode(value)
            except values.NotData as kind:
                if index is None:
                    raise InputError(
                        f"The strategy of {self.name} drew a {kind}, which cannot be written into a reproduction. "
                        "Draw plain data, and build the rest inside the function that op= names."
                    ) from None
                return Borrowed(place)

        given: list[tuple[int | str, object]] = [*enumerate((drawn.input, *drawn.args)), *drawn.kwargs.items()]
        encoded = {place: encode(place, value) for place, value in given}
        borrows = any(isinstance(value, Borrowed) for value in encoded.values())
        processed = index is not None and self.caller.is_processed(self.samples(dtype)[index])
        return Example(
            self.name,
            dtype,
            tuple(value for place, value in encoded.items() if isinstance(place, int)),
            tuple((place, value) for place, value in encoded.items() if isinstance(place, str)),
            index if borrows or processed else None,
        )


@cache
def subject(database: Database, name: str) -> Subject:
    return Subject(database, name)


def on_device(device: str, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(device).requires_grad_(tensor.requires_grad)


def _usable(samples: list[Call]) -> list[int]:
    """Picks the samples with something to differentiate, smallest first; large ones only if there are no others."""
    sizes = {}
    for index, sample in enumerate(samples):
        found = sample.tensors
        if any(tensor.requires_grad for tensor in found):
            sizes[index] = sum(tensor.numel() for tensor in found)
    ordered = sorted(sizes, key=sizes.__getitem__)
    return [index for index in ordered if sizes[index] <= 2 * MOST_ELEMENTS] or ordered[:3]
