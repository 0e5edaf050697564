"""What the values of a tensor may obey, such as symmetry: telling it, imposing it, and moving along it."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from gradaudit.tensors.widths import in_double

Pattern = Literal[
    "symmetric",  # Hermitian, if complex
    "positive definite",
    "skew-symmetric",
    "lower triangular",
    "upper triangular",
    "orthogonal",
    "rigid",  # [R | t] with R orthogonal, alone or above the row [0 ... 0 1]
    "simplex",
    "unit norm",
]
PATTERNS: tuple[Pattern, ...] = get_args(Pattern)
_OF_VECTORS: tuple[Pattern, ...] = ("simplex", "unit norm")
_TOLERANCE = 2e-5  # of the largest value. Tests build their inputs in float32


class Structure(NamedTuple):
    pattern: Pattern
    dim: int = -1  # along which a vector lies. Matrices are the last two; with -2, a rigid one is transposed

    def __str__(self) -> str:
        return {"simplex": "on the simplex", "unit norm": "of unit norm"}.get(self.pattern, self.pattern)

    def fits(self, shape: Sequence[int], least: int = 1) -> bool:
        if self.pattern in _OF_VECTORS:
            return len(shape) >= max(-self.dim, self.dim + 1) and shape[self.dim] >= least
        if self.pattern == "rigid" and len(shape) >= 2:
            rows, columns = shape[-3 - self.dim], shape[self.dim]
            return columns > 2 and rows in (columns - 1, columns)
        return len(shape) >= 2 and shape[-1] == shape[-2] >= least

    def holds(self, x: Tensor) -> bool:
        """Whether the values show it, which takes more than one."""
        if not self.fits(x.shape, least=2) or not x.numel() or not x.isfinite().all() or not x.any():
            return False
        tolerance = max(_TOLERANCE, 2 * torch.finfo(x.dtype).eps)
        x = in_double(x.detach())
        if self.pattern == "simplex" and (x.is_complex() or (x < 0).any()):
            return False
        if self.pattern == "positive definite" and torch.linalg.cholesky_ex(x).info.any():
            return False
        if self.pattern == "orthogonal":
            return bool((x.mH @ x - _identity(x)).abs().max() <= 4 * tolerance)
        if self.pattern == "rigid":  # a long translation must not widen the tolerance
            return bool((self.along(x) - x).abs().max() <= 2 * tolerance)
        if self.pattern in ("lower triangular", "upper triangular"):
            tolerance = 0
        return bool((self.along(x) - x).abs().max() <= tolerance * x.abs().max())

    def along(self, x: Tensor) -> Tensor:
        """Takes a nearby tensor back onto the structure, smoothly. One that has it stays as it is."""
        match self.pattern:
            case "symmetric" | "positive definite":
                return (x + x.mH) / 2
            case "skew-symmetric":
                return (x - x.mH) / 2
            case "lower triangular":
                return x.tril()
            case "upper triangular":
                return x.triu()
            case "orthogonal":  # a step of Newton's iteration for the polar factor
                return x @ (3 * _identity(x) - x.mH @ x) / 2
            case "rigid":
                return self._with_rotation(x, Structure("orthogonal").along)
            case "simplex":
                return x / x.sum(self.dim, keepdim=True)
            case "unit norm":
                return x / x.abs().square().sum(self.dim, keepdim=True).sqrt()

    def imposed(self, x: Tensor) -> Tensor:
        """Turns any values into ones that have the structure, and are far from singular."""
        wide = in_double(x.detach())
        match self.pattern:
            case "positive definite":
                size = wide.abs().max()
                wide = wide @ wide.mH / (size * x.shape[-1]) + size / 2 * _identity(wide)
            case "lower triangular" | "upper triangular":
                diagonal = wide.diagonal(dim1=-2, dim2=-1)
                wide = wide + torch.diag_embed(diagonal.abs() + wide.abs().max() - diagonal)
            case "orthogonal":  # a rotation, which more ops accept than a reflection
                wide = torch.linalg.matrix_exp(2 * (wide - wide.mH) / wide.abs().max())
            case "rigid":
                wide = self._with_rotation(wide, Structure("orthogonal").imposed)
            case "simplex":
                wide = wide.abs() + wide.abs().max() / 10
        return self.along(wide).to(x.dtype)

    def _with_rotation(self, x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        """Changes a rigid transform's rotation, keeps its translation, and resets a homogeneous row."""
        x = x.transpose(self.dim, -1)
        size = x.shape[-1] - 1
        top = torch.cat([change(x[..., :size, :size]), x[..., :size, size:]], -1)
        last = _identity(x)[size : x.shape[-2]].expand(*x.shape[:-2], -1, -1)
        return torch.cat([top, last], -2).transpose(self.dim, -1)


def structures(x: Tensor) -> list[Structure]:
    """Lists what a floating-point tensor obeys."""
    candidates = [Structure(pattern) for pattern in PATTERNS if pattern not in _OF_VECTORS]
    candidates.append(Structure("rigid", -2))
    candidates += [Structure(pattern, -1 - back) for pattern in _OF_VECTORS for back in range(x.ndim)]
    return [structure for structure in candidates if structure.holds(x)]


def essential(found: list[Structure]) -> list[Structure]:
    """Leaves out the structures that follow from others."""
    patterns = {structure.pattern for structure in found}
    implied = {"symmetric": "positive definite", "unit norm": "orthogonal"}
    return [structure for structure in found if implied.get(structure.pattern) not in patterns]


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)
