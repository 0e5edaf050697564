"""Arguments for any op: from the strategy that it declares, or else by varying its samples."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from hypothesis import assume
from hypothesis import strategies as st
from hypothesis.strategies import DrawFn, SearchStrategy
from torch import Tensor

from gradaudit.common.errors import InputError
from gradaudit.ops.checking import our_samples
from gradaudit.ops.dtypes import dtype_name
from gradaudit.ops.opinfo import OpInfo
from gradaudit.ops.samples import CI_SEED, Call, Make, SampleInput, declared_range
from gradaudit.strategies.options import Place, changed, dims_of, flags_of
from gradaudit.strategies.pieces import LAYOUTS, MAGNITUDES, SEEDS, ZEROS, laid_out, uniform, with_zeros
from gradaudit.tensors.strides import copy_with_strides, is_plain
from gradaudit.tensors.structure import Structure, essential, structures
from gradaudit.tensors.trees import map_leaves, map_tensors, tensors_in
from gradaudit.tensors.widths import is_inexact

MOST_ELEMENTS = 2048  # that a tensor is grown to; a sample that is larger already may stay so
# Kernels take another path at a multiple of their vector width or block size, and just beside it.
_SIZES = st.one_of(
    st.sampled_from([1, 2, 3, 1, 2, 3, 4, 5, 7, 0]),
    st.integers(1, 40),
    st.sampled_from([8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257]),
)
_RESIZINGS = st.sampled_from(["nowhere", "axis", "axis", "size", "size and numbers", "one tensor"])

_NOW_AND_THEN = st.sampled_from([False, False, False, True])
_NEW_AXES = st.sampled_from([(), (), (True,), (False,), (True, False), (True, False)])  # whether each is behind `dim`
_HIGHEST_RANK = 4  # that gets no more axes

Bounds = tuple[float, float] | None
Tensors = dict[int, Tensor]  # by the identity of the sample's tensor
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
    """Draws the sample with other sizes, layouts, magnitudes, zeros and options, and fewer inputs that need gradients.

    Integer and boolean tensors are only ever cut or repeated, since nothing says which values the op allows.
    """
    given = _plain_tensors(sample.args, sample.kwargs)
    obeyed = {key: _obeyed(tensor) for key, tensor in given.items()}
    free = not any(obeyed.values())  # a structure is tied to its dimensions
    sample, found = _with_more_axes(draw, sample, given) if free else (sample, given)
    shapes, numbers = _draw_shapes(draw, found)
    sample = _with_other_options(draw, sample, max(map(len, shapes.values()), default=0) if free else 0)
    generator = torch.Generator().manual_seed(draw(SEEDS))
    varied = {}
    for key, tensor in found.items():
        values = _resized(tensor.detach().cpu(), shapes[key], generator)
        if tensor.requires_grad:
            values = _rescaled(draw, values, declared_range(given[key]), obeyed[key], generator)
        if obeyed[key]:
            values = _keeping(obeyed[key][0], values)
        values, layout = values.to(tensor.device), draw(st.just("as given") | LAYOUTS | LAYOUTS)
        if layout != "as given" or values.shape != tensor.shape:
            values = laid_out(values, layout)
        else:
            values = copy_with_strides(values, like=tensor)
        varied[key] = values.requires_grad_(tensor.requires_grad)
    args, kwargs = map_tensors(_renumbered((sample.args, sample.kwargs), numbers), lambda t: varied.get(id(t), t))
    return _freeze_some(draw, args, kwargs)


def _obeyed(tensor: Tensor) -> list[Structure]:
    return essential(structures(tensor))[:1] if is_inexact(tensor) else []


def _rescaled(
    draw: DrawFn, values: Tensor, bounds: Bounds, obeyed: list[Structure], generator: torch.Generator
) -> Tensor:
    """Scales the values. Those with a declared range are drawn anew within it instead."""
    if bounds is None:
        values = values * draw(MAGNITUDES)
    elif draw(st.booleans()):
        values = uniform(values.shape, values.dtype, *bounds, generator)
    if obeyed or (bounds and not bounds[0] <= 0 < bounds[1]):
        return values
    return with_zeros(values, draw(ZEROS), generator)


def _keeping(structure: Structure, values: Tensor) -> Tensor:
    """Restores the structure, unless the new shape cannot have it. Then the example is given up."""
    if structure.holds(values) or not values.numel():
        return values
    assume(structure.fits(values.shape) and values.any())
    return structure.imposed(values)


def _with_more_axes(draw: DrawFn, sample: Call, found: Tensors) -> tuple[Call, Tensors]:
    """Gives the tensors of the highest rank a new axis after `dim`, and one before it. Samples seldom have both."""
    rank, dims = max((tensor.ndim for tensor in found.values()), default=0), dims_of(sample)
    if len(dims) != 1 or not 0 < rank < _HIGHEST_RANK:
        return sample, found
    ((place, dim),) = dims.items()
    axis = dim % rank
    for behind in draw(_NEW_AXES):
        size = draw(st.sampled_from([1, 2, 1, 3] if behind else [2, 3, 1]))
        if all(size * tensor.numel() <= MOST_ELEMENTS for tensor in found.values()):
            found = {key: _stacked(x, axis + behind, size) if x.ndim == rank else x for key, x in found.items()}
            rank, axis = rank + 1, axis + (not behind)
            dim = axis - rank if draw(_NOW_AND_THEN) else axis
    return changed(sample, {place: dim}), found


def _stacked(tensor: Tensor, place: int, size: int) -> Tensor:
    """Adds an axis: of new values from the same range, or of copies if they are whole numbers."""
    values = tensor.detach()
    if is_inexact(tensor):
        shape = [*values.shape[:place], size, *values.shape[place:]]
        fresh = _resized(values.unsqueeze(place).cpu(), shape, torch.Generator())
        return fresh.to(tensor.device).requires_grad_(tensor.requires_grad)
    return torch.stack([values] * size, place)


def _with_other_options(draw: DrawFn, sample: Call, rank: int) -> Call:
    changes: dict[Place, Any] = {place: not flag for place, flag in flags_of(sample).items() if draw(_NOW_AND_THEN)}
    for place in dims_of(sample):
        if rank and draw(_NOW_AND_THEN):
            changes[place] = draw(st.sampled_from([*range(rank), *range(-rank, 0)]))
    return changed(sample, changes)


@st.composite
def _with_some_frozen(draw: DrawFn, strategy: SearchStrategy[SampleInput]) -> SampleInput:
    sample = draw(strategy)
    if not isinstance(sample, SampleInput):
        raise InputError(f"A strategy must draw SampleInputs, not a {type(sample).__name__}.")
    return _freeze_some(draw, (sample.input, *sample.args), sample.kwargs)


def _freeze_some(draw: DrawFn, args: Sequence[Any], kwargs: Mapping[str, Any]) -> SampleInput:
    """Detaches some inputs: a backward computes only the gradients that are needed, often by another path."""
    live = [key for key, tensor in _plain_tensors(args, kwargs).items() if tensor.requires_grad]
    frozen = {key for key in live if len(live) > 1 and draw(_NOW_AND_THEN)}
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
    if is_inexact(tensor):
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
