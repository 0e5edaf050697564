"""Benchmark grids. A short one has a point or two of ordinary size; a long one crosses sizes with options."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F

from gradaudit import Grid, Make, SampleInput

Shape = tuple[int, ...]

# By the number of spatial dimensions. The first is the short grid's.
_FEATURE_MAPS: dict[int, list[Shape]] = {
    1: [(1000, 10, 36), (8, 64, 4096)],
    2: [(4, 32, 56, 56), (16, 64, 112, 112)],
    3: [(2, 16, 8, 28, 28), (4, 32, 16, 56, 56)],
}
_IMAGES: dict[int, list[Shape]] = {
    1: [(4, 64, 256), (8, 256, 1024)],
    2: [(16, 16, 28, 28), (8, 64, 56, 56)],  # torch gives NNPACK no batch under 16
    3: [(1, 16, 8, 14, 14), (4, 32, 16, 28, 28)],
}
_SIGNALS: dict[int, list[Shape]] = {
    1: [(64, 1024), (64, 1021), (8, 65536)],  # 1021 is prime, which is the worst length for a transform
    2: [(4, 128, 128), (4, 127, 127), (4, 512, 512)],
    3: [(32, 32, 32), (31, 31, 31), (128, 128, 128)],
}


def _grids(sample: Callable[..., SampleInput], **axes: Sequence[object]) -> list[Grid]:
    """Makes both grids. The short one has the first value on each axis."""
    return [Grid("short", sample, {name: values[:1] for name, values in axes.items()}), Grid("long", sample, axes)]


def windows(dims: int) -> list[Grid]:
    return _grids(
        lambda make, shape, kernel: SampleInput(make(*shape), kernel, stride=kernel),
        shape=_FEATURE_MAPS[dims],
        kernel=[2, 3],
    )


def adaptive_windows(dims: int) -> list[Grid]:
    return _grids(lambda make, shape, size: SampleInput(make(*shape), size), shape=_FEATURE_MAPS[dims], size=[4, 1, 7])


def norm_windows(dims: int) -> list[Grid]:
    def sample(make: Make, shape: Shape, norm: float) -> SampleInput:
        return SampleInput(make(*shape, low=0.5, high=1.5), norm, 2)

    return _grids(sample, shape=_FEATURE_MAPS[dims], norm=[2, 1.5])


def fractional_windows(dims: int) -> list[Grid]:
    def sample(make: Make, shape: Shape, kernel: int) -> SampleInput:
        return SampleInput(make(*shape), kernel, output_ratio=[0.5] * dims)

    return _grids(sample, shape=_FEATURE_MAPS[dims], kernel=[2, 3])


def maxima(dims: int) -> list[Grid]:
    def sample(make: Make, shape: Shape) -> SampleInput:
        source = make(*shape, dtype=torch.float32, requires_grad=False)
        indices = getattr(F, f"max_pool{dims}d")(source, 2, return_indices=True)[1]
        return SampleInput(make(*indices.shape), indices, 2)

    return _grids(sample, shape=_FEATURE_MAPS[dims])


def _filtered(make: Make, shape: Shape, kernel: int, stride: int) -> SampleInput:
    """Makes as many channels out as in, so that the same filters serve a transposed convolution."""
    channels, sides = shape[1], [kernel] * (len(shape) - 2)
    return SampleInput(make(*shape), make(channels, channels, *sides), make(channels), stride=stride)


def filters(dims: int) -> list[Grid]:
    shapes, grid = _IMAGES[dims], partial(Grid, sample=_filtered)
    return [
        grid("short", axes={"shape": shapes[:1], "kernel": [3], "stride": [1, 2]}),
        grid("long", axes={"shape": shapes[:1], "kernel": [1, 3], "stride": [1, 2]}),
        grid("long", axes={"shape": shapes[1:], "kernel": [1, 3], "stride": [1, 2]}, leave_out={"cpu": ["backward"]}),
    ]


def signals(dims: int) -> list[Grid]:
    return _grids(lambda make, shape: SampleInput(make(*shape)), shape=_SIGNALS[dims])


def _window(make: Make, length: int) -> torch.Tensor:
    return make(length, low=0.5, high=1.5, dtype=make.dtype.to_real(), requires_grad=False)


def waveforms() -> list[Grid]:
    def sample(make: Make, shape: Shape, n_fft: int) -> SampleInput:
        return SampleInput(make(*shape), n_fft=n_fft, window=_window(make, n_fft), return_complex=True)

    return _grids(sample, shape=[(2, 16000), (16, 160000)], n_fft=[512, 400])


def spectrograms() -> list[Grid]:
    def sample(make: Make, frames: int, n_fft: int) -> SampleInput:
        return SampleInput(make(2, n_fft // 2 + 1, frames), n_fft=n_fft, window=_window(make, n_fft))

    return _grids(sample, frames=[128, 2048], n_fft=[512, 400])
