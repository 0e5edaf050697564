"""Determinants, inverses, solves and factorizations."""

from collections.abc import Iterator
from functools import partial

import torch

from gradaudit import DecorateInfo, Make, OpInfo, SampleInput
from gradaudit.ops.samples import Layout
from opinfos._common import ALL_CHECKS, REAL_AND_COMPLEX
from opinfos.strategies import drawn


def dominant(make: Make, *shape: int, layout: Layout = "contiguous") -> torch.Tensor:
    """Puts noise of norm under 1/2 around diag(1, 2, ...): the singular values stay apart, and away from zero."""
    matrix = make(*shape, low=-0.1, high=0.1, layout=layout)
    matrix.detach().diagonal(dim1=-2, dim2=-1).add_(torch.arange(1, min(shape[-2:]) + 1, device=make.device))
    return matrix


def squares(make: Make) -> Iterator[SampleInput]:
    yield SampleInput(dominant(make, 3, 3))
    yield SampleInput(dominant(make, 2, 2, 2, layout="noncontiguous"))


def rectangles(make: Make) -> Iterator[SampleInput]:
    yield SampleInput(dominant(make, 3, 2))
    yield SampleInput(dominant(make, 1, 2, 3, layout="noncontiguous"))


def systems(make: Make) -> Iterator[SampleInput]:
    yield SampleInput(dominant(make, 2, 2), make(2))
    yield SampleInput(dominant(make, 2, 2, layout="noncontiguous"), make(2, 1, 2), left=False)


def triangles(make: Make) -> Iterator[SampleInput]:
    yield SampleInput(dominant(make, 3, 3), upper=False)
    yield SampleInput(dominant(make, 1, 2, 2, layout="noncontiguous"), upper=True)


def singular(make: Make) -> Iterator[SampleInput]:
    matrix = dominant(make, 2, 2)
    matrix.detach()[:, 0] = 0
    yield SampleInput(matrix)


def cholesky(matrix: torch.Tensor, *, upper: bool) -> torch.Tensor:
    # Nudging one entry would leave the Hermitian matrices, on which alone the derivative is defined.
    factor: torch.Tensor = torch.linalg.cholesky(matrix + matrix.mH, upper=upper)
    return factor


def cholesky_inverse(factor: torch.Tensor, *, upper: bool) -> torch.Tensor:
    # The derivative is defined on Cholesky factors alone: triangular, with a real diagonal.
    strict = factor.triu(1) if upper else factor.tril(-1)
    return torch.cholesky_inverse(strict + factor.diagonal(dim1=-2, dim2=-1).real.diag_embed(), upper=upper)


matrix_op = partial(OpInfo, dtypes=REAL_AND_COMPLEX, checks=ALL_CHECKS)

op_db = [
    matrix_op("linalg.det", squares, strategy=drawn("linalg.squares")),
    matrix_op("linalg.slogdet", squares, strategy=drawn("linalg.squares")),
    matrix_op("linalg.inv", squares, strategy=drawn("linalg.squares")),
    matrix_op("linalg.solve", systems, strategy=drawn("linalg.systems")),
    matrix_op("linalg.qr", rectangles, strategy=drawn("linalg.rectangles", full_rank=True)),
    matrix_op("linalg.svdvals", rectangles, strategy=drawn("linalg.rectangles")),
    matrix_op("linalg.cholesky", triangles, strategy=drawn("linalg.triangles"), op=cholesky),
    matrix_op(
        "cholesky_inverse",
        triangles,
        strategy=drawn("linalg.triangles"),
        op=cholesky_inverse,
        markers=[
            DecorateInfo(
                "xfail",
                "the forward-mode formula is wrong (pytorch/pytorch#196682)",
                checks=["forward_ad", "fwgrad_bwgrad"],
            ),
        ],
    ),
    matrix_op(
        "linalg.det.singular",
        singular,
        op=torch.linalg.det,
        markers=[
            DecorateInfo(
                "xfail",
                "the derivative is wrong at a singular matrix (pytorch/pytorch#104675)",
                checks=["grad", "forward_ad"],
            ),
            DecorateInfo(
                "xfail",
                "the complex second derivative is wrong at a singular matrix",
                checks=["gradgrad", "fwgrad_bwgrad"],
                dtypes=[torch.complex128],
            ),
        ],
    ),
]
