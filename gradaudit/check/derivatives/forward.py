"""Forward mode: Jacobian-vector products, which compare with slopes row by row."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradaudit.check.derivatives import handwritten
from gradaudit.check.derivatives.analytic import Analytic, Projection, Singles, gaps
from gradaudit.check.derivatives.reverse import Reverse
from gradaudit.check.differences.problem import Function, Problem

_TILE = 2**18


def jvp(
    function: Function, inputs: Sequence[Tensor], tangents: Sequence[Tensor | None], *, nested: bool = False
) -> list[Tensor | None]:
    """Gives the tangents. Dual tensors work with every custom Function but cannot be `nested`; `torch.func` can."""
    if nested:
        return list(torch.func.jvp(function, tuple(inputs), tuple(tangents))[1])
    with forward_ad.dual_level():
        duals = [x if t is None else forward_ad.make_dual(x, t) for x, t in zip(inputs, tangents, strict=True)]
        return [forward_ad.unpack_dual(output).tangent for output in function(*duals)]


class Forward(Analytic):
    def __init__(self, problem: Problem, *, detach: bool = False) -> None:
        super().__init__(problem, problem.columns, problem.rows)
        self._inputs = [x.detach() for x in problem.point.inputs] if detach else problem.point.inputs
        self._nested = problem.options.modes.count("fwd") > 1
        self._reverse = Reverse(problem)

    def apply(self, weights: Tensor, span: range) -> Tensor:
        point, options = self.problem.point, self.problem.options
        self.problem.count_call()
        tangents = jvp(point.function, self._inputs, self.source.split(weights), nested=self._nested)
        for index, (output, tangent) in enumerate(zip(point.outputs, tangents, strict=True)):
            if tangent is not None and tangent.is_complex() != output.is_complex():
                if options.check_grad_dtypes:
                    raise options.mismatch(
                        f"The tangent of {point.output_names[index]} has dtype {tangent.dtype}, not {output.dtype}."
                    )
                tangents[index] = tangent.to(output.dtype)
        return self.target.flatten(tangents)

    def begin(self) -> None:
        """Does nothing, since each pass has its own forward."""

    def at(self, position: Tensor) -> Analytic:
        return Forward(self.problem.at(position))

    def terms(self, cotangent: Tensor, direction: Tensor) -> Tensor:
        return cotangent * self.product(direction)

    def gradient(self, cotangent: Tensor) -> Tensor:
        with suppress(Exception):  # whatever a Function without a backward raises
            return self._reverse.product(cotangent)
        return self.source.zeros()

    def project(self, rows: Tensor | None = None) -> Projection:
        return _Tangents(self, rows)

    def singles(self, slope: Tensor) -> Singles:
        outputs = self.problem.point.outputs
        if all(output.requires_grad for output in outputs) and not handwritten.in_graph(outputs):
            return Singles()
        return Singles(columns=handwritten.corners(self.source))

    def rows(self, rows: Tensor) -> Tensor:
        """Asks reverse mode, if there is one. `products` holds that guess against the slopes too."""
        with suppress(Exception):  # whatever a Function without a backward raises
            self._reverse.begin()
            return self._reverse.rows(rows)
        return self.source.zeros(len(rows), self.source.size)

    def products(self, known: Tensor, rows: Tensor, direction: Tensor) -> Sequence[Tensor]:
        own = self.product(direction)[rows]
        return [own, (known @ direction).where(known.any(1), own)]

    def block(self, columns: Sequence[int], rows: Tensor) -> Tensor:
        return torch.stack([self.line(column)[rows] for column in columns])

    def tile(self, columns: int, rows: int) -> tuple[int, int]:
        return min(64, max(2, _TILE // rows)), rows

    def cost(self, columns: int, rows: int) -> int:
        return 3 * columns


class _Tangents:
    """Sees each of some rows on its own."""

    def __init__(self, forward: Forward, rows: Tensor | None) -> None:
        self._forward, self._rows = forward, slice(None) if rows is None else rows

    def residual(self, directions: Sequence[Tensor], slopes: Sequence[Tensor]) -> float:
        return self._gaps(directions, slopes).max().item()

    def noise(self, errors: Tensor) -> float:
        return errors[self._rows].max().item()

    def worst_row(self, directions: Sequence[Tensor], slopes: Sequence[Tensor]) -> int:
        rows = self._forward.target
        return int(rows.indices()[self._rows][self._gaps(directions, slopes).amax(0).argmax()])

    def _gaps(self, directions: Sequence[Tensor], slopes: Sequence[Tensor]) -> Tensor:
        products = torch.stack([self._forward.product(direction) for direction in directions])
        return gaps(products[:, self._rows], torch.stack(list(slopes))[:, self._rows])
