"""Transforms of any length and along any dimensions."""

from hypothesis import strategies as st
from hypothesis.strategies import DrawFn

from gradaudit import Make, SampleInput
from gradaudit.strategies import calls, dims, optional, per_dim, shapes, sizes, tensors
from opinfos.strategies._common import FLAG

NORMS = st.sampled_from([None, "backward", "ortho", "forward"])


@st.composite
def signals(draw: DrawFn, make: Make, axes: int | None) -> SampleInput:
    """Draws calls of a transform along this many axes, or along any number."""
    ndim = draw(st.integers(axes or 1, 4))
    low = draw(st.sampled_from([2, 2, 2, 1]))  # the inverse of a one-sided transform refuses a single point
    signal, count = tensors(make, draw(shapes(ndim, low=low))), axes or draw(st.integers(1, ndim))
    along = dims(ndim, count)
    if axes == 1:
        return draw(calls(signal, n=optional(sizes(1, 33)), dim=optional(along.map(lambda d: d[0])), norm=NORMS))
    return draw(calls(signal, s=optional(shapes(count, high=9, most=64)), dim=optional(along), norm=NORMS))


@st.composite
def spectra(draw: DrawFn, make: Make) -> SampleInput:
    ndim = draw(st.integers(1, 4))
    along = dims(ndim, draw(st.integers(1, ndim)))
    return draw(calls(tensors(make, draw(shapes(ndim, low=draw(st.sampled_from([1, 1, 0]))))), dim=optional(along)))


@st.composite
def framings(draw: DrawFn, make: Make, n_fft: int) -> dict[str, object]:
    length = draw(st.integers(0, n_fft - 1).map(lambda less: n_fft - less))
    # istft divides by the overlapped squares of the window, so it stays away from zero.
    window = tensors(Make(make.device, make.dtype.to_real()), [length], between=(0.5, 1.5))
    return {"hop_length": sizes(1, length), "win_length": length, "window": window, "normalized": FLAG}


@st.composite
def waveforms(draw: DrawFn, make: Make) -> SampleInput:
    n_fft, batch = draw(sizes(1, 16)), draw(per_dim(sizes(1, 3), draw(st.integers(0, 1))))
    return draw(
        calls(
            tensors(make, [*batch, n_fft + draw(sizes(0, 32))]),
            n_fft,
            **draw(framings(make, n_fft)),
            center=FLAG,
            pad_mode=st.sampled_from([None, "constant", "replicate", "circular"]),
            onesided=None if make.dtype.is_complex else FLAG,
            return_complex=True,
        )
    )


@st.composite
def spectrograms(draw: DrawFn, make: Make) -> SampleInput:
    n_fft, onesided = draw(sizes(2, 16)), draw(st.booleans())
    batch = draw(per_dim(sizes(1, 3), draw(st.integers(0, 1))))
    framing = draw(framings(make, n_fft))
    return draw(
        calls(
            tensors(make, [*batch, n_fft // 2 + 1 if onesided else n_fft, draw(sizes(2, 8))]),
            n_fft,
            **framing,
            center=FLAG if framing["win_length"] == n_fft else None,  # or the ends lie under no window
            onesided=onesided,
            length=optional(sizes(1, 8)),
            return_complex=None if onesided else FLAG,
        )
    )
