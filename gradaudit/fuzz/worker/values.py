"""Arguments to plain data, and from there back to arguments or to source code."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from gradaudit.fuzz.records import Atom, Borrowed, Dense, Example, Group, Value
from gradaudit.ops.dtypes import LOW_DTYPES, dtype_name
from gradaudit.tensors.strides import extent, is_plain

_CONSTANTS = torch.dtype | torch.memory_format | torch.layout
_GROUPS: dict[str, Callable[[list[Any]], Any]] = {
    "list": list,
    "tuple": tuple,
    "dict": lambda items: dict(zip(items[::2], items[1::2], strict=True)),
    "slice": lambda items: slice(*items),
    "Size": torch.Size,
}
_ATOMS: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "complex": complex,
    "constant": lambda name: getattr(torch, name),
    "device": torch.device,
    "ellipsis": lambda _: ...,
}


class NotData(TypeError):
    """The value cannot be written down."""


def encode(value: Any) -> Value:
    if value is None or type(value) in (bool, str):
        return value  # type: ignore[no-any-return]
    if isinstance(value, Tensor) and is_plain(value):
        values = value.detach().cpu().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        data = values.view(-1).as_strided([values.numel()], [1]).view(torch.uint8).numpy().tobytes()
        stride = (values if extent(value) is None else value).stride()
        return Dense(dtype_name(value.dtype), tuple(value.shape), stride, data, value.requires_grad, value.is_conj())
    if isinstance(value, numbers.Integral):
        return Atom("int", repr(int(value)))
    if isinstance(value, numbers.Real):
        return Atom("float", repr(float(value)))
    if isinstance(value, complex):
        return Atom("complex", repr(complex(value)))
    if isinstance(value, _CONSTANTS):
        return Atom("constant", dtype_name(value))
    if isinstance(value, torch.device):
        return Atom("device", str(value))
    if value is ...:
        return Atom("ellipsis", "")
    if type(value) is dict:
        return Group("dict", tuple(encode(item) for pair in value.items() for item in pair))
    if type(value) is slice:
        return Group("slice", tuple(map(encode, (value.start, value.stop, value.step))))
    if type(value) in (list, tuple, torch.Size):
        return Group(type(value).__name__, tuple(map(encode, value)))  # type: ignore[arg-type]
    raise NotData(f"sparse or nested {type(value).__name__}" if isinstance(value, Tensor) else type(value).__name__)


def shortened(dtype: str, example: Example) -> Example:
    """Gives a float64 example in this dtype. With none, or if it is complex, it stays as it is."""

    def short(value: Value) -> Value:
        if isinstance(value, Group):
            return Group(value.kind, tuple(map(short, value.items)))
        if isinstance(value, Dense) and value.dtype == example.dtype:
            rounded = encode(_values(value).to(getattr(torch, dtype)))
            assert isinstance(rounded, Dense)
            return replace(value, dtype=dtype, data=rounded.data)
        return value

    if LOW_DTYPES.get(dtype) != example.dtype:
        return example
    kwargs = tuple((name, short(value)) for name, value in example.kwargs)
    return replace(example, dtype=dtype, args=tuple(map(short, example.args)), kwargs=kwargs)


def decode(value: Value, device: str, borrow: Callable[[int | str], Any]) -> Any:
    match value:
        case Dense():
            values = _values(value)
            tensor = torch.empty_strided(value.shape, value.stride, dtype=values.dtype, device=device)
            return (tensor.conj() if value.conjugated else tensor).copy_(values).requires_grad_(value.requires_grad)
        case Atom(kind, text):
            return _ATOMS[kind](text)
        case Group(kind, items):
            return _GROUPS[kind]([decode(item, device, borrow) for item in items])
        case Borrowed(place):
            return borrow(place)
    return value


def source(value: Value, name: Callable[[Dense | Borrowed], str]) -> str:
    """Writes an expression for the value, in which `name` says how to refer to tensors and borrowed arguments."""
    match value:
        case Dense() | Borrowed():
            return name(value)
        case Atom(kind, text):
            return _literal(_ATOMS[kind](text))
        case Group(kind, items):
            parts = [source(item, name) for item in items]
            if kind == "dict":
                parts = [f"{key}: {item}" for key, item in zip(parts[::2], parts[1::2], strict=True)]
            form = {"list": "[%s]", "tuple": "(%s)", "dict": "{%s}", "slice": "slice(%s)", "Size": "torch.Size([%s])"}
            return form[kind] % (f"{parts[0]}," if kind == "tuple" and len(parts) == 1 else ", ".join(parts))
    return _literal(value)


def tensor_source(value: Dense, variable: str, device: str) -> list[str]:
    """Writes statements that build the tensor."""
    values = _values(value)
    options = f"dtype=torch.{value.dtype}"
    if device != "cpu":
        options += f", device={_literal(device)}"
    elements = ", ".join(map(_literal, values.flatten().tolist()))
    lines = [f"{variable} = torch.tensor([{elements}], {options})"]
    if len(value.shape) != 1:
        lines[0] += f".view({value.shape})"
    if value.stride != values.stride() or value.conjugated:
        memory = f"{variable}.new_empty_strided({value.shape}, {value.stride})"
        if value.conjugated:
            memory += ".conj()"
        lines.append(f"{variable} = {memory}.copy_({variable})")
    return lines


def _values(value: Dense) -> Tensor:
    dtype = getattr(torch, value.dtype)
    if not value.data:
        return torch.empty(value.shape, dtype=dtype)
    return torch.frombuffer(bytearray(value.data), dtype=dtype).view(value.shape)


def _literal(value: object) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, complex):
        return f"complex({_literal(value.real)}, {_literal(value.imag)})"
    if isinstance(value, torch.device):
        return f'torch.device("{value}")'
    if isinstance(value, str) and not {"'", '"'} & set(value):
        return f'"{ascii(value)[1:-1]}"'
    return "..." if value is ... else ascii(value)
