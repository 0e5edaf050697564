"""Filters of any size, stride, padding, dilation and grouping."""

from hypothesis import strategies as st
from hypothesis.strategies import DrawFn

from gradaudit import Make, SampleInput
from gradaudit.strategies import calls, optional, sizes, tensors
from opinfos.strategies._common import leading
from opinfos.strategies.pooling import windows


@st.composite
def filters(draw: DrawFn, make: Make, dims: int, *, transposed: bool = False) -> SampleInput:
    size, kernel, stride, padding, dilation = draw(windows(dims))
    groups, inputs, outputs = (draw(sizes(1, 4 - (dims + 1) // 2)) for _ in range(3))  # the last two per group
    options: dict[str, object] = {"stride": stride, "padding": padding}
    if transposed:
        channels = groups * inputs, outputs
        size = tuple((n + s - 1) // s for n, s in zip(size, stride, strict=True))
        options["output_padding"] = tuple(draw(sizes(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True))
    else:
        channels = groups * outputs, inputs
        options = draw(st.sampled_from([options, options, options, {"padding": "same"}]))
    image, weight = tensors(make, draw(leading(groups * inputs)) + size), tensors(make, channels + kernel)
    bias = optional(tensors(make, [groups * outputs]))
    return draw(calls(image, weight, bias=bias, **options, dilation=dilation, groups=groups))
