"""Borders of any width that the mode allows. A negative width crops."""

from hypothesis import strategies as st
from hypothesis.strategies import DrawFn

from gradaudit import Make, SampleInput
from gradaudit.strategies import calls, per_dim, tensors
from opinfos.strategies._common import extents, leading


@st.composite
def borders(draw: DrawFn, make: Make, mode: str) -> SampleInput:
    dims = draw(st.integers(1, 3))
    size, widths = draw(per_dim(extents(dims), dims)), list[int]()
    for n in reversed(size):
        widest = min(4, {"reflect": n - 1, "circular": n}.get(mode, 4))
        widths += draw(per_dim(st.integers(-min(2, (n - 1) // 2), widest), 2))
    value = st.sampled_from([None, 0.5, -3.0]) if mode == "constant" else None
    return draw(calls(tensors(make, draw(leading()) + size), tuple(widths), mode=mode, value=value))
