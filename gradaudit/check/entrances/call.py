"""Turns any call, nested containers and modules included, into a pure function of tensors."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from gradaudit.check.differences.layout import dense
from gradaudit.check.differences.problem import Point, Tensors
from gradaudit.check.differences.sparse import is_sparse, stored_values, with_values
from gradaudit.check.state import RandomState
from gradaudit.check.torch_private import edge_of, graph_edges
from gradaudit.tensors import trees
from gradaudit.tensors.binding import Binding
from gradaudit.tensors.strides import copy_with_strides


def widened(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


class PureCall:
    """A call of which every evaluation gets fresh copies of all tensors and the same random numbers."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._fn = fn
        state = {}
        if isinstance(fn, torch.nn.Module):
            state = {**dict(fn.named_parameters()), **dict(fn.named_buffers())}
        given = tuple(args), dict(kwargs), state
        self._binding = binding = Binding.nested(given, chosen=lambda _: True)
        self.random_state = RandomState(binding.leaves)
        self._tensors = [
            t.detach().coalesce() if t.is_sparse and t.requires_grad else t.detach() for t in binding.tensors
        ]
        self._names: dict[int, str] = {}  # by their number, those that require grad
        paths = trees.paths(given)
        for number, (tensor, place) in enumerate(zip(binding.tensors, binding.places, strict=True)):
            if tensor.requires_grad:
                name = ("args", "kwargs", "parameters")[int(paths[place][1])] + paths[place][3:]
                self._names[number] = f"{name}.values()" if is_sparse(tensor) else name
        if not self._names:
            raise ValueError("No tensor in args, kwargs or the module's parameters requires grad.")
        self.differentiable = [self._tensors[number] for number in self._names]

    def evaluate(self, *, double: bool = False) -> Point:
        tensors = list(map(widened, self._tensors)) if double else self._tensors
        sources = (stored_values(t) if is_sparse(t) else dense(t) for t in (tensors[n] for n in self._names))
        inputs = tuple(copy_with_strides(source).detach().requires_grad_() for source in sources)

        def run(values: Sequence[Tensor]) -> Any:
            given = dict(zip(self._names, values, strict=True))
            args, kwargs, state = self._binding.given([_stand_in(t, given.get(n)) for n, t in enumerate(tensors)])
            self.random_state.restore()
            if isinstance(self._fn, torch.nn.Module):
                return torch.func.functional_call(self._fn, state, args, kwargs)
            return self._fn(*args, **kwargs)

        def function(*values: Tensor) -> Tensors:
            return tuple(dense(leaf) for leaf in trees.leaves(run(values)) if _is_inexact(leaf))

        result = run(inputs)
        paths, leaves = trees.paths(result), trees.leaves(result)
        for path, leaf in zip(paths, leaves, strict=True):
            if not isinstance(leaf, Tensor | Number | str | torch.Size | torch.dtype | torch.device | None):
                raise TypeError(
                    f"output{path} is a {type(leaf).__name__}, which check_grads cannot look into. "
                    "Return its tensors in a tuple, list or dict."
                )
        named = {f"output{path}": dense(leaf) for path, leaf in zip(paths, leaves, strict=True) if _is_inexact(leaf)}
        if not named:
            raise ValueError("fn returns no floating-point or complex tensor, so there is nothing to check.")
        self._refuse_captured(tuple(named.values()))
        return Point(function, inputs, tuple(named.values()), list(self._names.values()), list(named))

    def _refuse_captured(self, outputs: Tensors) -> None:
        """Refuses a function that reads the original instead of its argument: it would look constant, and pass."""
        edges = {edge_of(self._binding.tensors[number]): name for number, name in self._names.items()}
        for edge in graph_edges(outputs):
            if edge in edges:
                raise ValueError(
                    f"fn reads {edges[edge]} from somewhere other than its arguments. "
                    "Make it use the argument, or pass the module itself as fn."
                )


def _is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _stand_in(tensor: Tensor, value: Tensor | None) -> Tensor:
    """Makes a fresh tensor that looks like this one to a kernel, and holds `value` if there is one."""
    if tensor.is_conj() and not is_sparse(tensor):
        return copy_with_strides(tensor.conj() if value is None else value.conj()).conj()
    if value is None:
        return copy_with_strides(tensor)
    if is_sparse(tensor):
        return with_values(tensor, value.clone())
    return value.to_mkldnn() if tensor.is_mkldnn else copy_with_strides(value)
