"""Max, average, adaptive, Lp and fractional pooling, and unpooling."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from gradaudit import DecorateInfo, Make, OpInfo, SampleInput
from opinfos import grids
from opinfos._common import ALL_CHECKS, ATOMICS, along_last, distinct, in_dims
from opinfos.strategies import drawn


def max_windows(make: Make, dims: int) -> Iterator[SampleInput]:
    # Every window holds an input element: one that lies wholly in the padding crashes torch's backward.
    size, kernel = along_last(dims, 5, others=2), along_last(dims, 2, others=1)
    yield SampleInput(distinct(make, 2, 1, *size), 2)
    yield SampleInput(distinct(make, 1, 2, *size, layout="channels_last"), 3, stride=2, padding=1)
    yield SampleInput(distinct(make, 1, *size, layout="noncontiguous"), kernel, stride=1, dilation=2)
    yield SampleInput(distinct(make, 1, 1, *size), 2, ceil_mode=True, return_indices=True)


def feature_maps(make: Make) -> Iterator[SampleInput]:
    yield from max_windows(make, 2)
    # The widest window of a detector's spatial pyramid. A channel's 256 values stay distinct in bfloat16.
    channels = torch.stack([distinct(make, 16, 16) for _ in range(14)])
    yield SampleInput(channels.detach().requires_grad_(), 13, stride=1, padding=6)


def average_windows(make: Make, dims: int) -> Iterator[SampleInput]:
    size, kernel = along_last(dims, 5, others=2), along_last(dims, 3, others=2)
    # With padding, CUDA's backward of this layout is wrong in two dimensions (pytorch/pytorch#188344).
    image = make(1, 2, *size, layout="channels_last")
    yield SampleInput(image, kernel, stride=2, padding=0 if image.is_cuda and dims == 2 else 1)
    yield SampleInput(make(1, *size, layout="noncontiguous"), 2, stride=1, padding=1, count_include_pad=False)
    yield SampleInput(make(2, 1, *size), 2, ceil_mode=True)
    if dims > 1:
        yield SampleInput(make(1, 1, *size), 2, divisor_override=3)


def volumes(make: Make) -> Iterator[SampleInput]:
    yield from average_windows(make, 3)
    yield SampleInput(make(1, 1, 12, 12, 12), 11, stride=1, padding=5)  # the local means of a 3-D SSIM loss


def adaptive_windows(make: Make, dims: int) -> Iterator[SampleInput]:
    # Windows overlap where the output size does not divide the input size.
    size = along_last(dims, 5, others=2)
    yield SampleInput(distinct(make, 1, 2, *size, layout="channels_last"), along_last(dims, 3, others=1))
    yield SampleInput(distinct(make, 1, *size, layout="noncontiguous"), along_last(dims, 6, others=1))
    yield SampleInput(distinct(make, 2, 1, *size), 1)


def norm_windows(make: Make, dims: int) -> Iterator[SampleInput]:
    # Fractional powers need positive inputs, and a norm has a kink at zero.
    positive, size = partial(make, low=0.5, high=1.5), along_last(dims, 3, others=2)
    yield SampleInput(positive(1, 2, *size, layout="channels_last"), 2, 2)
    yield SampleInput(positive(1, *size, layout="noncontiguous"), 1.5, 2, stride=1)
    yield SampleInput(positive(1, 1, *size), 3, 2, ceil_mode=True)


def fractional_windows(make: Make, dims: int) -> Iterator[SampleInput]:
    # Without given offsets, every call would draw new windows.
    offsets = partial(make, low=0, high=0.9, requires_grad=False)
    size, kernel = along_last(dims, 5, others=2), along_last(dims, 2, others=1)
    yield SampleInput(
        distinct(make, 1, 2, *size, layout="channels_last"),
        kernel,
        output_size=along_last(dims, 3, others=1),
        _random_samples=offsets(1, 2, dims),
    )
    yield SampleInput(
        distinct(make, 1, 1, *size, layout="noncontiguous"),
        kernel,
        output_ratio=[0.5] * dims,
        return_indices=True,
        _random_samples=offsets(1, 1, dims),
    )


def maxima(make: Make, dims: int) -> Iterator[SampleInput]:
    def indices(*shape: int, padding: int = 0) -> torch.Tensor:
        # The windows are disjoint, so no index repeats.
        pool, source = getattr(F, f"max_pool{dims}d"), make(*shape, dtype=torch.float32)
        found: torch.Tensor = pool(source, 2, padding=padding, return_indices=True)[1]
        return found

    size = along_last(dims, 5, others=2)
    batched, padded = indices(1, 2, *size), indices(1, *[2] * dims, padding=1)
    yield SampleInput(make(*batched.shape, layout="channels_last"), batched, 2, output_size=size)
    yield SampleInput(make(*padded.shape, layout="noncontiguous"), padded, 2, stride=2, padding=1)


def repeated_index(make: Make) -> Iterator[SampleInput]:
    yield SampleInput(make(1, 1, 3), torch.tensor([[[1, 1, 4]]], device=make.device), 2)


pool = partial(OpInfo, checks=ALL_CHECKS)
atomic_pool = partial(pool, cuda_nondet_tol=ATOMICS)

op_db = [
    pool(
        "nn.functional.max_pool1d",
        in_dims(1, max_windows),
        strategy=drawn("pooling.max_windows", 1),
        benchmarks=grids.windows(1),
    ),
    pool(
        "nn.functional.max_pool2d",
        feature_maps,
        strategy=drawn("pooling.max_windows", 2),
        benchmarks=grids.windows(2),
        markers=[DecorateInfo("fast_mode", "full mode takes too long")],
    ),
    atomic_pool(
        "nn.functional.max_pool3d",
        in_dims(3, max_windows),
        strategy=drawn("pooling.max_windows", 3),
        benchmarks=grids.windows(3),
    ),
    pool(
        "nn.functional.avg_pool1d",
        in_dims(1, average_windows),
        strategy=drawn("pooling.average_windows", 1),
        benchmarks=grids.windows(1),
    ),
    pool(
        "nn.functional.avg_pool2d",
        in_dims(2, average_windows),
        strategy=drawn("pooling.average_windows", 2),
        benchmarks=grids.windows(2),
    ),
    atomic_pool(
        "nn.functional.avg_pool3d",
        volumes,
        strategy=drawn("pooling.average_windows", 3),
        benchmarks=grids.windows(3),
        markers=[
            DecorateInfo("fast_mode", "full mode is very slow", checks=["grad", "forward_ad"]),
            DecorateInfo("skip", "second-order checks are too slow", checks=["gradgrad", "fwgrad_bwgrad"]),
        ],
    ),
    atomic_pool(
        "nn.functional.adaptive_max_pool1d",
        in_dims(1, adaptive_windows),
        strategy=drawn("pooling.adaptive_windows", 1),
        benchmarks=grids.adaptive_windows(1),
    ),
    atomic_pool(
        "nn.functional.adaptive_max_pool2d",
        in_dims(2, adaptive_windows),
        strategy=drawn("pooling.adaptive_windows", 2),
        benchmarks=grids.adaptive_windows(2),
    ),
    atomic_pool(
        "nn.functional.adaptive_max_pool3d",
        in_dims(3, adaptive_windows),
        strategy=drawn("pooling.adaptive_windows", 3),
        benchmarks=grids.adaptive_windows(3),
    ),
    atomic_pool(
        "nn.functional.adaptive_avg_pool1d",
        in_dims(1, adaptive_windows),
        strategy=drawn("pooling.adaptive_windows", 1),
        benchmarks=grids.adaptive_windows(1),
    ),
    atomic_pool(
        "nn.functional.adaptive_avg_pool2d",
        in_dims(2, adaptive_windows),
        strategy=drawn("pooling.adaptive_windows", 2),
        benchmarks=grids.adaptive_windows(2),
    ),
    atomic_pool(
        "nn.functional.adaptive_avg_pool3d",
        in_dims(3, adaptive_windows),
        strategy=drawn("pooling.adaptive_windows", 3),
        benchmarks=grids.adaptive_windows(3),
    ),
    pool(
        "nn.functional.lp_pool1d",
        in_dims(1, norm_windows),
        strategy=drawn("pooling.norm_windows", 1),
        benchmarks=grids.norm_windows(1),
    ),
    pool(
        "nn.functional.lp_pool2d",
        in_dims(2, norm_windows),
        strategy=drawn("pooling.norm_windows", 2),
        benchmarks=grids.norm_windows(2),
    ),
    atomic_pool(
        "nn.functional.lp_pool3d",
        in_dims(3, norm_windows),
        strategy=drawn("pooling.norm_windows", 3),
        benchmarks=grids.norm_windows(3),
    ),
    atomic_pool(
        "nn.functional.fractional_max_pool2d",
        in_dims(2, fractional_windows),
        strategy=drawn("pooling.fractional_windows", 2),
        benchmarks=grids.fractional_windows(2),
    ),
    atomic_pool(
        "nn.functional.fractional_max_pool3d",
        in_dims(3, fractional_windows),
        strategy=drawn("pooling.fractional_windows", 3),
        benchmarks=grids.fractional_windows(3),
    ),
    pool(
        "nn.functional.max_unpool1d",
        in_dims(1, maxima),
        strategy=drawn("pooling.maxima", 1),
        benchmarks=grids.maxima(1),
    ),
    pool(
        "nn.functional.max_unpool2d",
        in_dims(2, maxima),
        strategy=drawn("pooling.maxima", 2),
        benchmarks=grids.maxima(2),
    ),
    pool(
        "nn.functional.max_unpool3d",
        in_dims(3, maxima),
        strategy=drawn("pooling.maxima", 3),
        benchmarks=grids.maxima(3),
    ),
    pool(
        "nn.functional.max_unpool1d.repeated_index",
        repeated_index,
        op=F.max_unpool1d,
        markers=[
            DecorateInfo(
                "xfail", "an overwritten value still gets a gradient (pytorch/pytorch#80204)", checks=["grad"]
            ),
        ],
    ),
]
