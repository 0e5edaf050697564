"""Guesses what was done to a wrong derivative, and keeps a guess only if undoing it makes every reading agree."""

from collections.abc import Callable, Iterator
from itertools import product

import torch
from torch import Tensor

from gradaudit.check.causes.discrepancy import Discrepancy, Gauge, random_step
from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.derivatives.reading import Reading
from gradaudit.check.differences.layout import Layout, part
from gradaudit.check.differences.options import DOUBLE

_LEFT = 1e-4  # of a gap: what a right guess may leave of it
_PLAINLY = 3  # times what is allowed

Change = Callable[[Tensor], Tensor]


class Patterns:
    """Looks at the discrepancy's input, and at the outputs on which its cotangent lies."""

    def __init__(self, analytic: Analytic, truth: Analytic | None, discrepancy: Discrepancy) -> None:
        self._analytic, self._truth, self._input = analytic, truth, discrepancy.input
        problem = analytic.problem
        self._columns, self._rows = problem.columns, problem.rows
        self._span = self._columns.spans[discrepancy.input]
        self._outputs = [i for i, span in enumerate(self._rows.spans) if part(discrepancy.cotangent, span).any()]
        self._marks = self._rows.zeros()
        for index in self._outputs:
            part(self._marks, self._rows.spans[index]).fill_(1)
        self._random = [problem.random_cotangent() * self._marks for _ in range(2)]
        step, gradient = random_step(analytic, self._span), analytic.gradient(self._random[0])
        self._step = step.where(gradient == 0, step.abs() * gradient.sign())
        gauges = [self._gauge(discrepancy.step), self._gauge(self._step)]
        cotangents = [discrepancy.cotangent, *self._cotangents(gauges[1])]
        self._pairs = list(product(gauges, cotangents))
        self._readings = [gauge.read(cotangent) for gauge, cotangent in self._pairs]

    def find(self) -> str | None:
        if len(self._span) * self._marks.sum() == 1 or all(each.excess <= 1 for each in self._readings):
            return None
        return self._scaled() or self._rearranged() or self._tail()

    def _scaled(self) -> str | None:
        if not any(each.claimed for each in self._readings):
            return "Pattern: it is all zeros."
        weighed = [(each, each.allowed**-2) for each in self._readings if each.allowed > 1e-100]
        energy = sum(each.expected**2 * weight for each, weight in weighed)
        factor = sum(each.claimed * each.expected * weight for each, weight in weighed) / energy if energy else 0
        if self._explains([each._replace(claimed=-each.claimed) for each in self._readings]):
            return "Pattern: it has the wrong sign."
        if factor and self._explains([each._replace(claimed=each.claimed / factor) for each in self._readings]):
            shown = f"{factor:.6g}" if self._analytic.problem.precision is DOUBLE else f"about {factor:.3g}"
            return f"Pattern: it is off by a constant factor, {shown} times the right one."
        return None

    def _rearranged(self) -> str | None:
        terms = self._analytic.terms
        for pattern, claim in self._rearrangements(terms):
            if self._explains([gauge.read(v, claim(v, gauge.shift)) for gauge, v in self._pairs]):
                return f"Pattern: {pattern}."
        return None

    def _rearrangements(
        self, terms: Callable[[Tensor, Tensor], Tensor]
    ) -> Iterator[tuple[str, Callable[[Tensor, Tensor], Tensor]]]:
        """Gives each pattern with what undoes it: the terms for a cotangent and a shift."""
        columns, rows = self._columns, self._rows
        if 2 in columns.widths + rows.widths:
            missing = "a conjugate is missing, or one too many"
            yield missing, lambda v, u: terms(_each(rows, v, torch.conj), _each(columns, u, torch.conj))
            yield missing, lambda v, u: terms(v, _each(columns, u, torch.conj))
            yield missing, lambda v, u: terms(_each(rows, v, torch.conj), u)
        if columns.tensors[self._input].dim() > 1:
            yield "it is the transpose of the right one", lambda v, u: terms(v, _each(columns, u, _transposed))
        if any(rows.tensors[index].dim() > 1 for index in self._outputs):
            yield "it takes the transpose of the output", lambda v, u: terms(_each(rows, v, _transposed), u)
        output = rows.spans[self._outputs[0]]
        if len(self._outputs) == 1 and len(output) == len(self._span):

            def exchanged(v: Tensor, u: Tensor) -> Tensor:
                cotangent, shift = rows.zeros(), columns.zeros()
                part(cotangent, output).copy_(part(u, self._span))
                part(shift, self._span).copy_(part(v, output))
                return terms(cotangent, shift)

            yield "a transpose is missing: it applies the Jacobian the wrong way round", exchanged

    def _explains(self, mended: list[Reading]) -> bool:
        pairs = zip(mended, self._readings, strict=True)
        return all(abs(after.gap) <= after.allowed + _LEFT * abs(before.gap) for after, before in pairs)

    def _tail(self) -> str | None:
        sides = [(self._columns, self._input), *((self._rows, index) for index in self._outputs[:4])]
        for layout, index in sides:
            shape = tuple(layout.tensors[index].shape)
            views = [(shape, axis, f"along dim {axis}") for axis in range(len(shape)) if len(shape) > 1]
            for view, axis, along in [*views, ((layout.tensors[index].numel(),), 0, "elements")]:
                if count := self._wrong_at_end(layout, index, view, axis):
                    unit = "row or tile" if len(view) > 1 else "tile"
                    return (
                        f"Pattern: only the last {unit} is wrong, the last {count} of {view[axis]} {along} "
                        f"of {layout.names[index]}."
                    )
        return None

    def _wrong_at_end(self, layout: Layout, index: int, shape: tuple[int, ...], axis: int) -> int:
        """Counts the indices at the end of the axis, at most half, to which the fault is confined."""

        def is_wrong(start: int, stop: int, by: float = 1) -> bool:
            marks = layout.zeros()
            part(marks, layout.spans[index]).view(*shape, -1).narrow(axis, start, stop - start).fill_(1)
            gauge = self._gauge(self._step * marks) if layout is self._columns else self._pairs[-1][0]
            cotangents = self._cotangents(gauge) if layout is self._columns else [v * marks for v in self._random]
            return any(gauge.read(cotangent).excess > by for cotangent in cotangents)

        size = shape[axis]
        right, wrong = (size + 1) // 2, size - 1
        if size < 4 or not is_wrong(wrong, size, by=_PLAINLY) or is_wrong(0, right):
            return 0
        while right < wrong:
            middle = (right + wrong + 1) // 2
            right, wrong = (right, middle - 1) if is_wrong(right, middle) else (middle, wrong)
        return size - wrong

    def _gauge(self, step: Tensor) -> Gauge:
        return Gauge(self._analytic, self._truth, step, self._span)

    def _cotangents(self, gauge: Gauge) -> list[Tensor]:
        echo = gauge.echo(self._marks)
        return self._random if echo is None else [*self._random, echo]


def _each(layout: Layout, vector: Tensor, change: Change) -> Tensor:
    return layout.flatten([change(piece) for piece in layout.split(vector)])


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.mT.reshape(tensor.shape) if tensor.dim() > 1 else tensor
