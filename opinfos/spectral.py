"""Fourier transforms, their shifts, and the short-time transform."""

from collections.abc import Iterator
from functools import partial

import torch

from gradaudit import DecorateInfo, Make, OpInfo, SampleInput
from opinfos import grids
from opinfos._common import ALL_CHECKS, ATOMICS, REAL_AND_COMPLEX
from opinfos.strategies import drawn

SLOW_GRADGRAD = DecorateInfo("skip", "gradgrad is quite slow", checks=["gradgrad"])


def signals_1d(make: Make) -> Iterator[SampleInput]:
    # A one-sided transform has a Nyquist term only at even lengths, so both parities appear.
    yield SampleInput(make(4))
    yield SampleInput(make(3), n=5, norm="ortho")
    yield SampleInput(make(3, 2, layout="noncontiguous"), n=2, dim=0, norm="forward")


def signals_2d(make: Make) -> Iterator[SampleInput]:
    yield SampleInput(make(2, 3))
    yield SampleInput(make(3, 2), s=(2, 3), norm="ortho")
    yield SampleInput(make(2, 1, 3, layout="noncontiguous"), dim=(2, 0), norm="forward")


def signals_nd(make: Make) -> Iterator[SampleInput]:
    yield SampleInput(make(2, 2, 2))
    yield SampleInput(make(3, 2), s=(2, 3), dim=(0, 1), norm="ortho")
    yield SampleInput(make(3, 2, layout="noncontiguous"), dim=(0,), norm="forward")


def spectra(make: Make) -> Iterator[SampleInput]:
    # The two shifts differ only at odd lengths.
    yield SampleInput(make(5))
    yield SampleInput(make(2, 3), dim=1)
    yield SampleInput(make(3, 1, 2, layout="noncontiguous"), dim=(0, 2))


def window(make: Make, length: int) -> torch.Tensor:
    # istft divides by the overlapped squares of the window, so it stays away from zero.
    return make(length, low=0.5, high=1.5, dtype=make.dtype.to_real())


def waveforms(make: Make) -> Iterator[SampleInput]:
    sample = partial(SampleInput, n_fft=4, return_complex=True)
    yield sample(make(6), hop_length=2, window=window(make, 4))
    yield sample(make(2, 5), window=window(make, 4), center=False, normalized=True, onesided=False)
    strided = make(5, layout="noncontiguous")
    yield sample(strided, hop_length=3, win_length=3, window=window(make, 3), pad_mode="constant")


def spectrograms(make: Make) -> Iterator[SampleInput]:
    sample = partial(SampleInput, n_fft=4, hop_length=2)
    yield sample(make(3, 3), window=window(make, 4))
    yield sample(make(1, 4, 2), window=window(make, 4), center=False, onesided=False, return_complex=True)
    strided = make(3, 3, layout="noncontiguous")
    yield sample(strided, win_length=3, window=window(make, 3), normalized=True, length=3)


any_1d, any_2d, any_nd = (drawn("spectral.signals", axes) for axes in (1, 2, None))
any_shift = drawn("spectral.spectra")

real_input = partial(OpInfo, checks=ALL_CHECKS)
any_input = partial(real_input, dtypes=REAL_AND_COMPLEX)

op_db = [
    any_input("fft.fft", signals_1d, strategy=any_1d, benchmarks=grids.signals(1), markers=[SLOW_GRADGRAD]),
    any_input("fft.fft2", signals_2d, strategy=any_2d, benchmarks=grids.signals(2), markers=[SLOW_GRADGRAD]),
    any_input("fft.fftn", signals_nd, strategy=any_nd, benchmarks=grids.signals(3), markers=[SLOW_GRADGRAD]),
    any_input("fft.ifft", signals_1d, strategy=any_1d, benchmarks=grids.signals(1), markers=[SLOW_GRADGRAD]),
    any_input("fft.ifft2", signals_2d, strategy=any_2d, benchmarks=grids.signals(2), markers=[SLOW_GRADGRAD]),
    any_input("fft.ifftn", signals_nd, strategy=any_nd, benchmarks=grids.signals(3), markers=[SLOW_GRADGRAD]),
    real_input("fft.rfft", signals_1d, strategy=any_1d, benchmarks=grids.signals(1), markers=[SLOW_GRADGRAD]),
    real_input("fft.rfft2", signals_2d, strategy=any_2d, benchmarks=grids.signals(2), markers=[SLOW_GRADGRAD]),
    real_input("fft.rfftn", signals_nd, strategy=any_nd, benchmarks=grids.signals(3), markers=[SLOW_GRADGRAD]),
    any_input("fft.irfft", signals_1d, strategy=any_1d, benchmarks=grids.signals(1), markers=[SLOW_GRADGRAD]),
    any_input("fft.irfft2", signals_2d, strategy=any_2d, benchmarks=grids.signals(2), markers=[SLOW_GRADGRAD]),
    any_input("fft.irfftn", signals_nd, strategy=any_nd, benchmarks=grids.signals(3), markers=[SLOW_GRADGRAD]),
    any_input("fft.hfft", signals_1d, strategy=any_1d, benchmarks=grids.signals(1), markers=[SLOW_GRADGRAD]),
    any_input("fft.hfft2", signals_2d, strategy=any_2d, benchmarks=grids.signals(2), markers=[SLOW_GRADGRAD]),
    any_input("fft.hfftn", signals_nd, strategy=any_nd, benchmarks=grids.signals(3), markers=[SLOW_GRADGRAD]),
    real_input("fft.ihfft", signals_1d, strategy=any_1d, benchmarks=grids.signals(1), markers=[SLOW_GRADGRAD]),
    real_input("fft.ihfft2", signals_2d, strategy=any_2d, benchmarks=grids.signals(2), markers=[SLOW_GRADGRAD]),
    real_input("fft.ihfftn", signals_nd, strategy=any_nd, benchmarks=grids.signals(3), markers=[SLOW_GRADGRAD]),
    any_input("fft.fftshift", spectra, strategy=any_shift, benchmarks=grids.signals(2), markers=[SLOW_GRADGRAD]),
    any_input("fft.ifftshift", spectra, strategy=any_shift, benchmarks=grids.signals(2), markers=[SLOW_GRADGRAD]),
    any_input(
        "stft", waveforms, strategy=drawn("spectral.waveforms"), cuda_nondet_tol=ATOMICS, benchmarks=grids.waveforms()
    ),
    OpInfo(
        "istft",
        spectrograms,
        strategy=drawn("spectral.spectrograms"),
        dtypes=[torch.complex128],
        checks=ALL_CHECKS,
        cuda_nondet_tol=ATOMICS,
        benchmarks=grids.spectrograms(),
    ),
]
