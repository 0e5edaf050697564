"""Tells which backwards a gradient check has run, and for which of their inputs.

A call in a check is not enough: it may be under `no_grad`, or lead to a weight that the check never moves. So a hook
on the call's node waits for the backward pass, and asks autograd which gradients that pass wants.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

import gradaudit
from gradaudit import check as our_checks
from gradaudit.check.torch_private import GRADCHECK
from gradaudit.source.backwards import Backward
from gradaudit.tensors.trees import tensors_returned
from gradaudit.watch.inputs import named_tensors
from gradaudit.watch.taps import Form, Sighting, Taps
from gradaudit.watch.torch_private import has_cpp_backward, in_backward, is_wanted

Nesting = tuple[str, ...]  # "rev" and "fwd", in the order applied


class Reached(NamedTuple):
    backward: Backward
    through: str  # the name of what was called
    nestings: tuple[Nesting, ...]
    inputs: tuple[str, ...]

    @property
    def ran_backward(self) -> bool:
        return any("rev" in nesting for nesting in self.nestings)


class Reaches:
    """Changes the checkers for the rest of the process's life. Make it before the suite is imported."""

    def __init__(self, taps: Taps) -> None:
        self.found: set[Reached] = set()
        self.on_new: Callable[[Reached], object] = lambda _: None
        self.running: tuple[Nesting, ...] = ()  # what the outermost check that is under way compares
        self._taps = taps
        taps.listeners.append(self._listen)
        for name, nestings in (("gradcheck", _first), ("gradgradcheck", _second)):
            self._watch(name, nestings, homes=(GRADCHECK, torch.autograd))
            self._watch(name, nestings, homes=(our_checks, gradaudit))
        self._watch("check_grads", _up_to_order, homes=(our_checks, gradaudit))

    def _watch(
        self, name: str, nestings: Callable[[Mapping[str, Any]], Iterable[Nesting]], homes: tuple[Any, ...]
    ) -> None:
        original = getattr(homes[0], name)

        @wraps(original)
        def checker(*args: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            if self.running:
                return original(*args, **options)
            self.running = tuple(nestings(options))
            self._taps.start_over()
            try:
                return original(*args, **options)
            finally:
                self.running = ()
                self._taps.start_over()

        for home in homes:
            setattr(home, name, checker)

    def _listen(self, sighting: Sighting) -> Callable[[Any], None] | None:
        nestings, tap = self.running, sighting.tap
        if not nestings or not torch.is_grad_enabled():
            return None
        assert tap.backward
        if in_backward():  # it is part of a gradient, so a second derivative is its first
            nestings = tuple(dict.fromkeys(nesting[1:] or nesting for nesting in nestings))
        inputs = {name: _plain(tensor) for name, tensor in named_tensors(sighting).items()}
        sources = {name: tensor.grad_fn or tensor for name, tensor in inputs.items() if tensor.requires_grad}
        whole = Reached(tap.backward, tap.name, nestings, tuple(sources))
        if whole in self.found or not sources:
            return None

        def on_backward(*_: Any) -> None:
            if self.running and sources:
                self._note(whole._replace(inputs=tuple(name for name, s in sources.items() if _is_wanted(s))))
                sources.clear()

        def hook(result: Any) -> None:
            outputs = list(map(_plain, tensors_returned(result)))
            if tap.form is Form.COMPILED and not has_cpp_backward(outputs, inputs.values()):
                return
            if not whole.ran_backward:
                self._note(whole)
                return
            for node in {output.grad_fn for output in outputs} - {None, *sources.values()}:
                node.register_hook(on_backward)  # type: ignore[union-attr]

        return hook

    def _note(self, reached: Reached) -> None:
        if reached.inputs and reached not in self.found:
            self.found.add(reached)
            self.on_new(reached)


def _plain(tensor: Tensor) -> Tensor:
    """Looks through `vmap`, under which a tensor shows no graph."""
    return tensor if tensor.requires_grad else torch.func.debug_unwrap(tensor)


def _is_wanted(source: Any) -> bool:
    return is_wanted(get_gradient_edge(source).node if isinstance(source, Tensor) else source)


def _first(options: Mapping[str, Any]) -> Iterable[Nesting]:
    asked = {("rev",): options.get("check_backward_ad", True), ("fwd",): options.get("check_forward_ad")}
    return (nesting for nesting, wanted in asked.items() if wanted)


def _second(options: Mapping[str, Any]) -> Iterable[Nesting]:
    asked = {("rev", "rev"): options.get("check_rev_over_rev", True), ("rev", "fwd"): options.get("check_fwd_over_rev")}
    return (nesting for nesting, wanted in asked.items() if wanted)


def _up_to_order(options: Mapping[str, Any]) -> Iterable[Nesting]:
    order, modes = options.get("order", 1), options.get("modes", ("rev",))
    if not (isinstance(order, int) and isinstance(modes, tuple | list)):  # which the check is about to refuse
        return ()
    return (nesting for depth in range(order) for nesting in product(modes, repeat=depth + 1))
