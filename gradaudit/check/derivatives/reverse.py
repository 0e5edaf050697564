"""Reverse mode: the backward pass, seen through a few cotangents."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from gradaudit.check.derivatives import handwritten, inner_kernels
from gradaudit.check.derivatives.analytic import Analytic, Projection, Singles, gaps
from gradaudit.check.differences.draws import HEAVIEST, LIGHT, LIGHTEST
from gradaudit.check.differences.layout import halve, largest, only, span_of
from gradaudit.check.differences.problem import Problem
from gradaudit.check.errors import with_advice

BLOCK = 2**25  # the most numeric entries held at once, unless a single column is longer
_TILE = 2**18
_RARE = HEAVIEST - (HEAVIEST - LIGHTEST) / 16  # one light weight in 32 is above this


class Reverse(Analytic):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, problem.rows, problem.columns)
        self._jacobian: Tensor | None = None
        self._watch = handwritten.Watch()
        self.is_handwritten = self._begun = False

    def begin(self) -> None:
        problem, rows = self.problem, self.source
        if self._begun:
            return
        self._begun = True
        # The whole Jacobian takes two backward passes for each row; a probe one, and two more for each output.
        if problem.is_tiny or 2 * rows.size <= len(rows.spans) + 3:
            self._jacobian = self._all_rows()
            self._whole = _Cotangents(self, None, exact=self._jacobian)
            return
        self._whole = _Cotangents(self, None)
        self._whole.extend(1)
        self._whole.extend(2, self._watch)
        if problem.options.singles:
            self.is_handwritten = self._watch.saw_python or handwritten.in_graph(problem.point.outputs)

    def apply(self, weights: Tensor, span: range, watch: handwritten.Watch | None = None) -> Tensor:
        """Runs one backward pass from all the outputs in the span."""
        point = self.problem.point
        chosen = [index for index in self.source.touched(span) if point.outputs[index].requires_grad]
        if not chosen:
            return self.target.zeros()
        try:
            return self.send({index: self.source.piece(weights, index) for index in chosen}, watch)
        except RuntimeError:
            if len(chosen) == 1:
                raise
        # A wrong entry comes first, as in full mode. The zero-cotangent check meets this error again.
        return self.apply_apart(weights, span)

    def send(self, cotangents: Mapping[int, Tensor], watch: handwritten.Watch | None = None) -> Tensor:
        """Runs one backward pass on these very tensors, which are given by the index of their output."""
        self.problem.count_call()
        found = self.problem.point.backward(lambda ys: [ys[i] for i in cotangents], list(cotangents.values()), watch)
        return self.target.flatten(found)

    def apply_apart(self, weights: Tensor, span: range, watch: handwritten.Watch | None = None) -> Tensor:
        """Runs a pass for each output with the others undefined, as full mode does."""
        first, *others = (self.source.spans[index] for index in self.source.touched(span))
        total = self.apply(weights, first, watch)
        for other in others:
            total.add_(self.apply(weights, other, watch))
        return total

    def at(self, position: Tensor) -> Analytic:
        return Reverse(self.problem.at(position))

    def terms(self, cotangent: Tensor, direction: Tensor) -> Tensor:
        return self.product(cotangent) * direction

    def gradient(self, cotangent: Tensor) -> Tensor:
        return self.product(cotangent)

    def project(self, rows: Tensor | None = None) -> Projection:
        if rows is None:
            return self._whole
        return _Cotangents(self, rows, exact=None if self._jacobian is None else self._jacobian[rows])

    def singles(self, slope: Tensor) -> Singles:
        if not self.is_handwritten:
            return Singles()
        rows = handwritten.corners(self.source, live=slope != 0)
        rows += inner_kernels.suspect_rows(self.problem)
        if self._watch.readings and any(map(self._reads_otherwise, (0, 1))):
            rows += handwritten.walk(self.source)
        return Singles(rows=rows)

    def _reads_otherwise(self, weight: int) -> bool:
        """Whether the backward has other things to branch on when every weight is this one."""
        watch = handwritten.Watch()
        self.apply_apart(self.source.zeros().fill_(weight), self.source.whole, watch)
        return not self._watch.read_the_same(watch)

    def rows(self, rows: Tensor) -> Tensor:
        if self._jacobian is not None:
            return self._jacobian[rows]
        return torch.stack([self.line(row) for row in rows.tolist()])

    def products(self, known: Tensor, rows: Tensor, direction: Tensor) -> Sequence[Tensor]:
        return [known @ direction]

    def block(self, columns: Sequence[int], rows: Tensor) -> Tensor:
        if self._jacobian is not None and (len(rows), len(columns)) == self._jacobian.shape:
            return self._jacobian.T
        wanted = torch.tensor(columns, device=rows.device)
        if self._jacobian is not None:
            return self._jacobian[rows][:, wanted].T
        return torch.stack([self.line(row)[wanted] for row in rows.tolist()], 1)

    def tile(self, columns: int, rows: int) -> tuple[int, int]:
        width = min(columns, max(2, BLOCK // rows))
        return width, max(2, _TILE // width)

    def cost(self, columns: int, rows: int) -> int:
        return 2 * columns + rows * -(-columns // self.tile(columns, rows)[0])

    def check_repeatable(self) -> None:
        """Raises where full mode would, which computes each row twice and wants the two within `nondet_tol`."""
        options, rows = self.problem.options, self.source
        self.begin()

        def wobble(weights: Tensor, span: range) -> Tensor:
            return largest(self.apply(weights, span) - self.apply(weights, span))

        cotangent, gradient = self._whole.first
        again = self.apply(cotangent, rows.whole) if self._jacobian is None else self._all_rows()
        before = gradient if self._jacobian is None else self._jacobian
        if torch.equal(again, before):
            return
        gap = (again - before).abs_().max().item()
        if self._jacobian is None and gap > options.nondet_tol / 2:
            # Atomic additions reorder a dense cotangent's sum, which is no fault by full mode's rule.
            suspects = rows.whole
            if gap <= options.nondet_tol + 1024 * options.precision.unit * largest(gradient).item():
                suspects = rows.element(halve(rows.indices(), lambda some: wobble(only(cotangent, some), rows.whole)))
            for start in suspects[::64]:
                chunk = range(start, min(start + 64, suspects.stop))
                gap = torch.stack([wobble(rows.unit(row), range(row, row + 1)) for row in chunk]).max().item()
                if gap > options.nondet_tol:
                    break
        if gap > options.nondet_tol:
            error = options.mismatch(f"Backward is not reentrant: two runs on the same cotangent differ by {gap:.3g}.")
            raise with_advice(error, f"Raise nondet_tol, which is {options.nondet_tol}, for a nondeterministic kernel.")

    def _all_rows(self) -> Tensor:
        return torch.stack([self.line(row) for row in self.source.whole])


class _Cotangents:
    """Sees some rows through as many random cotangents as there are directions, or one by one if they are `exact`."""

    def __init__(self, reverse: Reverse, rows: Tensor | None, exact: Tensor | None = None) -> None:
        self._reverse, self._rows, self._layout, self._exact = reverse, rows, reverse.source, exact is not None
        self._cotangents: list[Tensor] = []  # over these rows alone
        self._gradients: list[Tensor] = []
        self._random = 0
        if exact is not None:
            self._cotangents += torch.eye(len(exact), dtype=torch.float64, device=exact.device).unbind()
            self._gradients += exact.unbind()

    @property
    def first(self) -> tuple[Tensor, Tensor]:
        return self._cotangents[0], self._gradients[0]

    def extend(self, count: int, watch: handwritten.Watch | None = None) -> None:
        reverse, size = self._reverse, self._layout.size if self._rows is None else len(self._rows)
        while self._random < count and not self._exact:
            weights = reverse.problem.draws.weights(size, light=self._random < LIGHT)
            self._add(weights, apart=self._random == 1, watch=watch)
            self._random += 1

    def residual(self, directions: Sequence[Tensor], slopes: Sequence[Tensor]) -> float:
        return self._gaps(directions, slopes).max().item()

    def noise(self, errors: Tensor) -> float:
        errors = self._own(errors)
        return (errors.max() if self._exact else errors.norm()).item()

    def worst_row(self, directions: Sequence[Tensor], slopes: Sequence[Tensor]) -> int:
        which, number = divmod(int(self._gaps(directions, slopes).argmax()), len(self._cotangents))
        direction, slope, cotangent = directions[which], slopes[which], self._spread(self._cotangents[number])

        def score(rows: Tensor) -> Tensor:
            gradient = self._reverse.apply_apart(only(cotangent, rows), span_of(rows))
            return gaps(gradient @ direction, cotangent[rows] @ slope[rows])

        return halve(cotangent.nonzero()[:, 0], score)

    def _gaps(self, directions: Sequence[Tensor], slopes: Sequence[Tensor]) -> Tensor:
        """Gives a residual for each direction and cotangent."""
        self.extend(len(directions))
        if self._reverse.is_handwritten and len(self._cotangents) == self._random > 1:
            # Full mode sends in only zeros and ones, which a backward that is not linear may treat apart.
            self._add((self._cotangents[0] > 0).double(), apart=True)
            # With one in 32 set, many tiles hold a single one, and look empty to a test that misses its place.
            self._add((self._cotangents[1] > _RARE).double(), apart=True)
        numeric = linear(torch.stack([self._own(slope) for slope in slopes]), torch.stack(self._cotangents))
        return gaps(linear(torch.stack(list(directions)), torch.stack(self._gradients)), numeric)

    def _add(self, weights: Tensor, *, apart: bool, watch: handwritten.Watch | None = None) -> None:
        rows, apply = self._rows, self._reverse.apply_apart if apart else self._reverse.apply
        span = self._layout.whole if rows is None else span_of(rows)
        self._gradients.append(apply(self._spread(weights), span, watch))
        self._cotangents.append(weights)

    def _own(self, vector: Tensor) -> Tensor:
        return vector if self._rows is None else vector[self._rows]

    def _spread(self, weights: Tensor) -> Tensor:
        return weights if self._rows is None else self._layout.zeros().index_copy_(0, self._rows, weights)
