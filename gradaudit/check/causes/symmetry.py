"""Inputs that must stay symmetric, or Hermitian.

torch gives such an input a symmetric gradient, which is right only for symmetric steps. For any other function those
steps would hide a missing transpose.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradaudit.check.causes.discrepancy import Gauge, random_step
from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.differences.layout import largest
from gradaudit.check.differences.options import precision_of
from gradaudit.check.differences.passes import Tensors
from gradaudit.check.differences.problem import Point
from gradaudit.check.errors import Explanation, Topic

_LEAST_ASYMMETRY = 1e-9  # of the largest element: an inverse can leave this much
_PUSH = 2.0**-8  # of an input's size: beyond any tolerance with which a function tests for symmetry


def is_symmetric(tensor: Tensor) -> bool:
    if not _is_square(tensor):
        return False
    tensor = tensor.detach()
    allowed = max(precision_of([tensor]).drift, _LEAST_ASYMMETRY) * tensor.abs().max()
    return bool((tensor - tensor.mH).abs().max() <= allowed)


def needs_symmetry(analytic: Analytic, index: int) -> bool:
    """Whether the input's gradient is symmetric, and the function reads one triangle or refuses anything else."""
    problem, columns = analytic.problem, analytic.problem.columns
    if not _is_square(columns.tensors[index]) or not problem.rows.size:
        return False
    gradient = columns.piece(analytic.gradient(problem.random_cotangent()), index)
    # torch leaves a part that is not Hermitian in the gradient of a complex Cholesky factor.
    is_full = gradient.is_complex() and gradient.triu(1).any() and gradient.tril(-1).any()
    if not (is_full or (gradient.any() and is_symmetric(gradient))):
        return False
    size = max(_PUSH, 2 * precision_of([gradient]).unit) * problem.sizes[index]
    push = columns.piece(problem.random_direction(), index) * size

    def effect(move: Tensor) -> float:
        shift = columns.flatten([move if each == index else None for each in range(len(columns.spans))])
        return largest(problem.visit(shift, columns.spans[index])[1] - problem.value).item()

    upper = push.triu(1)
    return not (effect(upper) > 0 and effect(upper.mH) > 0) and effect(upper + upper.mH) > 0


def symmetrised(point: Point, indices: Sequence[int]) -> Point:
    def function(*values: Tensor) -> Tensors:
        return point.function(*(_symmetric(x) if index in indices else x for index, x in enumerate(values)))

    return point.again(function) if indices else point


def broken_symmetry(analytic: Analytic, index: int) -> Explanation | None:
    """Whether the derivative is right for the symmetric steps that this input needs."""
    problem, columns = analytic.problem, analytic.problem.columns
    if not needs_symmetry(analytic, index):
        return None
    pieces = columns.split(random_step(analytic, columns.spans[index]))
    step = columns.flatten([_symmetric(piece) if each == index else None for each, piece in enumerate(pieces)])
    gauge = Gauge(analytic, None, step, columns.spans[index])
    if any(gauge.read(problem.random_cotangent()).excess > 1 for _ in range(2)):
        return None
    return Explanation(
        Topic.SYMMETRY,
        f"{columns.names[index]} must stay symmetric: the function reads one triangle of it or refuses anything else, "
        "and the derivative is right for symmetric steps. Check a function of (x + x.mH) / 2.",
    )


def _symmetric(tensor: Tensor) -> Tensor:
    return (tensor + tensor.mH) / 2


def _is_square(tensor: Tensor) -> bool:
    is_matrix = tensor.layout is torch.strided and tensor.dim() > 1 and tensor.numel() > 0
    return is_matrix and tensor.shape[-1] == tensor.shape[-2] > 1
