"""Resampling to any size, or by any factor."""

from hypothesis import strategies as st
from hypothesis.strategies import DrawFn

from gradaudit import Make, SampleInput
from gradaudit.strategies import calls, per_dim, tensors
from opinfos.strategies._common import FLAG, extents, leading

_WHOLE_PIXELS = ("nearest", "nearest-exact", "area")


@st.composite
def resamplings(
    draw: DrawFn, make: Make, mode: str, dims: int | None = None, *, antialias: bool | None = None
) -> SampleInput:
    dims = dims or draw(st.integers(1, 3))
    size = draw(per_dim(extents(dims), dims))
    target: dict[str, object] = {"size": per_dim(extents(dims), dims)}
    if draw(st.booleans()):
        # In hundredths, and large enough to leave a pixel.
        factors = [st.integers(max(30, -(-100 // n)), 250).map(lambda percent: percent / 100) for n in size]
        one_for_all = factors[size.index(min(size))]
        target = {"scale_factor": one_for_all | st.tuples(*factors), "recompute_scale_factor": FLAG}
    corners = None if mode in (*_WHOLE_PIXELS, "lanczos") else FLAG
    image = tensors(make, draw(leading(unbatched=False)) + size)
    return draw(calls(image, **target, mode=mode, align_corners=corners, antialias=antialias))
