"""What the families share."""

from collections.abc import Callable, Iterator

import torch

from gradaudit import Make, SampleInput
from gradaudit.ops.samples import Layout

REAL_AND_COMPLEX = (torch.float64, torch.complex128)
ALL_CHECKS = ("grad", "gradgrad", "forward_ad", "fwgrad_bwgrad")

# A CUDA backward that adds with atomics, or goes through cuDNN, rounds differently from run to run.
ATOMICS = 1e-12

Samples = Callable[[Make], Iterator[SampleInput]]


def in_dims(dims: int, samples: Callable[[Make, int], Iterator[SampleInput]]) -> Samples:
    """Fixes the number of spatial dimensions."""
    return lambda make: samples(make, dims)


def along_last(dims: int, last: int, *, others: int) -> tuple[int, ...]:
    """Gives a size per dimension. Only the last is large, which keeps 3-D samples cheap and shows swapped axes."""
    return (*[others] * (dims - 1), last)


def distinct(make: Make, *shape: int, layout: Layout = "contiguous") -> torch.Tensor:
    """Spaces values evenly, in random order: no maximum is tied and no variance is near zero."""
    tensor = make(*shape, layout=layout)
    count = tensor.numel()
    tensor.detach().copy_(torch.linspace(-1, 1, count)[torch.randperm(count)].view(shape))
    return tensor
