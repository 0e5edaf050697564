"""Inside a worker: an op's grid points, and the call that each stands for."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from gradaudit.bench.axes import Point
from gradaudit.bench.model import LARGEST, Setup
from gradaudit.grid import MODES, Grid, Tag
from gradaudit.names import DEVICES, InputError, dtype_name
from gradaudit.opcheck import CI_SEED, Call, tensors
from gradaudit.opinfo import Make, OpInfo, SampleInput
from gradaudit.selection import Selection
from gradaudit.targets.database import Database


class Unsupported(Exception):
    """The case cannot be timed, through no fault of the op."""


def list_points(database: Database, selection: Selection, tag: Tag) -> list[Point]:
    selection.require_ops(database.ops)
    points = []
    for name in filter(selection.has_op, database.ops):
        op = database.ops[name]
        dtypes = {device: database.dtypes(op, device, backward=False) for device in DEVICES}
        if not _grids(op):
            differentiable = isinstance(op, OpInfo) or "grad" in database.claims(op)
            points.append(Point(name, LARGEST, dtypes, {} if differentiable else dict.fromkeys(DEVICES, MODES[1:])))
        for label, (grid, _) in _labelled(database, name, tag).items():
            points.append(Point(name, label, dtypes, dict(grid.leave_out)))
    return points


def build(database: Database, setup: Setup, tag: Tag) -> Call:
    op = database.ops[setup.op]
    if not _grids(op):
        return _largest(database, op, setup)
    grid, values = _labelled(database, setup.op, tag)[setup.point]
    torch.manual_seed(CI_SEED)
    sample = grid.sample(Make(setup.device, getattr(torch, setup.dtype)), **values)
    if not isinstance(sample, SampleInput):
        raise TypeError(f"a grid's function must return one SampleInput, not a {type(sample).__name__}")
    return Call(op.function, (sample.input, *sample.args), sample.kwargs)


def without_addresses(text: str) -> str:
    """The same text in every process."""
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def _grids(op: Any) -> list[Grid]:
    grids = list(op.benchmarks) if isinstance(op, OpInfo) else []
    if not all(isinstance(grid, Grid) for grid in grids):
        raise InputError(f"The benchmarks of {op.name} must be a list of gradaudit.Grid.")
    return grids


@cache
def _labelled(database: Database, name: str, tag: Tag) -> dict[str, tuple[Grid, Mapping[str, object]]]:
    """Points that would read the same are numbered."""
    found: dict[str, tuple[Grid, Mapping[str, object]]] = {}
    repeats: dict[str, int] = {}
    for grid in _grids(database.ops[name]):
        for values in grid.points() if grid.tag == tag else ():
            label = " ".join(f"{axis}={_show(value)}" for axis, value in values.items())
            repeats[label] = repeats.get(label, 0) + 1
            found[label if repeats[label] == 1 else f"{label} #{repeats[label]}"] = grid, values
    return found


def _show(value: object) -> str:
    if isinstance(value, list | tuple) and value and all(type(item) is int for item in value):
        return "x".join(map(str, value))
    return without_addresses(getattr(value, "__name__", None) or dtype_name(value))


def _largest(database: Database, op: Any, setup: Setup) -> Call:
    largest = max(database.calls(op, setup.device, setup.dtype, CI_SEED), key=_size, default=None)
    if largest is None:
        raise Unsupported(f"it has no sample for {setup.device} and {setup.dtype}")
    return largest._replace(function=database.function(op))


def _size(call: Call) -> tuple[int, int]:
    """Of equally large samples the plainest wins: the one with the fewest switches on, such as `return_indices`."""
    values = (*call.args, *call.kwargs.values())
    return sum(tensor.numel() for tensor in tensors(values)), -sum(value is True for value in values)
