"""The checker's own random numbers. They never come from the user's generators."""

import zlib
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from gradaudit.check.differences.layout import dense

HEAVIEST = 2.0  # no weight is larger
LIGHTEST = 0.25
LIGHT = 2  # a probe's first directions and cotangents have light weights
_WINDOWS = 2**17  # in a table; no window is longer than this either
_SIGNS_AND_FRACTIONS = 0x807FFFF8_807FFFF8 - 2**64  # of two float32s, as an int64. With 20 bits, x + step * u is exact
_EXPONENTS_OF_ONE = 0x3F800000_3F800000


def home_of(tensor: Tensor) -> torch.device:
    """Gives the device for the checker's own arithmetic, which needs float64."""
    return torch.device("cpu") if tensor.is_mps else tensor.device


def seed_from(tensors: Sequence[Tensor]) -> int:
    """Makes a seed, so that the same inputs repeat a check exactly and other inputs get other probes."""
    values = (dense(t.detach()) for t in tensors[:2])
    summary = [(tuple(v.shape), (v.to(torch.cfloat) if v.dtype is torch.complex32 else v).sum().item()) for v in values]
    return zlib.crc32(repr(summary).encode())


class Draws:
    """A stream of weights. They are windows on a shared table, so they must not be written to."""

    def __init__(self, seed: int, device: torch.device, purpose: str = "") -> None:
        self._state = zlib.crc32(f"{seed}{purpose}".encode())
        self._device = device

    def weights(self, size: int, *, light: bool = False) -> Tensor:
        """Draws random signs with sizes from 1 to 2, which hide no entry. `light` ones, from 1/4, cancel less."""
        if size > _WINDOWS:
            return _generate(size, self._next(), light, self._device)
        start = self._next() % _WINDOWS
        return _table(light, self._device)[start : start + size]

    def like(self, tensor: Tensor) -> Tensor:
        """Draws a contiguous tensor of the same kind, with real and imaginary parts from 0.5 to 1 in size."""
        values = self.weights(tensor.numel()) * 0.5
        if tensor.is_complex():
            values = torch.complex(values, self.weights(tensor.numel()) * 0.5)
        return values.view(tensor.shape).to(tensor.dtype).to(tensor.device).detach()

    def _next(self) -> int:
        self._state = (self._state * 6364136223846793005 + 1442695040888963407) % 2**64  # Knuth's generator
        return self._state >> 32


@cache
def _table(light: bool, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return _generate(2 * _WINDOWS, light, light, device)


def _generate(size: int, seed: int, light: bool, device: torch.device) -> Tensor:
    bits = torch.empty((size + 1) // 2, dtype=torch.int64, device=device)
    bits.random_(-(2**63), None, generator=torch.Generator(device).manual_seed(int(seed)))
    weights = bits.bitwise_and_(_SIGNS_AND_FRACTIONS).bitwise_or_(_EXPONENTS_OF_ONE).view(torch.float32)[:size]
    if light:
        span = HEAVIEST - LIGHTEST
        weights = weights.sign().mul_(LIGHTEST - span).add_(weights, alpha=span)
    return weights.double()
