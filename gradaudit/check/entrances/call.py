"""Turns any call, with its containers, modules and other objects, into a pure function of tensors."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from enum import Enum
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from gradaudit.check.differences.layout import dense
from gradaudit.check.differences.passes import Scene, Tensors, TrainingPasses
from gradaudit.check.differences.problem import Point
from gradaudit.check.differences.sparse import is_sparse, stored_values, with_values
from gradaudit.check.entrances.holders import Holding, exchanged, holdings_in, names_around, owner_of
from gradaudit.check.state import RandomState, changed
from gradaudit.check.torch_private import edge_of, graph_edges, leaves_among, uncompiled_name
from gradaudit.tensors import trees
from gradaudit.tensors.binding import Binding
from gradaudit.tensors.strides import copy_with_strides, is_plain
from gradaudit.tensors.widths import in_double, is_inexact


class Evaluation(NamedTuple):
    point: Point
    overwritten: list[str]  # the inputs that the function changed without telling autograd


class PureCall:
    """A call of which every evaluation gets fresh copies of all tensors and the same random numbers."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        reference: Callable[..., Any] | None = None,
    ) -> None:
        self._fn, self._reference = fn, reference
        self.has_reference = reference is not None
        given = tuple(args), dict(kwargs)
        self._binding = Binding.nested(given, chosen=lambda _: True)
        names = [f"args{path}" for path in trees.paths(given[0])] + [f"kwargs{path}" for path in trees.paths(given[1])]
        leaves = list(zip(names, self._binding.leaves, strict=True))
        owner = owner_of(fn)
        self._holdings = holdings_in([*leaves, ("self", owner), ("fn", fn)])
        held = [(_label(name, owner), tensor) for holding in self._holdings for name, tensor in holding.named()]
        named: dict[int, tuple[str, Tensor]] = {}
        for name, leaf in leaves + held:
            if isinstance(leaf, Tensor):
                if is_lazy(leaf):
                    raise ValueError(f"{name} is not initialised. Call the lazy module once before checking it.")
                named.setdefault(id(leaf), (name, leaf))
        # All of these are keyed by the identity of the caller's tensor.
        self._originals = {key: tensor for key, (_, tensor) in named.items()}
        self._names = {
            key: name + (".values()" if is_sparse(t) else "") for key, (name, t) in named.items() if t.requires_grad
        }
        if not self._names:
            raise ValueError("No tensor in args, kwargs or the module's parameters requires grad.")
        self._reference_holdings = holdings_in([("self", owner_of(reference)), ("reference", reference)])
        self._twins = self._pair_with_reference()
        self._strangers: dict[int, Tensor] = {}
        self._scene: Scene = nullcontext
        self.random_state = RandomState([*self._binding.leaves, *self._originals.values()])
        self.differentiable = [_detached(self._originals[key]) for key in self._names]

    def evaluate(self, *, double: bool = False, reference: bool = False) -> Evaluation:
        """Calls the function or its reference, in the given dtypes or in float64."""
        fn, holdings, originals = self._fn, self._holdings, self._originals
        who = "reference" if reference else "fn"
        if reference and self._reference is not None:
            fn, holdings = self._reference, holdings + self._reference_holdings
            own = (tensor for holding in self._reference_holdings for _, tensor in holding.named())
            originals = {id(tensor): tensor for tensor in own if id(tensor) not in self._twins} | originals
        tensors = {key: in_double(_detached(t)) if double else _detached(t) for key, t in originals.items()}
        sources = (stored_values(t) if is_sparse(t) else dense(t) for t in (tensors[key] for key in self._names))
        inputs = tuple(copy_with_strides(source).detach().requires_grad_() for source in sources)

        def copies(values: Sequence[Tensor]) -> dict[int, Tensor]:
            given = dict(zip(self._names, values, strict=True))
            return {key: _stand_in(tensor, given.get(key)) for key, tensor in tensors.items()}

        def function(*values: Tensor) -> Tensors:
            return tuple(dense(leaf) for _, leaf in self._run(fn, holdings, copies(values)) if is_inexact(leaf))

        first = copies(inputs)
        histories = [first[key].grad_fn for key in self._names]
        named = _outputs(self._run(fn, holdings, first), who)
        outputs, names = tuple(named.values()), list(self._names.values())
        passes = TrainingPasses(lambda: self._scene, self._strangers)
        overwritten = [
            name
            for (key, name), history, tensor in zip(self._names.items(), histories, inputs, strict=True)
            if is_plain(first[key]) and first[key].grad_fn is history and changed(first[key], tensor)
        ]
        reached = self._leaves_behind(outputs, who)
        if not (double or reference):
            self._strangers |= {key: leaf for key, leaf in reached.items() if key not in set(map(id, inputs))}
        return Evaluation(Point(function, inputs, outputs, names, list(named), passes), overwritten)

    def unchecked(self) -> tuple[str, ...]:
        """Names the other tensors that require grad and feed the outputs."""
        names = names_around(self._fn) if self._strangers else {}
        strangers = self._strangers.items()
        return tuple(sorted(f"{names.get(key, 'a tensor')} of shape {list(t.shape)}" for key, t in strangers))

    def _run(
        self, fn: Callable[..., Any], holdings: Sequence[Holding], copies: dict[int, Tensor]
    ) -> list[tuple[str, Any]]:
        args, kwargs = self._binding.given([copies[id(tensor)] for tensor in self._binding.tensors])
        copies |= {key: copies[twin] for key, twin in self._twins.items()}
        self._scene = partial(exchanged, holdings, [holding.given(copies) for holding in holdings])
        self.random_state.restore()
        with self._scene():  # the result may be one of the objects that hold the copies
            return trees.named_results(fn(*args, **kwargs), "output")

    def _pair_with_reference(self) -> dict[int, int]:
        """Finds the function's tensor for each that only the reference holds: of the same name, or else equal."""
        ours = {uncompiled_name(name): tensor for holding in self._holdings for name, tensor in holding.named()}
        theirs = {
            uncompiled_name(name): tensor for holding in self._reference_holdings for name, tensor in holding.named()
        }
        spare = [tensor for name, tensor in ours.items() if name not in theirs and tensor.requires_grad]
        twins = {}
        for name, tensor in theirs.items():
            if id(tensor) in self._originals:
                continue
            if name in ours and ours[name].shape == tensor.shape:
                twins[id(tensor)] = id(ours[name])
            elif equal := [i for i, t in enumerate(spare) if t.shape == tensor.shape and not changed(t, tensor.to(t))]:
                twins[id(tensor)] = id(spare.pop(equal[0]))
        return twins

    def _leaves_behind(self, outputs: Tensors, who: str) -> dict[int, Tensor]:
        """Refuses a function that reads the original instead of its argument: it would look constant, and pass."""
        originals = {edge_of(self._originals[key]): name for key, name in self._names.items()}
        edges = graph_edges(outputs)
        for edge in edges:
            if edge in originals:
                raise ValueError(
                    f"{who} reads {originals[edge]} from somewhere other than its arguments. "
                    f"Make it use the argument, or pass the module itself as {who}."
                )
        return {id(leaf): leaf for leaf in leaves_among(node for node, _ in edges)}


def _label(name: str, owner: object) -> str:
    is_own = isinstance(owner, Module) and name.startswith("self.")
    return f"parameters[{name.removeprefix('self.')!r}]" if is_own else name


def _outputs(results: list[tuple[str, Any]], who: str) -> dict[str, Tensor]:
    for name, leaf in results:
        if not isinstance(leaf, Tensor | Number | str | Enum | torch.Size | torch.dtype | torch.device | None):
            raise TypeError(
                f"{name} is a {type(leaf).__name__}, which check_grads cannot look into. "
                "Return its tensors in a tuple, list, dict or dataclass."
            )
    named = {name: dense(leaf) for name, leaf in results if is_inexact(leaf)}
    if not named:
        raise ValueError(f"{who} returns no floating-point or complex tensor, so there is nothing to check.")
    return named


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach().coalesce() if tensor.is_sparse and tensor.requires_grad else tensor.detach()


def _stand_in(tensor: Tensor, value: Tensor | None) -> Tensor:
    """Makes a fresh tensor that looks like this one to a kernel, and holds `value` if there is one."""
    if tensor.is_conj() and not is_sparse(tensor):
        return copy_with_strides(tensor.conj() if value is None else value.conj()).conj()
    if value is None:
        return copy_with_strides(tensor)
    if is_sparse(tensor):
        return with_values(tensor, value.clone())
    return value.to_mkldnn() if tensor.is_mkldnn else copy_with_strides(value)
