"""The vocabulary for declaring benchmarks: a cross product of sizes and options, with a tag."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import product
from math import prod
from typing import get_args

from gradaudit.common.errors import require_known
from gradaudit.ops.dtypes import DEVICES
from gradaudit.ops.modes import MODES, Mode, Tag
from gradaudit.ops.samples import SampleInput

MAX_POINTS = 10_000


@dataclass(frozen=True)
class Grid:
    """Every combination of the values in `axes`. `sample(make, **point)` builds the call for one of them."""

    tag: Tag
    sample: Callable[..., SampleInput]
    axes: Mapping[str, Sequence[object]]
    _: KW_ONLY
    leave_out: Mapping[str, Sequence[Mode]] = field(default_factory=dict)  # by device, the modes not to time

    def __post_init__(self) -> None:
        require_known("tag", [self.tag], get_args(Tag))
        require_known("device", self.leave_out, DEVICES)
        for name, values in (*self.axes.items(), *self.leave_out.items()):
            # A tuple is refused, because (8, 64) would be two values where one shape was meant.
            if not isinstance(values, list | range) or not values:
                raise TypeError(f"{name} must be a list, and not be empty: {name!r}: [{values!r}]")
        require_known("mode", [mode for modes in self.leave_out.values() for mode in modes], MODES)
        if (size := prod(map(len, self.axes.values()))) > MAX_POINTS:
            raise ValueError(f"This grid has {size:,} points, and the limit is {MAX_POINTS:,}.")

    def points(self) -> Iterator[dict[str, object]]:
        return (dict(zip(self.axes, values, strict=True)) for values in product(*self.axes.values()))
