"""The outputs' change along one direction, for formats too short to show single entries.

The steps are wide and are rounded, so the shift that really resulted is taken through the same stencil as the outputs.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit.check.differences import domain
from gradaudit.check.differences.layout import part, rms
from gradaudit.check.differences.problem import Problem

_SIGMAS = 3
_RAGGED = 0.3
_FEW_OUTPUTS = 256
_CLEAR_OF = 2.0**-40  # an edge of a domain
_CLEAR_CHANGE = 2  # spacings of its format: an output's smaller change is mostly its rounding


class Stencil(NamedTuple):
    """Weights for the values at the nodes, less that at 0."""

    nodes: tuple[float, ...]  # multiples of the step. The last is 2, and plays no part in the slope
    slope: Tensor
    bias: Tensor  # what truncation adds to the slope
    noise: Tensor  # rows whose results, added in squares, are as large as the slope's noise


@cache
def quick() -> Stencil:
    """Gives the central difference. The third difference measures both its truncation and its noise."""
    third = torch.tensor([-1, -3, 1], dtype=torch.float64) / 6
    return Stencil((-1, 1, 2), torch.tensor([-0.5, 0.5, 0], dtype=torch.float64), third, third[None])


def thorough(outputs: int) -> Stencil:
    """Gives a quartic fitted to many points, which bears wider steps. Few outputs need more, to even out noise."""
    return _fitted(48 if outputs <= _FEW_OUTPUTS else 16)


@cache
def _fitted(count: int) -> Stencil:
    """Fits a quartic to so many points. What a sextic leaves over is noise."""
    nodes = ((torch.arange(count + 1, dtype=torch.float64) + 0.5) * (4 / count) - 2).clamp_(max=2)
    powers = nodes[:-1, None] ** torch.arange(7)
    slope, sextic = torch.linalg.pinv(powers[:, :5])[1], torch.linalg.pinv(powers)[1]
    leftover = torch.linalg.svd(powers).U[:, 7:].T
    weights = (slope, (slope - sextic) / 2, leftover * slope.norm() / len(leftover) ** 0.5)
    return Stencil(tuple(nodes.tolist()), *(torch.nn.functional.pad(each, (0, 1)) for each in weights))


def reach(problem: Problem) -> Tensor:
    """Gives the distance over which each input may be expected to matter: its tensor's size, kept from 0 and ±1.

    An element that stands on the edge of what may be its domain gets none.
    """
    position, columns = problem.position, problem.columns
    reaches = domain.safe_steps(position, columns, _CLEAR_OF).to(position.device).mul_(4)
    for span, size in zip(columns.spans, problem.sizes, strict=True):
        values = part(position, span)
        sizes = values.abs()
        own = torch.full_like(sizes, size).clamp_(sizes / 2, (2 * sizes).masked_fill_(sizes == 0, size))
        if span and (low := values.min().item()) < (high := values.max().item()):
            if low == 0:
                own.masked_fill_(values == 0, 0)
            if max(-low, high) == 1:
                own.masked_fill_(sizes == 1, 0)
        part(reaches, span).clamp_(max=own)
    return reaches


class Secant:
    """Measures `change`, which is what `shift` does to the outputs, to first order."""

    def __init__(self, problem: Problem, step: Tensor, span: range, stencil: Stencil | None = None) -> None:
        columns, position, stencil = problem.columns, problem.position, stencil or quick()
        if domain.refusal_is_fatal(columns.device):
            room = domain.safe_steps(position, columns, _CLEAR_OF).to(position.device) * 0.9
            step = step.clamp(-room, room)
        step = columns.rounded(position + step).sub_(position)
        self.shift, changes = columns.zeros(), problem.rows.zeros(len(stencil.nodes), problem.rows.size)
        for node, weight, change in zip(stencil.nodes, stencil.slope.tolist(), changes, strict=True):
            moved, outputs = problem.visit(node * step, span)
            self.shift.add_(moved, alpha=weight)
            torch.sub(outputs, problem.value, out=change)
        self.is_finite = bool(changes.isfinite().all())
        self.change, self._bias = (weights.to(changes.device) @ changes for weights in (stencil.slope, stencil.bias))
        spacings = _spacings(problem)
        noise, gain = (stencil.noise.to(changes.device) @ changes).square_().sum(0).sqrt_(), float(stencil.slope.norm())
        self.noise = noise.maximum(spacings * (gain / 4))
        self._stray = noise.div_(gain).sub_(spacings).clamp_(min=0)  # of one value, beyond its rounding
        # As a cotangent this makes the signal add up. It comes from other points, so its rounding is its own.
        self.echo = changes[-1].masked_fill(changes[-1].abs() <= _CLEAR_CHANGE * spacings, 0)

    def is_ragged(self, cotangent: Tensor) -> bool:
        """Whether the outputs stray from a curve by much of their change, as they do where they jump."""
        return bool((cotangent * self._stray).norm() > _RAGGED * (cotangent * self.change).norm())

    def error(self, cotangent: Tensor) -> float:
        """Bounds that of `cotangent @ change`."""
        return _SIGMAS * float((cotangent * self.noise).norm() + (cotangent @ self._bias).abs())


def _spacings(problem: Problem) -> Tensor:
    """Gives about the distance from each output to the next number of its format."""
    spacings = problem.value.abs()
    for output, span in zip(problem.point.outputs, problem.rows.spans, strict=True):
        info = torch.finfo(output.dtype)
        part(spacings, span).clamp_(min=info.tiny).mul_(0.75 * info.eps)
    return spacings


def normalised(vector: Tensor) -> Tensor:
    """Scales it so that those of its numbers that are not zero are about 1 in size."""
    return vector / (rms(vector[vector != 0]) or 1)
