"""Windows of any size, stride, padding and dilation."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from hypothesis.strategies import DrawFn

from gradaudit import Make, SampleInput
from gradaudit.strategies import calls, optional, per_dim, sizes, tensors
from opinfos.strategies._common import FLAG, extents, leading


class Windows(NamedTuple):
    """One number per spatial dimension in each field."""

    size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


@st.composite
def windows(draw: DrawFn, dims: int, *, padded: bool = True, dilated: bool = True) -> Windows:
    """Draws windows of which at least one fits into the padded input. The padding is at most half a kernel."""
    axes = []
    for _ in range(dims):
        kernel, stride = draw(sizes(1, 5 - dims // 2)), draw(sizes(1, 3))
        padding = draw(sizes(0, kernel // 2)) if padded else 0
        dilation = draw(sizes(1, 3 - dims // 3)) if dilated else 1
        least = max(1, dilation * (kernel - 1) + 1 - 2 * padding)
        axes.append((draw(extents(dims, least)), kernel, stride, padding, dilation))
    return Windows(*zip(*axes, strict=True))


@st.composite
def max_windows(draw: DrawFn, make: Make, dims: int) -> SampleInput:
    size, *window = draw(windows(dims))
    image = tensors(make, draw(leading()) + size, distinct=True)
    return draw(calls(image, *window, ceil_mode=FLAG, return_indices=FLAG))


@st.composite
def average_windows(draw: DrawFn, make: Make, dims: int) -> SampleInput:
    size, kernel, stride, padding, _ = draw(windows(dims, dilated=False))
    if dims == 3:  # this one wants room for a kernel without the padding
        size = tuple(map(max, size, kernel))
    image, divisor = tensors(make, draw(leading()) + size), optional(sizes(1, 5)) if dims > 1 else None
    return draw(calls(image, kernel, stride, padding, ceil_mode=FLAG, count_include_pad=FLAG, divisor_override=divisor))


@st.composite
def adaptive_windows(draw: DrawFn, make: Make, dims: int) -> SampleInput:
    size = per_dim(extents(dims), dims)
    return draw(calls(tensors(make, draw(leading()) + draw(size), distinct=True), size))


@st.composite
def norm_windows(draw: DrawFn, make: Make, dims: int) -> SampleInput:
    size, kernel, stride, *_ = draw(windows(dims, padded=False, dilated=False))
    power = draw(st.sampled_from([2.0, 1.0, 1.5, 3.0, 4.0]))
    image = tensors(make, draw(leading()) + size, between=(0.1, 2.0) if power % 2 else None)
    return draw(calls(image, power, kernel if dims > 1 else kernel[0], stride, ceil_mode=FLAG))


@st.composite
def fractional_windows(draw: DrawFn, make: Make, dims: int) -> SampleInput:
    kernel, output = draw(per_dim(sizes(1, 3), dims)), draw(per_dim(sizes(1, 7 - dims), dims))
    size = [k + o + draw(sizes(dims - 3, 2)) for k, o in zip(kernel, output, strict=True)]
    planes = draw(leading(unbatched=False))
    offsets = tensors(make, [*planes, dims], between=(0.0, 0.99), requires_grad=False)
    image = tensors(make, [*planes, *size], distinct=True)
    return draw(calls(image, kernel, output_size=output, return_indices=FLAG, _random_samples=offsets))


@st.composite
def maxima(draw: DrawFn, make: Make, dims: int) -> SampleInput:
    """Draws the indices that max pooling gives. They repeat where its windows overlap."""
    size, kernel, stride, padding, _ = draw(windows(dims, dilated=False))
    source = draw(tensors(Make(make.device, torch.float64), draw(leading()) + size, distinct=True))
    source = source.clone(memory_format=torch.contiguous_format)  # pooling refuses some layouts
    indices = getattr(F, f"max_pool{dims}d")(source, kernel, stride, padding, return_indices=True)[1]
    return draw(calls(tensors(make, indices.shape), indices, kernel, stride, padding, output_size=size))
