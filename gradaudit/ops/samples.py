"""The inputs of an op: random tensors, and the calls that hold them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import torch

from gradaudit.common.errors import require_known
from gradaudit.ops.dtypes import dtype_name
from gradaudit.tensors.torch_private import base_of
from gradaudit.tensors.trees import map_tensors, tensors_in
from gradaudit.tensors.widths import is_inexact

CI_SEED = 0
_RANGE = "gradaudit_range"

Layout = Literal["contiguous", "noncontiguous", "channels_last"]


@dataclass(frozen=True)
class Make:
    """Makes the random tensors of one case, on its device and in its dtype."""

    device: str
    dtype: torch.dtype

    def __call__(
        self,
        *shape: int,
        low: float | None = None,
        high: float | None = None,
        layout: Layout = "contiguous",
        dtype: torch.dtype | None = None,
        requires_grad: bool = True,
    ) -> torch.Tensor:
        """Draws from -1 to 1 by default. If either end is given, the fuzzer keeps to both."""
        bounds = (-1.0 if low is None else low, 1.0 if high is None else high)
        require_known("layout", [layout], get_args(Layout))
        tensor = torch.testing.make_tensor(
            shape,
            low=bounds[0],
            high=bounds[1],
            dtype=dtype or self.dtype,
            device=self.device,
            noncontiguous=layout == "noncontiguous",
        )
        if layout == "channels_last":
            tensor = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
        tensor.requires_grad_(requires_grad and is_inexact(tensor))
        return declare_range(tensor, None if low is None and high is None else bounds)


def declare_range(tensor: torch.Tensor, bounds: tuple[float, float] | None) -> torch.Tensor:
    if bounds:
        vars(tensor)[_RANGE] = bounds
    return tensor


def declared_range(tensor: torch.Tensor) -> tuple[float, float] | None:
    """Gives the bounds that a sample's tensor was made with, or the tensor that it is a view of."""
    return getattr(tensor, _RANGE, None) or getattr(base_of(tensor), _RANGE, None)


class SampleInput:
    """The arguments of one call: `SampleInput(x, 2, dim=0)`, or with `args=` and `kwargs=` as in torch."""

    def __init__(self, input: Any, *args: Any, **kwargs: Any) -> None:
        if not args and kwargs.keys() <= {"args", "kwargs"}:
            args, kwargs = tuple(kwargs.get("args", ())), dict(kwargs.get("kwargs", {}))
        self.input, self.args, self.kwargs = input, args, kwargs


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, function: Callable[..., Any], sample: SampleInput) -> "Call":
        return cls(function, (sample.input, *sample.args), sample.kwargs)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return tensors_in((self.args, self.kwargs))

    def mapped(self, change: Callable[[torch.Tensor], Any]) -> "Call":
        """Gives the call with each of its tensors changed."""
        return Call(self.function, *map_tensors((self.args, self.kwargs), change))

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def describe(self) -> str:
        def show(value: Any) -> str:
            shown = map_tensors(value, lambda tensor: Verbatim(f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"))
            return repr(shown)

        return ", ".join([*map(show, self.args), *(f"{key}={show(value)}" for key, value in self.kwargs.items())])


class Verbatim(str):
    """Text that shows without quotes inside a container."""

    __repr__ = str.__str__
