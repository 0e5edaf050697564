"""Arguments for any op: from the strategy that it declares, or else by varying its samples."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from hypothesis import strategies as st
from hypothesis.strategies import DrawFn, SearchStrategy
from torch import Tensor

from gradaudit.common.errors import InputError
from gradaudit.ops.checking import our_samples
from gradaudit.ops.dtypes import dtype_name
from gradaudit.ops.opinfo import OpInfo
from gradaudit.ops.samples import CI_SEED, Call, Make, SampleInput
from gradaudit.strategies.pieces import LAYOUTS, MAGNITUDES, SEEDS, ZEROS, laid_out, uniform, with_zeros
from gradaudit.tensors.strides import copy_with_strides, is_plain
from gradaudit.tensors.trees import map_leaves, map_tensors, tensors_in

MOST_ELEMENTS = 2048  # that a tensor is grown to; a sample that is larger already may stay so
# Kernels take another path at a multiple of their vector width or block size, and just beside it.
_SIZES = st.one_of(
    st.sampled_from([1, 2, 3, 1, 2, 3, 4, 5, 7, 0]),
    st.integers(1, 40),
    st.sampled_from([8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257]),
)
_RESIZINGS = st.sampled_from(["nowhere", "axis", "axis", "size", "size and numbers", "one tensor"])

Shapes = dict[int, list[int]]  # by the identity of the tensor


def arguments(op: OpInfo, dtype: torch.dtype | None = None, device: str = "cpu") -> SearchStrategy[SampleInput]:
    """Draws what `gradaudit fuzz` tries on this op. The dtype defaults to the op's first."""
    dtype = dtype or op.dtypes[0]
    if op.strategy is not None:
        strategy = op.strategy(Make(device, dtype))
        if not isinstance(strategy, SearchStrategy):
            raise InputError(f"The strategy of {op.name} must return a Hypothesis strategy, not {strategy!r}.")
        return _with_some_frozen(strategy)
    with torch.random.fork_rng(devices=[]):
        samples = our_samples(op, device, dtype_name(dtype), CI_SEED)
    return st.sampled_from(samples).flatmap(variations)


@st.composite
def variations(draw: DrawFn, sample: Call) -> SampleInput:
    """Draws the sample with other sizes, layouts, magnitudes and zeros, and fewer inputs that need gradients.

    Integer and boolean tensors are only ever cut, since nothing says which of their values the op allows.
    """
    found = _plain_tensors(sample.args, sample.kwargs)
    shapes, numbers = _draw_shapes(draw, found)
    generator = torch.Generator().manual_seed(draw(SEEDS))
    varied = {}
    for key, tensor in found.items():
        values = _resized(tensor.detach().cpu(), shapes[key], generator)
        if tensor.requires_grad:
            values = with_zeros(values * draw(MAGNITUDES), draw(ZEROS), generator)
        values, layout = values.to(tensor.device), draw(st.just("as given") | LAYOUTS | LAYOUTS)
        if layout != "as given" or values.shape != tensor.shape:
            values = laid_out(values, layout)
        else:
            values = copy_with_strides(values, like=tensor)
        varied[key] = values.requires_grad_(tensor.requires_grad)
    args, kwargs = map_tensors(_renumbered((sample.args, sample.kwargs), numbers), lambda t: varied.get(id(t), t))
    return _freeze_some(draw, args, kwargs)


@st.composite
def _with_some_frozen(draw: DrawFn, strategy: SearchStrategy[SampleInput]) -> SampleInput:
    sample = draw(strategy)
    if not isinstance(sample, SampleInput):
        raise InputError(f"A strategy must draw SampleInputs, not a {type(sample).__name__}.")
    return _freeze_some(draw, (sample.input, *sample.args), sample.kwargs)


def _freeze_some(draw: DrawFn, args: Sequence[Any], kwargs: Mapping[str, Any]) -> SampleInput:
    """Detaches some inputs: a backward computes only the gradients that are needed, often by another path."""
    live = [key for key, tensor in _plain_tensors(args, kwargs).items() if tensor.requires_grad]
    frozen = {key for key in live if len(live) > 1 and draw(st.sampled_from([False, False, False, True]))}
    if len(frozen) < len(live):
        args, kwargs = map_tensors((args, kwargs), lambda t: t.detach() if id(t) in frozen else t)
    return SampleInput(args[0], args=args[1:], kwargs=kwargs)


def _plain_tensors(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, Tensor]:
    return {id(tensor): tensor for tensor in tensors_in((args, kwargs)) if is_plain(tensor)}


def _draw_shapes(draw: DrawFn, found: Mapping[int, Tensor]) -> tuple[Shapes, dict[int, int]]:
    """Draws new shapes, and the sizes that have changed everywhere and so may stand in other arguments too.

    Nothing says which dimensions must agree, so each change guesses: those of equal size and equal place from
    the end, all those of equal size, or none.
    """
    shapes = {key: list(tensor.shape) for key, tensor in found.items()}
    places = [(key, dim) for key, shape in shapes.items() for dim in range(-len(shape), 0)]
    numbers = {}
    for _ in range(min(3, len(places))):
        how = draw(_RESIZINGS)
        if how == "nowhere":
            break
        key, dim = draw(st.sampled_from(places))
        old, new = shapes[key][dim], draw(_SIZES)
        tied = [(k, d) for k, d in places if shapes[k][d] == old]
        if how in ("axis", "one tensor"):
            tied = [(k, d) for k, d in tied if d == dim and (how == "axis" or k == key)]
        trial = {k: [new if (k, d) in tied else s[d] for d in range(-len(s), 0)] for k, s in shapes.items()}
        if all(_can_become(found[k], shape) for k, shape in trial.items()):
            shapes = trial
            if how == "size and numbers":
                numbers[old] = new
    return shapes, numbers


def _can_become(tensor: Tensor, shape: Sequence[int]) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return math.prod(shape) <= max(MOST_ELEMENTS, tensor.numel())
    return all(new <= old for new, old in zip(shape, tensor.shape, strict=True))


def _resized(tensor: Tensor, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Keeps the leading corner, which keeps a matrix triangular or definite, and fills in from the same range."""
    corner = tuple(slice(min(old, new)) for old, new in zip(tensor.shape, shape, strict=True))
    kept = tensor.resolve_conj()[corner]
    if list(kept.shape) == list(shape):
        return kept
    parts = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    finite = parts[parts.isfinite()]
    low, high = (finite.min().item(), finite.max().item()) if finite.numel() else (-1.0, 1.0)
    if low == high:
        low, high = sorted((low / 2, low or 1.0))
    grown = uniform(shape, tensor.dtype, low, high, generator)
    grown[corner] = kept
    return grown


def _renumbered(arguments: Any, numbers: Mapping[int, int]) -> Any:
    def change(leaf: Any) -> Any:
        if type(leaf) is torch.Size:
            return torch.Size(map(change, leaf))
        return numbers.get(leaf, leaf) if type(leaf) is int else leaf

    return map_leaves(arguments, change)
