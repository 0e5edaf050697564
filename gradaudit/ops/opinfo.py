"""The vocabulary for declaring ops: what to call, with which inputs, and which checks are held back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, cast, get_args

import torch

from gradaudit.common.errors import require_known
from gradaudit.ops.checks import PLAIN_CHECKS
from gradaudit.ops.dtypes import DEVICES, DOUBLE_DTYPES, double_of, dtype_name
from gradaudit.ops.grid import Grid
from gradaudit.ops.samples import Make, SampleInput

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

Action = Literal["skip", "fast_mode", "xfail", "gradaudit"]


@dataclass(frozen=True)
class DecorateInfo:
    """A marker: skips the matching cases, weakens them, expects them to fail, or sends them to our checker."""

    action: Action
    reason: str
    _: KW_ONLY
    checks: Sequence[str] | None = None
    devices: Sequence[str] | None = None
    dtypes: Sequence[torch.dtype] | None = None
    active_if: bool = True

    def __post_init__(self) -> None:
        require_known("action", [self.action], get_args(Action))
        _require_lists(checks=self.checks, devices=self.devices, dtypes=self.dtypes)
        require_known("check", self.checks or (), PLAIN_CHECKS)
        require_known("device", self.devices or (), DEVICES)
        require_known("dtype", [dtype_name(dtype) for dtype in self.dtypes or ()], DOUBLE_DTYPES)

    def covers(self, check: str, device: str, dtype: str) -> bool:
        return (
            self.active_if
            and (self.checks is None or check in self.checks)
            and (self.devices is None or device in self.devices)
            and (self.dtypes is None or double_of(dtype) in map(dtype_name, self.dtypes))
        )


@dataclass(frozen=True)
class OpInfo:
    """An op and what it claims. Without `op`, the name is looked up in torch: `fft.rfft`."""

    name: str
    samples: Callable[[Make], Iterable[SampleInput]]
    _: KW_ONLY
    op: Callable[..., Any] | None = None
    reference: Callable[..., Any] | None = None  # a plain implementation, to check against instead of differences
    dtypes: Sequence[torch.dtype] = (torch.float64,)
    checks: Sequence[str] = ("grad", "gradgrad")
    cuda_nondet_tol: float = 0.0  # for backward kernels that add with atomics
    markers: Sequence[DecorateInfo] = ()
    # Without one, `gradaudit fuzz` varies the samples.
    strategy: Callable[[Make], "SearchStrategy[SampleInput]"] | None = None
    benchmarks: Sequence[Grid] = ()  # without one, `gradaudit bench` times the largest sample

    def __post_init__(self) -> None:
        _require_lists(checks=self.checks, dtypes=self.dtypes, markers=self.markers, benchmarks=self.benchmarks)
        require_known("check", self.checks, PLAIN_CHECKS)
        require_known("dtype", [dtype_name(dtype) for dtype in self.dtypes], DOUBLE_DTYPES)
        if not (self.strategy is None or callable(self.strategy)):
            raise TypeError("strategy must be a function of `make`, like samples: strategy=lambda make: ...")
        if not (self.reference is None or callable(self.reference)):
            raise TypeError("reference must be a function that takes the same arguments as the op.")
        if not callable(self.function):
            raise ValueError(f"torch.{self.name} is not a function. Give the OpInfo one with op=.")

    @property
    def function(self) -> Callable[..., Any]:
        if self.op is not None:
            return self.op
        found: Any = torch
        for name in self.name.split("."):
            found = getattr(found, name, None)
        return cast(Callable[..., Any], found)

    def actions(self, check: str, device: str, dtype: str) -> dict[Action, str]:
        """Tells what the markers do to one case, and why."""
        return {m.action: m.reason for m in self.markers if m.covers(check, device, dtype)}


def _require_lists(**fields: object) -> None:
    for name, value in fields.items():
        if value is not None and not isinstance(value, list | tuple):
            raise TypeError(f"{name} must be a list: {name}=[{value!r}]")
