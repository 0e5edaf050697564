"""How the backward passes of a point are run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradaudit.check import torch_private
from gradaudit.tensors.trees import tensors_in

Tensors = tuple[Tensor, ...]
Gradients = Sequence[Tensor | None]
Roots = Callable[[Tensors], Sequence[Tensor]]  # picks, from a call's outputs, where a pass starts
Scene = Callable[[], AbstractContextManager[object]]  # puts one call's tensors back in the objects that held them


class Pass(NamedTuple):
    """One backward pass to run."""

    function: Callable[..., Tensors]
    inputs: Tensors
    outputs: Tensors
    roots: Roots
    cotangents: Sequence[Tensor]
    mode: TorchFunctionMode | None


class Style(Enum):
    """How a backward pass is run, in order of cost."""

    KEPT = auto()  # every pass runs on the one graph
    FRESH = auto()  # each has a forward of its own, since the graph serves only once, as a compiled one does
    PLAIN = auto()  # and is a plain `backward()`, since it adds to `.grad` itself, as a reentrant checkpoint does


class Passes:
    """Runs them all on the one graph, as torch's checker does."""

    style = Style.KEPT

    def around(self) -> AbstractContextManager[object]:
        """Gives the context in which a pass over this point's graph must run."""
        return nullcontext()

    def of_latest_call(self) -> "Passes":
        """Gives the passes for the graph that the function has just built."""
        return self

    def run(self, asked: Pass) -> Gradients:
        return torch_private.backward(asked.roots(asked.outputs), asked.inputs, asked.cotangents, mode=asked.mode)


class TrainingPasses(Passes):
    """Runs them outside autocast, with modules as their forward saw them, and in the cheapest style that works."""

    def __init__(self, latest: Callable[[], Scene], strangers: dict[int, Tensor]) -> None:
        """`strangers` gains the leaves, beside the inputs, that a plain `backward()` reaches."""
        self._latest, self._scene, self._strangers = latest, latest(), strangers

    @contextmanager
    def around(self) -> Iterator[None]:
        with self._scene(), _outside_autocast():
            yield

    def of_latest_call(self) -> Passes:
        return TrainingPasses(self._latest, self._strangers)

    def run(self, asked: Pass) -> Gradients:
        for style in (Style.KEPT, Style.FRESH):
            if style.value >= self.style.value and (found := self._attempt(asked, style)) is not None:
                self.style = style
                return found
        found = self._plain(asked)
        self.style = Style.PLAIN
        return found

    def _attempt(self, asked: Pass, style: Style) -> Gradients | None:
        kept = style is Style.KEPT
        outputs = asked.outputs if kept else asked.function(*asked.inputs)
        try:
            with (self if kept else self.of_latest_call()).around():
                roots = asked.roots(outputs)
                found = torch_private.backward(roots, asked.inputs, asked.cotangents, mode=asked.mode, keep=kept)
        except Exception:  # if the backward itself is at fault, the plain pass raises this again
            return None
        return found if all(tensor.grad is None for tensor in asked.inputs) else None

    def _plain(self, asked: Pass) -> Gradients:
        with _Leaves() as leaves:
            outputs = asked.function(*asked.inputs)
        own = {id(tensor): tensor for tensor in asked.inputs}
        reached = leaves.found | {id(leaf): leaf for leaf in torch_private.graph_leaves(outputs)}
        before = [(leaf, leaf.grad) for key, leaf in reached.items() if key not in own]
        before += [(tensor, None) for tensor in asked.inputs]
        try:
            for leaf, _ in before:
                leaf.grad = None
            with self.of_latest_call().around():
                torch_private.accumulate(asked.roots(outputs), asked.cotangents, asked.mode)
            self._strangers |= {key: leaf for key, leaf in reached.items() if key not in own and leaf.grad is not None}
            return [tensor.grad for tensor in asked.inputs]
        finally:
            for leaf, gradient in before:
                leaf.grad = gradient


class _Leaves(TorchFunctionMode):
    """Sees the leaves that a forward reads, also where it builds no graph."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[int, Tensor] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            self.found |= {id(t): t for t in tensors_in((args, kwargs)) if t.requires_grad and t.is_leaf}
        return func(*args, **(kwargs or {}))


def autocast_devices() -> list[str]:
    return [device for device in ("cpu", "cuda", "xpu", "mps") if torch.is_autocast_enabled(device)]


@contextmanager
def _outside_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for device in autocast_devices():
            stack.enter_context(torch.autocast(device, enabled=False))
        yield
