"""Writes a recorded call's arguments as Python that makes others like them."""

import math
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from importlib import import_module
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.check.torch_private import MODULE_FIELDS, module_tables
from gradaudit.common.files import site_packages
from gradaudit.cover.records import MENTION, mention
from gradaudit.cover.worker.by_value import is_importable
from gradaudit.ops import recorded
from gradaudit.ops.samples import Call
from gradaudit.source.literals import is_name, string
from gradaudit.tensors.strides import is_plain
from gradaudit.tensors.structure import essential, structures
from gradaudit.tensors.widths import is_inexact
from gradaudit.watch.torch_private import OP_TYPES

_MOST_STORED = 200  # numbers in one tensor
_DEEPEST = 6
_MODULES_OWN = MODULE_FIELDS - {"training"}


class Unwritable(Exception):
    pass


class Storing(IntEnum):
    """Which tensors keep their values."""

    EVIDENT = 0  # whole numbers in order, and masks
    CONSTANTS = 1  # all that get no gradient
    ALL = 2


@dataclass
class Expressions:
    differentiated: set[int]  # the identities of tensors
    storing: Storing = Storing.EVIDENT
    sizes: Mapping[int, int] = field(default_factory=dict)  # the smaller ones that stand in for some
    in_double: bool = True

    def arguments(self, call: Call) -> tuple[str, ...]:
        """Writes the arguments of a `SampleInput` for this call."""
        args, kwargs = list(call.args), dict(call.kwargs)
        if not args:
            args.append(kwargs.pop(next(iter(kwargs))))
        if all(is_name(name) and name not in ("input", "args", "kwargs") for name in kwargs):
            return *map(self.of, args), *(f"{name}={self.of(value)}" for name, value in kwargs.items())
        return self.of(args[0]), f"args={self.of(args[1:])}", f"kwargs={self.of(kwargs)}"

    def of(self, value: Any, depth: int = 0) -> str:
        def inner(item: Any) -> str:
            return self.of(item, depth + 1)

        kind = type(value)
        if depth > _DEEPEST:
            raise Unwritable
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, Enum):
            return f"{named(kind)}[{string(value.name)}]"
        if kind in (bool, type(None), type(...), torch.dtype):
            return repr(value)
        if isinstance(value, str):
            return string(value)
        if kind is int:
            return repr(self.sizes.get(value, value))
        if isinstance(value, float | complex):
            return _number(value)
        if kind is torch.device:
            return "torch.device(make.device)"
        if kind is dict:
            return "{" + ", ".join(f"{inner(key)}: {inner(item)}" for key, item in value.items()) + "}"
        if kind is slice:
            return f"slice{inner((value.start, value.stop, value.step))}"
        if isinstance(value, list | tuple):
            items = ", ".join(map(inner, value))
            forms: dict[type, str] = {list: f"[{items}]", tuple: f"({items}{',' if len(value) == 1 else ''})"}
            return forms.get(kind) or f"{named(kind)}({items if hasattr(kind, '_fields') else forms[list]})"
        if isinstance(value, (type, FunctionType, BuiltinFunctionType, MethodType, *OP_TYPES)):
            return named(value)
        listed = (f", {name}={inner(item)}" for name, item in _attributes(value).items())
        return f"{named(recorded.rebuilt)}({named(kind)}{''.join(listed)})"

    def _tensor(self, x: Tensor) -> str:
        if not is_plain(x):
            raise Unwritable
        inexact, live = is_inexact(x), id(x) in self.differentiated
        options = []
        if x.dtype is not torch.float64 or not self.in_double:
            options.append(f"dtype={x.dtype}")
        if inexact and not live:
            options.append("requires_grad=False")
        shape = [self.sizes.get(size, size) for size in x.shape]
        keeps = self.storing is Storing.ALL or (not live and (self.storing is Storing.CONSTANTS or _is_evident(x)))
        if keeps and x.numel():
            if x.numel() > _MOST_STORED or shape != list(x.shape):
                raise Unwritable
            values = Expressions(set()).of(_rounded(x.tolist()))
            return f"{named(recorded.stored)}({', '.join(['make', values, *options])})"
        layout = [] if x.is_contiguous() else ['layout="noncontiguous"']
        text = f"make({', '.join([*map(str, shape), *_range(x), *layout, *options])})"
        if inexact and (obeyed := essential(structures(x))):
            structure = obeyed[0]
            dim = f", {structure.dim}" if structure.dim != -1 else ""
            text = f"{named(recorded.shaped)}({text}, {string(structure.pattern)}{dim})"
        return text


def _is_evident(x: Tensor) -> bool:
    """Whether random values could not stand in for it, though an op may accept them: offsets, permutations, masks."""
    if x.is_complex() or x.dtype is torch.bool or x.numel() > _MOST_STORED:
        return False
    flat = x.flatten()
    if x.is_floating_point():
        return bool((flat == flat.round()).all() or not flat.isfinite().all())
    return bool((flat[1:] >= flat[:-1]).all()) or (len(flat.unique()) == len(flat) == int(flat.max()) + 1)


def _range(x: Tensor) -> list[str]:
    """Writes the range of its values. Rounds inwards, since the ends may be those of a domain."""
    values = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).double()
    values = values[values.isfinite()]
    if x.dtype is torch.bool:
        return ["low=0", "high=2"]
    if not values.numel():
        return []
    low, high = values.min().item(), values.max().item()
    if not is_inexact(x):
        return [f"low={low:.0f}", f"high={high + 1:.0f}"]
    if high - low <= 1e-6 * abs(high):
        low, high = sorted((0.9 * low, low)) if low else (-1, 1)
    unit = 10.0 ** math.floor(math.log10(high - low) - 0.7)
    return [f"low={math.ceil(low / unit) * unit:.10g}", f"high={math.floor(high / unit) * unit:.10g}"]


def _rounded(values: Any) -> Any:
    if isinstance(values, list):
        return list(map(_rounded, values))
    return float(f"{values:.7g}") if isinstance(values, float) else values


def _number(value: float | complex) -> str:
    if isinstance(value, complex):
        return f"complex({_number(value.real)}, {_number(value.imag)})"
    return repr(float(value)) if math.isfinite(value) else f'float("{float(value)}")'


def _attributes(value: Any) -> dict[str, Any]:
    if not hasattr(value, "__dict__"):
        raise Unwritable
    found = dict(vars(value))
    if isinstance(value, nn.Module):
        found = {name: item for name, item in found.items() if name not in _MODULES_OWN}
        for table in module_tables(value):
            found |= table
    if not all(map(is_name, found)):
        raise Unwritable
    return found


def named(value: Any) -> str:
    """Writes the name under which a class, a function or an op can be imported."""
    if isinstance(value, OP_TYPES):
        module, path = "torch", f"ops.{value}".removesuffix(".default")
    elif isinstance(value, MethodType) and isinstance(value.__self__, type):
        return f"{named(value.__self__)}.{value.__name__}"
    elif isinstance(value, FunctionType) and "origin" in vars(value):
        module, _, path = vars(value)["origin"][1][0].partition(":")
    elif getattr(torch, name := getattr(value, "__name__", ""), None) is value:
        module, path = "torch", name
    elif is_importable(value):
        module, path = value.__module__, value.__qualname__
    else:
        raise Unwritable
    if not all(map(is_name, [*module.split("."), *path.split(".")])):
        raise Unwritable
    first, dot, rest = path.partition(".")
    return f"torch.{path}" if module == "torch" else mention(module, first) + dot + rest


def evaluated(expression: str, **names: Any) -> Any:
    """Runs what was written, as the database will."""
    code = MENTION.sub(lambda found: f"imported({found[1]!r}).{found[2]}" if found[2] else "", expression)
    return eval(code, {"imported": import_module, "torch": torch, **names})


def folders(expression: str) -> list[str]:
    """Finds where the modules that it mentions are imported from, unless they are installed."""
    found = []
    for module, _ in MENTION.findall(expression):
        file = getattr(sys.modules.get(module), "__file__", None)
        if file and not re.match(r"gradaudit\b", module) and not site_packages(path := Path(file).resolve()):
            found.append(str(path.parents[module.count(".") + (path.name == "__init__.py")]))
    return found
