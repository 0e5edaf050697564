"""What it takes to call an op on other arguments than its samples, and to write that call down."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from gradaudit.ops.opinfo import OpInfo
from gradaudit.ops.samples import Call


class CallSource(NamedTuple):
    """Source code that finds an op in its database and calls it."""

    lookup: list[str]  # statements that bind `info`
    samples: list[str]  # statements that bind `samples`
    call: str


class Caller(Protocol):
    """Calls one op."""

    function: Callable[..., Any]  # as its gradient tests call it
    declared: OpInfo | None  # the op, if it declares a strategy of its own
    is_wrapped: bool  # whether `function` does more than call the op
    agrees_across_devices: bool

    def differentiates(self, output: torch.Tensor) -> bool:
        """Whether this one of several floating-point outputs is meant to have a derivative."""

    def is_processed(self, sample: Call) -> bool:
        """Whether the sample's check is of a part of the output, or of a function of it."""

    def disclaimed(self, call: Call) -> str:
        """Says why no gradient is promised for these arguments, if none is."""

    def source(self, database: str, name: str, dtype: str, arguments: str, *, from_sample: bool) -> CallSource:
        """Writes the call, given expressions for the database and the op's name."""
