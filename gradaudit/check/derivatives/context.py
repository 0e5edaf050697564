"""Faults that show only in context: for a cotangent that is strided, shared, sparse, tiny or huge.

A few passes each vary several of these at once. Only if they disagree is each tried alone, to name the fault.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit.check.derivatives import handwritten
from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.derivatives.reverse import Reverse
from gradaudit.check.differences.layout import largest, part, rms
from gradaudit.check.differences.passes import Passes, autocast_devices
from gradaudit.check.differences.problem import Problem, cancellation
from gradaudit.check.errors import Explanation, GradientMismatch, Topic, with_causes
from gradaudit.check.state import changed
from gradaudit.tensors.strides import Arrangement, arranged

_SMALL, _LARGE = 2.0**-32, 2.0**24  # powers of two scale exactly
_HALF_RANGE = 2.0**6  # float16 has room for no more
_HEADROOM = 2.0**8  # that a result must leave below its format's largest number, for the terms of its sums
_NUDGE = 1 + 2.0**-5  # a factor that changes every rounding, and little else
_NOISES = 6  # times the measured rounding: what a gap must exceed
_NOISIEST = 0.1  # of the largest result: a backward that is not linear makes more of a nudge than rounding does
_UNCONVERGED = 0.05  # of the result: the most that is put down to a solver's tolerance


class Response(NamedTuple):
    """Weights, as the format holds them, and what the derivative made of them."""

    weights: Tensor
    result: Tensor


class Context:
    """Sends a derivative weights of many kinds, and requires its results to fit together."""

    def __init__(self, analytic: Analytic) -> None:
        """Takes the first pass, on contiguous random weights. Raises if that writes to them."""
        self._analytic, self._problem, self._source = analytic, analytic.problem, analytic.source
        self._watch, self._other_watch = handwritten.Watch(), handwritten.Watch()
        self.notes: list[str] = []
        weights = self._source.rounded(self._problem.draws.weights(self._source.size))
        self.first = Response(weights, analytic.product(weights, self._send_first(weights)))

    @cached_property
    def constant(self) -> Tensor:
        """Gives ones. In 16 bits a long sum of those stalls or overflows, so there each row has a sign of its own."""
        source, weights = self._source, torch.ones_like(self.first.weights)
        if self._problem.precision.is_short:
            for tensor, span, width in zip(source.tensors, source.spans, source.widths, strict=True):
                if span and tensor.dim():
                    rows = part(weights, span).view(-1, tensor.shape[-1] * width)
                    rows.copy_(part(self.first.weights, span).view(rows.shape)[:, :1].sign())
        return weights

    @cached_property
    def sparse(self) -> Tensor:
        """Gives weights that leave most tiles empty: on each tensor's corners, and on its tail."""
        marks = self._source.tails()
        marks[handwritten.corners(self._source)] = 1
        return marks.mul_(self.first.weights).mul_(4)

    @property
    def vectors(self) -> list[Tensor]:
        """Lists the random, the constant and the sparse weights. `check` leaves their products with the derivative."""
        return [self.first.weights, self.constant, self.sparse]

    @cached_property
    def is_handwritten(self) -> bool:
        return self._watch.saw_python or handwritten.in_graph(self._problem.point.outputs)

    def check(self, *, singles: bool, is_meant: Callable[[Response], bool] = lambda _: False) -> None:
        """Raises unless the derivative is linear, whatever the layout. A result that `is_meant` is no fault.

        With `singles`, a backward that compares its cotangent with something also gets single ones.
        """
        if not self.first.result.isfinite().all():
            return
        trials = [self.first, Response(self.constant, self._send(self.constant, Arrangement.EXPANDED))]
        small = large = 1.0
        if self.is_handwritten:
            small, large = self.scales(trials)
            sliced = self._send(small * self.sparse, Arrangement.SLICED, self._other_watch)
            trials.append(Response(self.sparse, sliced / small))
        total = self._source.rounded(torch.stack([trial.weights for trial in trials]).sum(0))
        if self._agrees(self._send(-large * total, Arrangement.PERMUTED) / -large, trials):
            for trial in trials:
                self._analytic.product(*trial)
        else:
            self._check_repeatable()
            self._check_layouts()
            self._check_linear([trial.weights for trial in trials[1:]], (-1.0, large, small), is_meant)
        if singles and self._other_watch.readings and self._reads_cotangent():
            places = sorted({*handwritten.corners(self._source), *handwritten.walk(self._source)})
            self._check_linear([8 * self._source.unit(place) for place in places], (), is_meant)

    def _reads_cotangent(self) -> bool:
        """Whether the backward had other things to branch on when its cotangent was sparse."""
        passes = len(self._live)  # the first cotangent was sent output by output
        self._other_watch.readings *= passes
        return not self._watch.read_the_same(self._other_watch)

    def _check_repeatable(self) -> None:
        rounding = self._rounding(self.first)
        if not self._agrees(self._send_apart(self.first.weights), [self.first], rounding):
            raise self._fault(
                "A second backward pass gives another gradient for the same cotangent.",
                "Does the backward write to a tensor that the forward saved, or read memory that it has not set?",
            )

        if len(self._live) > 1 and not self._agrees(self._send(self.first.weights), [self.first], rounding):
            raise self._fault(
                "The derivative is not linear in the cotangents that it is given.",
                "Those of all outputs together give another gradient than one at a time. Does it mishandle None?",
            )

    def _check_layouts(self) -> None:
        constant = Response(self.constant, self._send(self.constant))
        for how in Arrangement:
            trial = constant if how is Arrangement.EXPANDED else self.first
            found = self._send(trial.weights, how)
            # Each layout may have a kernel of its own, which rounds in its own way.
            rounding = self._rounding(trial) + self._rounding(Response(trial.weights, found), how)
            if not self._agrees(found, [trial], rounding):
                raise self._layout_fault(how, "gives another gradient")

    def _check_linear(
        self, parts: list[Tensor], scales: tuple[float, ...], is_meant: Callable[[Response], bool]
    ) -> None:
        first, rounding = self.first, self._rounding(self.first)
        for what, scale, trial, expected in self._linear_trials(parts, scales):
            found = trial.result / scale
            if self._agrees(found, expected, rounding):
                continue
            if is_meant(trial) and all(map(is_meant, expected)):
                continue
            wanted = torch.stack([each.result for each in expected]).sum(0)
            gap, size = largest(found - wanted).item(), largest(wanted).item()
            if (abs(scale) < 1 or gap <= _UNCONVERGED * size) and _iterates(self._analytic, first.weights):
                self.notes.append(f"The backward iterates to a tolerance: {what} misses by {gap:.2g} in {size:.2g}.")
                continue
            raise self._fault(
                "The derivative is not linear in the cotangents or tangents that it is given.",
                f"{what.capitalize()} misses by {gap:.3g}, on values up to {size:.3g}. "
                "Does it skip, clip or threshold them?",
            )

    def _linear_trials(
        self, parts: list[Tensor], scales: tuple[float, ...]
    ) -> Iterator[tuple[str, float, Response, list[Response]]]:
        """Gives trials whose results, divided by a scale, must be the sum of others'."""
        first = self.first
        for other in parts:
            total = self._source.rounded(first.weights + other)
            yield "adding two", 1.0, Response(total, self._send(total)), [first, Response(other, self._send(other))]
        for scale in scales:
            if scale != 1:
                weights = scale * first.weights
                yield f"scaling them by {scale:.2g}", scale, Response(weights, self._send(weights)), [first]

    def _agrees(self, found: Tensor, terms: list[Response], rounding: Tensor | None = None) -> bool:
        """Whether it is the sum of the terms' results, but for the rounding that is expected, or was measured."""
        problem, precision = self._problem, self._problem.precision
        gap, sizes = found.clone(), self.first.result.abs()
        for term in terms:
            gap -= term.result
            sizes += term.result.abs()
        share = max(4e-3, precision.drift)
        if largest(gap.abs_()) <= precision.unit * largest(sizes):
            return True
        allowed = sizes * share + (precision.margin * precision.unit * largest(sizes) + cancellation(problem))
        for span in filter(None, self._analytic.target.spans):
            part(allowed, span).add_(share * rms(part(sizes, span)))
            if rounding is not None:
                part(allowed, span).add_(min(_NOISES * largest(part(rounding, span)), _NOISIEST * largest(sizes)))
        return bool((gap <= allowed).all())

    def _rounding(self, trial: Response, how: Arrangement = Arrangement.CONTIGUOUS) -> Tensor:
        """Measures a result's rounding: a kernel may work in a shorter format than it shows, and terms may cancel."""
        nudged = self._send(self._source.rounded(trial.weights * _NUDGE), how) / _NUDGE
        return (nudged - trial.result).nan_to_num_(0, 0, 0).abs_()

    def scales(self, trials: list[Response]) -> tuple[float, float]:
        """Gives a small and a large scale at which the formats in use can still hold the result."""
        formats = [torch.finfo(dtype) for dtype in self._problem.point.dtypes if dtype.is_floating_point]
        formats.append(torch.finfo(torch.float32))
        least, most = max(each.tiny for each in formats), min(each.max for each in formats)
        small, large = (_SMALL, _LARGE) if most > _LARGE else (1 / _HALF_RANGE, _HALF_RANGE)
        spans = filter(None, self._analytic.target.spans)
        sizes = [size for span in spans if (size := largest(part(self.first.result, span)).item())] or [1]
        small = max(small, 2.0 ** math.ceil(math.log2(least * _HEADROOM) - math.log2(min(sizes))))
        sizes += [size for trial in trials if 0 < (size := largest(trial.result).item()) < math.inf]
        large = min(large, 2.0 ** math.floor(math.log2(most / _HEADROOM) - math.log2(max(sizes))))
        return min(small, 1.0), max(large, 1.0)

    def _send_first(self, weights: Tensor) -> Tensor:
        try:
            return self._send_apart(weights)
        except RuntimeError as error:
            if isinstance(error, GradientMismatch) or not self._works_under_autocast(weights):
                raise
            raise self._fault(
                f"The backward raises outside autocast, where training runs it: {error}",
                "Decorate it with torch.amp.custom_bwd, or cast the tensors that it uses.",
            ) from error

    def _works_under_autocast(self, weights: Tensor) -> bool:
        if autocast_devices() and isinstance(self._analytic, Reverse):
            with suppress(RuntimeError):
                inside = Problem(replace(self._problem.point.again(), passes=Passes()), self._problem.options)
                Reverse(inside).product(weights)
                return True
        return False

    def _send_apart(self, weights: Tensor) -> Tensor:
        """Runs a pass for each output with the others undefined, and sees that it leaves its cotangent alone."""
        analytic = self._analytic
        if not isinstance(analytic, Reverse):
            return self._send(weights)
        total = analytic.target.zeros()
        for index in self._live:
            cotangent = self._source.piece(weights, index)
            total += analytic.send({index: cotangent}, self._watch)
            if changed(cotangent, self._source.piece(weights, index, copy=False)):
                raise self._fault(
                    f"The backward stores into its grad_output, the cotangent of {self._source.names[index]}.",
                    "Autograd hands the same tensor to other backwards, as after an addition. Write to a new one.",
                )
        return total

    def _send(
        self, weights: Tensor, how: Arrangement = Arrangement.CONTIGUOUS, watch: handwritten.Watch | None = None
    ) -> Tensor:
        analytic = self._analytic
        if not isinstance(analytic, Reverse) or not self._live or how is Arrangement.CONTIGUOUS:
            return analytic.apply(weights, self._source.whole)
        cotangents = {index: arranged(self._source.piece(weights, index, copy=False), how) for index in self._live}
        try:
            return analytic.send(cotangents, watch)
        except (RuntimeError, AssertionError, ValueError) as error:
            try:
                analytic.send({index: cotangent.contiguous() for index, cotangent in cotangents.items()})
            except RuntimeError:  # the layout is not to blame
                return analytic.apply(weights, self._source.whole)
            raise self._layout_fault(how, f"raises {type(error).__name__}") from error

    @cached_property
    def _live(self) -> list[int]:
        return [i for i, output in enumerate(self._problem.point.outputs) if output.requires_grad and output.numel()]

    def _layout_fault(self, how: Arrangement, what: str) -> GradientMismatch:
        return self._fault(
            f"The backward {what} when its cotangent is not contiguous.",
            f"This one was {how.value}. Heed its strides, or call .contiguous() on it.",
        )

    def _fault(self, what: str, cause: str) -> GradientMismatch:
        return with_causes(self._problem.options.mismatch(what), Explanation(Topic.CONTEXT, cause))


def _iterates(analytic: Analytic, weights: Tensor) -> bool:
    """Whether the backward goes round a loop more often for a larger cotangent, as a solver does."""
    if not isinstance(analytic, Reverse):
        return False
    watches = handwritten.Watch(), handwritten.Watch()
    for watch, scale in zip(watches, (1 / _HALF_RANGE**2, _HALF_RANGE), strict=True):
        analytic.apply(scale * weights, analytic.source.whole, watch)
    return len(watches[1].tests) >= len(watches[0].tests) + 2
