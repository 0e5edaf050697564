"""A function at a point, and its finite differences."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradaudit.check.differences import domain
from gradaudit.check.differences.draws import Draws, home_of
from gradaudit.check.differences.layout import Layout, largest, part
from gradaudit.check.differences.movers import mover_for
from gradaudit.check.differences.options import (
    BFLOAT,
    HALF,
    SINGLE,
    CheckOptions,
    Precision,
    coarsest,
    precision_of_dtypes,
)
from gradaudit.check.differences.passes import Gradients, Pass, Passes, Roots, Tensors
from gradaudit.check.errors import with_advice
from gradaudit.check.torch_private import backward, cpu_matmul_format, graph_dtypes
from gradaudit.tensors.strides import copy_with_strides

Function = Callable[..., Tensors]

_TINY = 12  # rows and columns: comparing every entry is then quicker than probing
_LARGE = 2**15  # columns: every pass then counts


@dataclass(frozen=True)
class Point:
    """A function of tensors alone, evaluated at `inputs`, with a name for everything."""

    function: Function
    inputs: Tensors
    outputs: Tensors
    input_names: Sequence[str]
    output_names: Sequence[str]
    passes: Passes = field(default_factory=Passes)

    def backward(self, roots: Roots, cotangents: Sequence[Tensor], mode: TorchFunctionMode | None = None) -> Gradients:
        return self.passes.run(Pass(self.function, self.inputs, self.outputs, roots, cotangents, mode))

    def again(self, function: Function | None = None, inputs: Tensors | None = None) -> "Point":
        """Evaluates it anew, or a function like it, or at other inputs."""
        function, inputs = function or self.function, inputs or self.inputs
        outputs = function(*inputs)
        return replace(self, function=function, inputs=inputs, outputs=outputs, passes=self.passes.of_latest_call())

    @cached_property
    def live(self) -> list[int]:
        """Lists the indices of the outputs that require grad."""
        return [index for index, output in enumerate(self.outputs) if output.requires_grad]

    @cached_property
    def dtypes(self) -> set[torch.dtype]:
        """Lists those of the inputs, the outputs and all that autograd saw between them."""
        return {tensor.dtype for tensor in self.inputs + self.outputs} | graph_dtypes(self.outputs)

    @cached_property
    def working_precision(self) -> Precision:
        """Gives the precision that kernels may use. float32 may be TF32, which has float16's digits, or bfloat16."""
        precision = precision_of_dtypes(self.dtypes)
        if precision is not SINGLE:
            return precision
        if any(tensor.is_cuda for tensor in self.inputs):  # cuDNN takes TF32 unasked
            return HALF
        return {"tf32": HALF, "bf16": BFLOAT}.get(cpu_matmul_format(), SINGLE)


class Rung(NamedTuple):
    """What one step shows of each output."""

    slope: Tensor  # the mean of the one-sided slopes
    bend: Tensor  # half their gap. Curvature makes it shrink with the step, a kink keeps it, and a jump makes it grow


class OutOfCalls(Exception):
    """The check has used up the calls that it was allowed."""


class Problem:
    """A Jacobian to check. It has a column for each input coordinate and a row for each output coordinate."""

    def __init__(self, point: Point, options: CheckOptions) -> None:
        self.point = point
        self.options = options
        device = home_of(point.inputs[0])
        self.columns = Layout(point.inputs, point.input_names, device)
        self.rows = Layout(point.outputs, point.output_names, device)
        self.draws = Draws(options.seed, device)
        self.value = self.rows.flatten(point.outputs)
        self.is_tiny = self.columns.size + self.rows.size <= _TINY
        self.is_large = self.columns.size > _LARGE
        self.calls = 0
        self._most_calls = math.inf
        self._movers = [mover_for(tensor, masked=options.masked) for tensor in point.inputs]
        self._kinds = [(output.shape, output.dtype) for output in point.outputs]
        self._started = time.perf_counter()

    @cached_property
    def precision(self) -> Precision:
        """Gives the coarsest that the function is known to work in."""
        return coarsest(self.options.precision, self.point.working_precision)

    @cached_property
    def position(self) -> Tensor:
        return self.columns.flatten(self.point.inputs)

    @cached_property
    def is_round(self) -> Tensor:
        """Marks the coordinates that look typed in rather than drawn. Branches and ties lie on those."""
        return (self.position * 1000).frac_() == 0

    @cached_property
    def may_tie(self) -> bool:
        """Whether any inputs are round or equal in size. Drawn ones meet no tie."""
        return bool(self.is_round.any()) or len(self.position.abs().unique()) < self.columns.size

    @cached_property
    def sizes(self) -> list[float]:
        """Gives the typical size of each input's elements; 1 where all are zero."""
        sizes = torch.stack([part(self.position, span).square().mean().sqrt() for span in self.columns.spans])
        return [size or 1.0 for size in sizes.nan_to_num_(0, 0).tolist()]

    @cached_property
    def _safe_steps(self) -> Tensor:
        return domain.safe_steps(self.position, self.columns, self.options.eps)

    def random_direction(self) -> Tensor:
        return self.draws.weights(self.columns.size)

    def random_cotangent(self) -> Tensor:
        """Draws one that the outputs' formats can hold."""
        return self.rows.rounded(self.draws.weights(self.rows.size))

    def pull_back(self, point: Point, cotangent: Tensor, inputs: Tensors) -> None:
        """Runs a backward pass over the graph of another evaluation, for its hooks."""
        outputs = [point.outputs[index] for index in point.live]
        with point.passes.around():
            backward(outputs, inputs, [self.rows.piece(cotangent, index) for index in point.live])

    def room(self, span: range) -> float:
        """Gives the widest step that the span may take. Never less than eps."""
        if not domain.refusal_is_fatal(self.columns.device):
            return math.inf
        return part(self._safe_steps, span).min().item()

    @contextmanager
    def allowing(self, calls: float) -> Iterator[None]:
        """Lets the block make so many calls, whatever an outer one allows. The next raises `OutOfCalls`."""
        outer, self._most_calls = self._most_calls, self.calls + calls
        try:
            yield
        finally:
            self._most_calls = outer

    def count_call(self) -> None:
        if self.calls >= self._most_calls:
            raise OutOfCalls
        self.calls += 1
        stopwatch = self.options.stopwatch
        if stopwatch.read() > stopwatch.deadline:
            doubt = self.options.inconclusive("The time limit ran out.")
            raise with_advice(doubt, "Raise time_limit, or use smaller inputs.")

    def forecast(self, calls: int) -> tuple[float, bool]:
        """Gives the seconds that so many more calls would take, and whether the time limit allows them."""
        now = time.perf_counter()
        seconds = calls * (now - self._started) / max(self.calls, 1)
        return seconds, now + seconds <= self.options.stopwatch.deadline

    def difference(self, direction: Tensor, step: float, span: range) -> Tensor:
        """Takes the central difference as full mode does, along a direction that is zero outside the span."""
        ahead, behind = self._both_sides(direction, step, span, forgiving=False)
        return ahead.sub_(behind).div_(2 * step)

    def measure(self, direction: Tensor, step: float, span: range) -> Rung:
        """Takes both one-sided differences. They are NaN if the function refuses the move."""
        ahead, behind = self._both_sides(direction, step, span, forgiving=True)
        slope = (ahead - behind).div_(2 * step)
        return Rung(slope, ahead.add_(behind).sub_(self.value, alpha=2).div_(2 * step))

    def visit(self, shift: Tensor, span: range) -> tuple[Tensor, Tensor]:
        """Shifts the span. Gives the shift that is left after rounding, and the outputs there; NaN if it is refused."""
        self.count_call()
        touched, moved = self.columns.touched(span), self.columns.zeros()
        try:
            for index in touched:
                self._movers[index].shift(self.columns.piece(shift, index, copy=False), 1)
                own = self.columns.spans[index]
                part(moved, own).copy_(self.columns.coordinates(self.point.inputs[index]) - part(self.position, own))
            outputs = self._evaluate()
        except Exception:  # whatever a function raises outside its domain
            outputs = torch.full_like(self.value, torch.nan)
        finally:
            for index in touched:
                self._movers[index].reset()
        return moved, outputs

    def at(self, position: Tensor) -> "Problem":
        """Poses it again at other inputs."""
        pairs = zip(self.columns.split(position), self.point.inputs, strict=True)
        inputs = tuple(copy_with_strides(values, tensor).requires_grad_() for values, tensor in pairs)
        self.count_call()
        return Problem(self.point.again(inputs=inputs), self.options)

    def _both_sides(self, direction: Tensor, step: float, span: range, *, forgiving: bool) -> list[Tensor]:
        moves = [(self._movers[i], self.columns.piece(direction, i, copy=False)) for i in self.columns.touched(span)]
        sides = []
        for signed in (step, -step):
            self.count_call()
            try:
                for mover, piece in moves:
                    mover.shift(piece, signed)
                sides.append(self._evaluate())
            except Exception:
                # Moving many elements at once can leave a domain that moving any one of them would not.
                if not forgiving:
                    raise
                sides.append(torch.full_like(self.value, torch.nan))
            finally:
                for mover, _ in moves:
                    mover.reset()
        return sides

    def _evaluate(self) -> Tensor:
        outputs = self.point.function(*[mover.argument() for mover in self._movers])
        kinds = [(output.shape, output.dtype) for output in outputs]
        if kinds != self._kinds:
            raise AssertionError(
                f"The outputs changed from {self._kinds} to {kinds} when an input moved by "
                f"{self.options.eps}. Check at a point where their shapes and dtypes hold still."
            )
        return self.rows.flatten(outputs)


def cancellation(problem: Problem, size: float | None = None) -> float:
    """Gives what rounding can leave of terms that cancel in a derivative's formula, at an input of this size.

    Without a size, that of a typical element in the tensor whose elements are smallest.
    """
    precision = problem.options.precision
    if size is None:
        sizes = (part(problem.position, span).abs() for span in problem.columns.spans if span)
        size = min(tensor.median().item() or 1.0 for tensor in sizes)
    singular = min(1.0, max(size, 1e-100)) ** -min(3, len(problem.options.modes)) if size else 1.0
    return precision.margin * precision.unit * max(singular, largest(problem.position).item())
