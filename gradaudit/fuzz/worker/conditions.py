"""Tells wrong gradients in one check apart, by what each depends on: the changes to its example that cure it."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from gradaudit.check import GradientMismatch
from gradaudit.check.errors import Topic
from gradaudit.ops.dtypes import LOW_DTYPES
from gradaudit.ops.samples import Call
from gradaudit.strategies.options import changed, dims_of, flags_of, options_of
from gradaudit.tensors.strides import copy_with_strides, is_plain
from gradaudit.tensors.widths import in_double, is_inexact

_LONG, _CUT_TO = 8, 4
_WHERE = " where "

Cure = tuple[str, Call]


def signature(call: Call, mismatch: GradientMismatch, dtype: str, passes: Callable[[Call], bool]) -> str:
    """Names the input and the conditions. Of each group, the first cure counts, since later ones may include it."""

    def is_cured(cure: Call) -> bool:
        with suppress(Exception):
            return passes(cure)
        return False

    if mismatch.is_about(Topic.CONTEXT):
        return f"in context: {str(mismatch).splitlines()[0]}"
    blamed = f"for {_named(call, mismatch.input_name)}" if mismatch.input_name else ""
    if dtype in LOW_DTYPES:
        wide = _with_tensors(call, lambda x: copy_with_strides(in_double(x), like=x))
        if is_cured(wide):
            return f"{blamed}{_WHERE}it is {dtype}".strip()
    found = [f"{name}={value!r}" for name, value in options_of(call).values() if isinstance(value, str)]
    for cures in (_other_options(call), _plainer_tensors(call)):
        found += next(([condition] for condition, cure in cures if is_cured(cure)), [])
    return (blamed + (_WHERE + " and ".join(found) if found else "")).strip()


def may_be_one(found: str, expected: str) -> bool:
    """Whether a fault may be one that a sample shows. A sample that fails on no condition stands for all."""
    return found == expected or found.startswith(f"{expected}{_WHERE}".lstrip())


def _named(call: Call, path: str) -> str:
    names = {
        f"args[{place}]" if isinstance(place, int) else f"kwargs[{place!r}]": name
        for place, (name, _) in options_of(call).items()
    }
    return names.get(path, path)


def _other_options(call: Call) -> Iterator[Cure]:
    names = options_of(call)
    for place, flag in flags_of(call).items():
        yield f"{names[place][0]}={flag}", changed(call, {place: not flag})
    shape = max((tensor.shape for tensor in call.tensors), key=len, default=torch.Size())
    rank = len(shape)
    if rank < 2:
        return
    for place, dim in dims_of(call).items():
        where = {0: "the first", rank - 1: "the last"}.get(dim % rank, "a middle one")
        for other in (other for other in (-1, 0, 1) if other % rank != dim % rank and shape[other] > 1):
            yield f"{names[place][0]} is {where}", changed(call, {place: other})


def _plainer_tensors(call: Call) -> Iterator[Cure]:
    tensors = [tensor for tensor in call.tensors if is_plain(tensor)]
    inexact = [tensor for tensor in tensors if is_inexact(tensor)]
    sizes = [size for tensor in tensors for size in tensor.shape]
    if any(tensor.is_conj() or not tensor.is_contiguous() for tensor in tensors):
        yield "an input is not contiguous", _with_tensors(call, lambda x: x.resolve_conj().contiguous())
    if any(tensor.requires_grad and (tensor == 0).any() for tensor in inexact):
        yield "a value is zero", _with_tensors(call, _without_zeros, live_only=True)
    if not all(tensor.requires_grad for tensor in inexact):
        thawed = {id(tensor): tensor.detach().requires_grad_() for tensor in inexact}
        yield "an input needs no gradient", call.mapped(lambda x: thawed.get(id(x), x))
    if any(tensor.requires_grad and tensor.numel() and tensor.abs().max() > _LONG for tensor in inexact):
        yield "values are large", _with_tensors(call, lambda x: x / x.abs().max().clamp(min=1), live_only=True)
    if any(size > _LONG for size in sizes):
        yield "an axis is long", _with_tensors(call, _cut)
    if 1 in sizes:
        yield "an axis has size 1", _with_tensors(call, _doubled)


def _with_tensors(call: Call, change: Callable[[Tensor], Tensor], *, live_only: bool = False) -> Call:
    def changed_tensor(x: Tensor) -> Tensor:
        if not is_plain(x) or (live_only and not x.requires_grad):
            return x
        return change(x.detach()).requires_grad_(x.requires_grad)

    return call.mapped(changed_tensor)


def _without_zeros(x: Tensor) -> Tensor:
    fill = torch.linspace(0.3, 0.7, x.numel(), device=x.device).view(x.shape) * (x.abs().max() if x.any() else 1)
    return copy_with_strides(torch.where(x == 0, fill.to(x.dtype), x), like=x)


def _cut(x: Tensor) -> Tensor:
    return x[tuple(slice(_CUT_TO if size > _LONG else None) for size in x.shape)].clone()


def _doubled(x: Tensor) -> Tensor:
    for dim in (dim for dim, size in enumerate(x.shape) if size == 1):
        x = torch.cat([x, x * 0.9 if is_inexact(x) else x], dim)
    return x
