"""What the families' strategies share."""

from hypothesis import strategies as st
from hypothesis.strategies import DrawFn, SearchStrategy

from gradaudit.strategies import optional, sizes

FLAG = optional(st.booleans())
BATCH = st.sampled_from([1, 1, 1, 1, 2, 2, 2, 3, 3, 0])


@st.composite
def leading(draw: DrawFn, channels: int | None = None, *, unbatched: bool = True) -> tuple[int, ...]:
    """Draws the batch and channel sizes of an image, or only the channels."""
    shape = draw(BATCH), channels or draw(sizes(1, 4) | sizes(1, 9))
    return shape[1:] if unbatched and draw(st.sampled_from([False, False, False, True])) else shape


def extents(dims: int, low: int = 1) -> SearchStrategy[int]:
    """Draws a spatial size that keeps an image of this many dimensions at some hundreds of elements."""
    return sizes(low, low + (32, 11, 4)[dims - 1])
