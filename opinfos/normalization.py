"""Batch, instance, layer, group, RMS and local response normalization."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from gradaudit import DecorateInfo, Make, OpInfo, SampleInput
from opinfos._common import ALL_CHECKS, ATOMICS, REAL_AND_COMPLEX, distinct
from opinfos.strategies import drawn


def running_statistics(make: Make, channels: int) -> tuple[torch.Tensor, torch.Tensor]:
    return make(channels, requires_grad=False), make(channels, low=0.5, high=1.5, requires_grad=False)


def batches(make: Make) -> Iterator[SampleInput]:
    # Training would update running statistics at every call, so it gets none.
    image = distinct(make, 1, 2, 2, 2, layout="channels_last")
    yield SampleInput(image, None, None, make(2), make(2), training=True)
    yield SampleInput(distinct(make, 4, 2, layout="noncontiguous"), None, None, training=True, eps=0.1)
    yield SampleInput(make(2, 2, 2), *running_statistics(make, 2), make(2), make(2))


def instances(make: Make) -> Iterator[SampleInput]:
    yield SampleInput(distinct(make, 1, 2, 2, 2, layout="channels_last"), weight=make(2), bias=make(2))
    yield SampleInput(distinct(make, 2, 1, 4, layout="noncontiguous"), eps=0.1)
    yield SampleInput(make(2, 2, 2), *running_statistics(make, 2), make(2), make(2), use_input_stats=False)


def layers(make: Make) -> Iterator[SampleInput]:
    yield SampleInput(distinct(make, 2, 4), (4,), make(4), make(4))
    yield SampleInput(distinct(make, 1, 2, 2, 2, layout="channels_last"), (2, 2), make(2, 2))
    yield SampleInput(distinct(make, 2, 3, layout="noncontiguous"), (3,), eps=0.1)


def layers_with_only_bias(make: Make) -> Iterator[SampleInput]:
    yield SampleInput(distinct(make, 2, 3), (3,), bias=make(3))


def groups(make: Make) -> Iterator[SampleInput]:
    yield SampleInput(distinct(make, 1, 4, 2), 2, make(4), make(4))
    yield SampleInput(distinct(make, 1, 2, 2, 2), 1, make(2))
    yield SampleInput(distinct(make, 2, 2, 3, layout="noncontiguous"), 2, eps=0.1)


def channels_last_groups(make: Make) -> Iterator[SampleInput]:
    yield SampleInput(distinct(make, 1, 4, 2, 2, layout="channels_last"), 2, make(4), make(4))


def rms_layers(make: Make) -> Iterator[SampleInput]:
    # Real and imaginary parts stay positive, so the mean square stays away from zero.
    positive = partial(make, low=0.5, high=1.5)
    yield SampleInput(positive(2, 3), (3,), make(3))
    yield SampleInput(positive(1, 2, 2, layout="noncontiguous"), (2, 2), eps=0.1)


def neighbouring_channels(make: Make) -> Iterator[SampleInput]:
    # With the default alpha of 1e-4 the op is too close to the identity for a check to tell.
    yield SampleInput(make(2, 3, 1, layout="noncontiguous"), 2, alpha=1.0)
    yield SampleInput(make(1, 3, 2, 2, layout="channels_last"), 3, alpha=0.5, beta=0.5, k=2.0)


norm = partial(OpInfo, checks=ALL_CHECKS)

op_db = [
    norm(
        "nn.functional.batch_norm",
        batches,
        strategy=drawn("normalization.channels", "training", 0),
        cuda_nondet_tol=ATOMICS,
    ),
    norm(
        "nn.functional.instance_norm",
        instances,
        strategy=drawn("normalization.channels", "use_input_stats", 1),
        cuda_nondet_tol=ATOMICS,
    ),
    norm("nn.functional.layer_norm", layers, strategy=drawn("normalization.layers")),
    norm("nn.functional.group_norm", groups, strategy=drawn("normalization.groups")),
    norm(
        "nn.functional.rms_norm",
        rms_layers,
        strategy=drawn("normalization.layers", bias=False),
        dtypes=REAL_AND_COMPLEX,
    ),
    norm(
        "nn.functional.local_response_norm",
        neighbouring_channels,
        strategy=drawn("normalization.neighbouring_channels"),
        cuda_nondet_tol=ATOMICS,
    ),
    norm(
        "nn.functional.layer_norm.bias_only",
        layers_with_only_bias,
        op=F.layer_norm,
        markers=[
            DecorateInfo(
                "xfail",
                "without a weight, the double backward loses the bias (pytorch/pytorch#79705)",
                checks=["gradgrad"],
            ),
        ],
    ),
    norm(
        "nn.functional.group_norm.channels_last",
        channels_last_groups,
        op=F.group_norm,
        markers=[
            DecorateInfo(
                "xfail",
                "forward mode views its input as if it were contiguous",
                checks=["forward_ad", "fwgrad_bwgrad"],
                devices=["cpu"],
                active_if=torch.__version__ < "2.14",
            ),
        ],
    ),
]
