"""Every mode of `interpolate`."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from gradaudit import DecorateInfo, Make, OpInfo, SampleInput
from opinfos._common import ALL_CHECKS, ATOMICS, Samples, along_last
from opinfos.strategies import drawn


def pixels(mode: str) -> Samples:
    """Gives samples for the modes that copy or average whole pixels, which work in any dimension."""

    def samples(make: Make) -> Iterator[SampleInput]:
        sample = partial(SampleInput, mode=mode)
        yield sample(make(2, 1, 3, layout="noncontiguous"), size=5)
        yield sample(make(1, 2, 2, 4, layout="channels_last"), size=(3, 3))
        yield sample(make(1, 1, 1, 2, 2), scale_factor=2)
        yield sample(make(1, 1, 4), scale_factor=1.7, recompute_scale_factor=True)

    return samples


def blended(mode: str, dims: int, *, antialias: bool = False) -> Samples:
    """Gives samples for the modes that weigh neighbours, each of which has one dimension."""

    def samples(make: Make) -> Iterator[SampleInput]:
        sample, along = partial(SampleInput, mode=mode, antialias=antialias), partial(along_last, dims)
        yield sample(make(1, 2, *along(4, others=2), layout="channels_last"), size=along(3, others=1))
        yield sample(make(1, 1, *[2] * dims, layout="noncontiguous"), size=3, align_corners=mode != "lanczos")
        yield sample(make(1, 1, *along(3, others=1)), scale_factor=1.7)

    return samples


def nearest_at_same_size(make: Make) -> Iterator[SampleInput]:
    yield SampleInput(make(1, 1, 4), scale_factor=1.2)


def bicubic_at_same_size(make: Make) -> Iterator[SampleInput]:
    yield SampleInput(make(1, 1, 3, 3), scale_factor=1.2, mode="bicubic")


resize = partial(OpInfo, op=F.interpolate, checks=ALL_CHECKS, cuda_nondet_tol=ATOMICS)

op_db = [
    resize(
        "nn.functional.interpolate.nearest", pixels("nearest"), strategy=drawn("interpolation.resamplings", "nearest")
    ),
    resize(
        "nn.functional.interpolate.nearest-exact",
        pixels("nearest-exact"),
        strategy=drawn("interpolation.resamplings", "nearest-exact"),
    ),
    resize("nn.functional.interpolate.area", pixels("area"), strategy=drawn("interpolation.resamplings", "area")),
    resize(
        "nn.functional.interpolate.linear",
        blended("linear", 1),
        strategy=drawn("interpolation.resamplings", "linear", 1),
    ),
    resize(
        "nn.functional.interpolate.bilinear",
        blended("bilinear", 2),
        strategy=drawn("interpolation.resamplings", "bilinear", 2),
    ),
    resize(
        "nn.functional.interpolate.bicubic",
        blended("bicubic", 2),
        strategy=drawn("interpolation.resamplings", "bicubic", 2),
    ),
    resize(
        "nn.functional.interpolate.trilinear",
        blended("trilinear", 3),
        strategy=drawn("interpolation.resamplings", "trilinear", 3),
    ),
    resize(
        "nn.functional.interpolate.bilinear_antialias",
        blended("bilinear", 2, antialias=True),
        strategy=drawn("interpolation.resamplings", "bilinear", 2, antialias=True),
    ),
    resize(
        "nn.functional.interpolate.bicubic_antialias",
        blended("bicubic", 2, antialias=True),
        strategy=drawn("interpolation.resamplings", "bicubic", 2, antialias=True),
    ),
    resize(
        "nn.functional.interpolate.nearest_scale_factor",
        nearest_at_same_size,
        markers=[
            DecorateInfo(
                "xfail",
                "forward and backward pick different pixels for a scale factor",
                checks=["grad", "gradgrad"],
                devices=["cpu"],
            )
        ],
    ),
    resize(
        "nn.functional.interpolate.bicubic_same_size",
        bicubic_at_same_size,
        markers=[
            DecorateInfo(
                "xfail",
                "at an unchanged size the backward copies, but the forward resamples",
                checks=["grad", "gradgrad"],
                devices=["cpu"],
            )
        ],
    ),
]

if hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"):  # torch 2.11 lacks this mode
    op_db.append(
        resize(
            "nn.functional.interpolate.lanczos",
            blended("lanczos", 2, antialias=True),
            strategy=drawn("interpolation.resamplings", "lanczos", 2, antialias=True),
            markers=[DecorateInfo("skip", "Lanczos resampling has no CUDA kernel", devices=["cuda"])],
        )
    )
