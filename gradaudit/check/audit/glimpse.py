"""A cheap look at the Jacobian of a check: its largest rows, and what full mode would cost."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from gradaudit.check.entrances.arguments import as_tuple
from gradaudit.common import clock
from gradaudit.tensors.binding import Binding

_MOST_ROWS = 256
_TIMINGS = 3
_LONG_CALL = 0.02  # seconds. After its first, one timing of such a call is precise enough
_SECONDS_A_NUMBER, _SECONDS_AN_ENTRY = 15e-6, 40e-9  # fitted on one core of a server


def moving_inputs(inputs: Any) -> list[Tensor]:
    """Lists the distinct tensors that require grad among a check's inputs."""
    return Binding(as_tuple(inputs), tuple).tensors


def real_size(tensors: list[Tensor]) -> int:
    return sum(x.numel() * (1 + x.is_complex()) for x in tensors)


class Glimpse:
    """Calls the function on the caller's own tensors, as torch does: it may read them from a closure."""

    def __init__(self, func: Callable[..., Any], inputs: Any) -> None:
        self._func, self._arguments = func, as_tuple(inputs)
        self._inputs = moving_inputs(inputs)
        self._forward_seconds = self._backward_seconds = float("inf")
        self._outputs = self._evaluate()

    def rows(self, eps: float) -> Iterator[list[Tensor]]:
        """Gives rows of the Jacobian, a tensor for each input. The outputs that respond most come first."""
        if not self._outputs or not (size := sum(len(output) for output in self._outputs)):
            return
        response = self._response(eps)
        for index in response.topk(min(size, _MOST_ROWS)).indices.tolist():
            if response[index] == 0:
                return
            yield self._row(index)

    def full_mode_seconds(self, *, precise: bool, reverse: bool) -> float:
        """Forecasts full mode: two calls for each input number, and in reverse mode two backwards for each output."""
        outputs = sum(len(output) for output in self._outputs) if reverse else 0
        timings = _TIMINGS if precise and self._forward_seconds < _LONG_CALL else 1
        if precise:
            for _ in range(timings):
                self._evaluate()
        if outputs:
            for _ in range(timings):
                with suppress(RuntimeError):  # which the check itself reports
                    self._row(0)
        calls = 2 * real_size(self._inputs) * (2 if self._is_complex else 1)  # for each part of a complex output
        backward = self._backward_seconds if self._backward_seconds < float("inf") else 0.0
        return calls * self._forward_seconds + 2 * outputs * backward + self.bookkeeping_seconds

    @property
    def bookkeeping_seconds(self) -> float:
        """Guesses what full mode spends beside the calls, on filling and comparing Jacobians."""
        inputs, outputs = real_size(self._inputs), sum(len(output) for output in self._outputs)
        return _SECONDS_A_NUMBER * (inputs + outputs) + _SECONDS_AN_ENTRY * inputs * outputs

    def _evaluate(self) -> list[Tensor]:
        start = clock.now()
        result = self._func(*self._arguments)
        self._forward_seconds = min(self._forward_seconds, clock.now() - start)
        outputs = as_tuple(result)
        self._is_complex = any(output.is_complex() for output in outputs)
        real = (torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in outputs if y.requires_grad)
        return [y.reshape(-1) for y in real]

    def _response(self, eps: float) -> Tensor:
        """Measures how far each output moves along one random direction."""
        before = torch.cat([y.detach().double().cpu() for y in self._outputs])
        if any(x.layout is not torch.strided for x in self._inputs):
            return torch.ones_like(before)
        generator, saved = torch.Generator().manual_seed(0), [x.detach().clone() for x in self._inputs]
        try:
            for x in self._inputs:
                x.data.add_(torch.randn(x.shape, dtype=x.dtype, generator=generator, device="cpu").to(x.device) * eps)
            after = torch.cat([y.detach().double().cpu() for y in self._evaluate()])
        finally:
            for x, values in zip(self._inputs, saved, strict=True):
                x.data.copy_(values)
        return (after - before).abs().nan_to_num() if after.shape == before.shape else torch.ones_like(before)

    def _row(self, index: int) -> list[Tensor]:
        for output in self._outputs:
            if index < len(output):
                break
            index -= len(output)
        cotangent = torch.zeros_like(output)
        cotangent[index] = 1
        start = clock.now()
        found = torch.autograd.grad(output, self._inputs, cotangent, retain_graph=True, allow_unused=True)
        self._backward_seconds = min(self._backward_seconds, clock.now() - start)
        return [gradient.to_dense() for gradient in found if gradient is not None]
