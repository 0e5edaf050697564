"""Every mode of `pad`."""

from collections.abc import Iterator
from functools import partial

import torch.nn.functional as F

from gradaudit import Make, OpInfo, SampleInput
from opinfos._common import ALL_CHECKS, ATOMICS, REAL_AND_COMPLEX, Samples
from opinfos.strategies import drawn


def borders(mode: str, value: float | None = None) -> Samples:
    def samples(make: Make) -> Iterator[SampleInput]:
        sample = partial(SampleInput, mode=mode, value=value)
        yield sample(make(1, 3, layout="noncontiguous"), (2, 1))
        yield sample(make(1, 1, 4), (-1, 2))  # a negative width crops
        yield sample(make(1, 2, 2, 2, layout="channels_last"), (1, 0, 0, 1))
        yield sample(make(1, 1, 2, 1, 2), (0, 1, 0, 0, 1, 0))

    return samples


pad = partial(OpInfo, op=F.pad, dtypes=REAL_AND_COMPLEX, checks=ALL_CHECKS)

op_db = [
    pad("nn.functional.pad.constant", borders("constant", value=0.5), strategy=drawn("padding.borders", "constant")),
    pad(
        "nn.functional.pad.reflect",
        borders("reflect"),
        strategy=drawn("padding.borders", "reflect"),
        cuda_nondet_tol=ATOMICS,
    ),
    pad(
        "nn.functional.pad.replicate",
        borders("replicate"),
        strategy=drawn("padding.borders", "replicate"),
        cuda_nondet_tol=ATOMICS,
    ),
    pad("nn.functional.pad.circular", borders("circular"), strategy=drawn("padding.borders", "circular")),
]
