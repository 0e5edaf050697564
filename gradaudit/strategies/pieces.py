"""The pieces that strategies are built from. Each shrinks towards its plainest value.

Hypothesis draws a seed for a tensor's values, not each value, so a large tensor costs no more than a small one.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from hypothesis import strategies as st
from hypothesis.strategies import DrawFn, SearchStrategy
from torch import Tensor

from gradaudit.ops.samples import Make, SampleInput

T = TypeVar("T")

# A value that stands several times is drawn that much more often.
LAYOUTS = st.sampled_from([*["contiguous"] * 3, "channels_last", "transposed", "reversed", "strided", "conjugated"])
MAGNITUDES = st.sampled_from([*[1.0] * 6, 10.0, 0.1, 100.0, 0.001])
ZEROS = st.sampled_from([*[0.0] * 10, 0.1, 0.5])  # the share of elements that are exactly zero
SEEDS = st.integers(0, 2**16)
_DIGITS = 4  # enough to make ties rare, and few enough to read in a reproduction


def sizes(low: int = 1, high: int = 8) -> SearchStrategy[int]:
    """Draws whole numbers from `low` to `high`, the small ones more often: that is where sizes collide."""
    span = list(range(low, high + 1))
    return st.sampled_from(sorted([*span, *span[:4] * (len(span) // 8)]))


@st.composite
def shapes(draw: DrawFn, ndim: int, *, low: int = 1, high: int = 33, most: int = 512) -> tuple[int, ...]:
    """Draws `ndim` sizes from `low` to `high`, with at most `most` elements in all if `low` allows it."""
    shape = [draw(sizes(low, high)) for _ in range(ndim)]
    while math.prod(shape) > most and max(shape) > low:
        shape[shape.index(max(shape))] = max(low, max(shape) // 2)
    return tuple(shape)


@st.composite
def dims(draw: DrawFn, ndim: int, count: int) -> tuple[int, ...]:
    """Draws `count` different dimensions of `ndim`, in any order, some counted from the end."""
    chosen = draw(st.permutations(range(ndim)))[:count]
    return tuple(dim - ndim if draw(st.booleans()) else dim for dim in chosen)


def per_dim(values: SearchStrategy[T], count: int) -> SearchStrategy[tuple[T, ...]]:
    return st.tuples(*[values] * count)


def optional(values: SearchStrategy[T]) -> SearchStrategy[T | None]:
    return st.none() | values


@st.composite
def tensors(
    draw: DrawFn,
    make: Make,
    shape: Sequence[int],
    *,
    between: tuple[float, float] | None = None,
    distinct: bool = False,
    requires_grad: bool = True,
) -> Tensor:
    """Draws tensors of this shape in any layout, on the device and in the dtype of `make`.

    Values are of any sign and magnitude, with exact zeros now and then. `between` bounds them instead, each
    part of a complex number alike. `distinct` spaces them evenly, so that no two are tied.
    """
    generator = torch.Generator().manual_seed(draw(SEEDS))
    low, high = between or (-(magnitude := draw(MAGNITUDES)), magnitude)
    values = uniform(shape, make.dtype, low, high, generator, distinct=distinct)
    if not (between or distinct):
        values = with_zeros(values, draw(ZEROS), generator)
    return laid_out(values.to(make.device), draw(LAYOUTS)).requires_grad_(requires_grad)


@st.composite
def calls(draw: DrawFn, /, *args: Any, **kwargs: Any) -> SampleInput:
    """Draws the arguments of a call. Strategies among them are drawn from, and keywords that are None are left out."""

    def value(given: Any) -> Any:
        return draw(given) if isinstance(given, SearchStrategy) else given

    first, *rest = map(value, args)
    keywords = {name: found for name, given in kwargs.items() if (found := value(given)) is not None}
    return SampleInput(first, args=rest, kwargs=keywords)


def uniform(
    shape: Sequence[int],
    dtype: torch.dtype,
    low: float,
    high: float,
    generator: torch.Generator,
    *,
    distinct: bool = False,
) -> Tensor:
    count = math.prod(shape) * (2 if dtype.is_complex else 1)
    if distinct:
        shares = (torch.randperm(count, generator=generator).double() + 0.3) / max(count, 1)
    else:
        shares = torch.rand(count, generator=generator, dtype=torch.float64)
    values = low + (high - low) * shares
    if high > low and math.isfinite(high - low):
        digits = max(_DIGITS, len(str(count)) if distinct else 0) - math.floor(math.log10(high - low))
        values = values.round(decimals=min(digits, 300)).clamp(low, high)
    if dtype.is_complex:
        values = torch.view_as_complex(values.view(-1, 2))
    return values.to(dtype).view(tuple(shape))


def with_zeros(values: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """Zeroes about this share of the elements, and at least one."""
    if not share or not values.numel():
        return values
    lots = torch.rand(values.shape, generator=generator, dtype=torch.float64)
    return values.masked_fill((lots < share) | (lots == lots.min()), 0)


def laid_out(values: Tensor, layout: str) -> Tensor:
    """Puts the same values in other memory. A layout that the tensor cannot have leaves it contiguous."""
    order = list(range(values.ndim))
    if layout == "conjugated":
        return values.conj().resolve_conj().contiguous().conj()
    if layout == "strided" and order:
        wide = values.new_zeros(*values.shape[:-1], 2 * values.shape[-1])
        return wide[..., ::2].copy_(values).detach()
    if layout == "channels_last" and len(order) > 2:
        order.append(order.pop(1))
    elif layout == "transposed":
        order[-2:] = order[-2:][::-1]
    elif layout == "reversed":
        order.reverse()
    return torch.empty_permuted(values.shape, order, dtype=values.dtype, device=values.device).copy_(values)
