"""Convolution and transposed convolution."""

from collections.abc import Iterator
from functools import partial

import torch

from gradaudit import DecorateInfo, Make, OpInfo, SampleInput
from opinfos import grids
from opinfos._common import ALL_CHECKS, ATOMICS, REAL_AND_COMPLEX, along_last, in_dims
from opinfos.strategies import drawn


def filters(make: Make, dims: int) -> Iterator[SampleInput]:
    along = partial(along_last, dims, others=1)
    image = make(1, 2, *along(3), layout="channels_last")
    yield SampleInput(image, make(2, 1, *along(2)), make(2), stride=2, padding=along(1, others=0), groups=2)
    yield SampleInput(make(1, *along(3), layout="noncontiguous"), make(1, 1, *along(2)), padding="same", dilation=2)
    yield SampleInput(make(1, 1, *[2] * dims), make(1, 1, *[2] * dims))


def transposed_filters(make: Make, dims: int) -> Iterator[SampleInput]:
    along = partial(along_last, dims, others=1)
    image, edge = make(1, 2, *along(2), layout="channels_last"), along(1, others=0)
    yield SampleInput(image, make(2, 1, *along(2)), make(2), stride=2, padding=edge, output_padding=edge, groups=2)
    yield SampleInput(make(1, *along(2), layout="noncontiguous"), make(1, 1, *along(2)), dilation=2)
    yield SampleInput(make(1, 1, *along(2)), make(1, 1, *[2] * dims))


def upsampling_filters(make: Make) -> Iterator[SampleInput]:
    yield from transposed_filters(make, 2)
    if not make.dtype.is_complex:
        # The head of a segmentation network: a frozen filter enlarges the scores of each of 21 classes.
        yield SampleInput(make(1, 21, 2, 2), make(21, 1, 16, 16, requires_grad=False), stride=8, groups=21)


conv = partial(OpInfo, dtypes=REAL_AND_COMPLEX, checks=ALL_CHECKS, cuda_nondet_tol=ATOMICS)

op_db = [
    conv(
        "nn.functional.conv1d",
        in_dims(1, filters),
        strategy=drawn("convolution.filters", 1),
        benchmarks=grids.filters(1),
    ),
    conv(
        "nn.functional.conv2d",
        in_dims(2, filters),
        strategy=drawn("convolution.filters", 2),
        benchmarks=grids.filters(2),
    ),
    conv(
        "nn.functional.conv3d",
        in_dims(3, filters),
        strategy=drawn("convolution.filters", 3),
        benchmarks=grids.filters(3),
    ),
    conv(
        "nn.functional.conv_transpose1d",
        in_dims(1, transposed_filters),
        strategy=drawn("convolution.filters", 1, transposed=True),
        benchmarks=grids.filters(1),
    ),
    conv(
        "nn.functional.conv_transpose2d",
        upsampling_filters,
        strategy=drawn("convolution.filters", 2, transposed=True),
        benchmarks=grids.filters(2),
        markers=[DecorateInfo("fast_mode", "too slow in full mode", dtypes=[torch.float64])],
    ),
    conv(
        "nn.functional.conv_transpose3d",
        in_dims(3, transposed_filters),
        strategy=drawn("convolution.filters", 3, transposed=True),
        benchmarks=grids.filters(3),
    ),
]
