"""Plants faults in the gradient of a check that has passed, to see which it would pass too."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradaudit.check.audit.glimpse import Glimpse, moving_inputs
from gradaudit.check.torch_private import fast_mode_passes
from gradaudit.common.sites import DEFAULT_TOLERANCES

Tolerances = tuple[float, float]  # atol and rtol

FAULTS: dict[str, Callable[[Tensor], Tensor]] = {
    "zero": torch.zeros_like,
    "negated": torch.neg,
    "halved": lambda gradient: gradient / 2,
    "shifted": lambda gradient: gradient.roll(1),  # by one element
}


class Planted(NamedTuple):
    vacuous: bool
    passes: tuple[str, ...]  # the faults that it passes as written, and a strict check fails


def strict(written: Tolerances) -> Tolerances:
    return min(written[0], DEFAULT_TOLERANCES[0]), min(written[1], DEFAULT_TOLERANCES[1])


def plant(
    glimpse: Glimpse, func: Callable[..., Any], inputs: Any, options: Mapping[str, Any], *, fast: bool
) -> Planted:
    """Judges fast mode by running it on each fault, and full mode by the rows of the Jacobian that it compares."""
    written = options["atol"], options["rtol"]
    lets_through = _passed_by_fast_mode(func, inputs, options) if fast else set(FAULTS)
    strict_passes = {"zero", *lets_through}
    if not fast and written == strict(written):
        lets_through, strict_passes = set(), {"zero"}
    for row in glimpse.rows(options["eps"]):
        strict_passes = {name for name in strict_passes if _passes(name, row, strict(written))}
        if not fast:
            lets_through = {name for name in lets_through if _passes(name, row, written)}
        if not strict_passes & {"zero", *lets_through} and (fast or not lets_through):
            break
    vacuous = "zero" in strict_passes
    return Planted(vacuous, tuple(name for name in FAULTS if name in lets_through - strict_passes and not vacuous))


def tighter_tolerances(written: Tolerances) -> Iterator[Tolerances]:
    """Gives steps from a strict check up to just below the written one: first in atol, then in rtol."""
    atol, rtol = strict(written)
    for exponent in range(-5, 3):
        if atol <= (step := float(f"1e{exponent}")) < written[0]:
            yield step, rtol
    for exponent in range(-3, 1):
        if rtol <= (step := float(f"1e{exponent}")) < written[1]:
            yield written[0], step


def _passes(fault: str, row: list[Tensor], tolerances: Tolerances) -> bool:
    atol, rtol = tolerances
    return all(torch.allclose(FAULTS[fault](part), part, rtol, atol) for part in row)


def _passed_by_fast_mode(func: Callable[..., Any], inputs: Any, options: Mapping[str, Any]) -> set[str]:
    def passes(fault: str) -> bool:
        def hook(gradient: Tensor | None) -> Tensor | None:
            # Grad mode is on in the inner backward of a second-order check, which belongs to the function.
            return gradient if gradient is None or torch.is_grad_enabled() else FAULTS[fault](gradient)

        with ExitStack() as hooks:
            for tensor in moving_inputs(inputs):
                hooks.callback(tensor.register_hook(hook).remove)
            kept = {name: options[name] for name in ("eps", "atol", "rtol", "nondet_tol", "masked")}
            return fast_mode_passes(func, inputs, forward=False, **kept)

    found = set()
    for fault in ("halved", "zero", "negated"):  # each is twice the error of the one before
        if not passes(fault):
            break
        found.add(fault)
    return found | ({"shifted"} if passes("shifted") else set())
