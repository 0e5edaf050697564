"""Batches of matrices of any size, the empty ones included."""

import torch
from hypothesis import strategies as st
from hypothesis.strategies import DrawFn

from gradaudit import Make, SampleInput
from gradaudit.strategies import calls, per_dim, sizes, tensors
from opinfos.strategies._common import BATCH

ORDERS = st.sampled_from([1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 17, 0])


@st.composite
def matrices(draw: DrawFn, make: Make, rows: int, columns: int, *, dominant: bool = False) -> torch.Tensor:
    """Draws a dominant diagonal, which makes the matrix regular and its Hermitian part positive definite."""
    shape = (*draw(per_dim(BATCH, draw(st.integers(0, 2)))), rows, columns)
    if not dominant and draw(st.booleans()):
        return draw(tensors(make, shape))
    matrix = draw(tensors(make, shape, between=(-1.0, 1.0)))
    matrix.detach().diagonal(dim1=-2, dim2=-1).add_(2 * max(rows, columns))
    return matrix


@st.composite
def squares(draw: DrawFn, make: Make) -> SampleInput:
    order = draw(ORDERS)
    return draw(calls(matrices(make, order, order)))


@st.composite
def rectangles(draw: DrawFn, make: Make, *, full_rank: bool = False) -> SampleInput:
    """Draws matrices of full rank, without which the QR decomposition has no derivative."""
    return draw(calls(matrices(make, draw(ORDERS), draw(ORDERS), dominant=full_rank)))


@st.composite
def systems(draw: DrawFn, make: Make) -> SampleInput:
    order, count, left = draw(ORDERS), draw(sizes(1, 4)), draw(st.booleans())
    matrix = draw(matrices(make, order, order))
    batch = draw(st.sampled_from([matrix.shape[:-2], matrix.shape[1:-2]]))  # or broadcast
    sides = [(*batch, order, count), (order,)] if left else [(*batch, count, order)]
    return draw(calls(matrix, tensors(make, draw(st.sampled_from(sides))), left=left))


@st.composite
def triangles(draw: DrawFn, make: Make) -> SampleInput:
    order = draw(ORDERS)
    return draw(calls(matrices(make, order, order, dominant=True), upper=st.booleans()))
