"""The arguments of a call that choose a path through an op: its dimensions and its flags."""

import re
from collections.abc import Mapping
from typing import Any

from gradaudit.ops.samples import Call
from gradaudit.ops.signatures import argument_names, parameters

Place = int | str

_DIM = re.compile(r"dim|axis")
# Such a flag tells the op something about its inputs, or about the gradients that are wanted, and must stay true.
_PROMISE = re.compile(r"grad|safe|check|assume|hermitian|symmetric|sorted|train", re.IGNORECASE)


def options_of(call: Call) -> dict[Place, tuple[str, Any]]:
    """Gives the name and value of each argument, as far as the op tells their names."""
    names = argument_names(call.function, len(call.args)) if parameters(call.function) else []
    placed: dict[Place, tuple[str, Any]] = dict(enumerate(zip(names, call.args, strict=False)))
    return placed | {name: (name, value) for name, value in call.kwargs.items()}


def dims_of(call: Call) -> dict[Place, int]:
    named = options_of(call).items()
    return {place: value for place, (name, value) in named if type(value) is int and _DIM.fullmatch(name)}


def flags_of(call: Call) -> dict[Place, bool]:
    named = options_of(call).items()
    return {place: value for place, (name, value) in named if type(value) is bool and not _PROMISE.search(name)}


def changed(call: Call, changes: Mapping[Place, Any]) -> Call:
    args = tuple(changes.get(place, value) for place, value in enumerate(call.args))
    return Call(call.function, args, {name: changes.get(name, value) for name, value in call.kwargs.items()})
