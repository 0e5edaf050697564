"""Inside a worker: an op's grid points, and the call that each stands for."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from gradaudit.bench.axes import GridPoint
from gradaudit.bench.records import LARGEST, Setup
from gradaudit.bench.worker.torch_private import without_reseeding
from gradaudit.ops.dtypes import DEVICES, dtype_name
from gradaudit.ops.grid import Grid
from gradaudit.ops.modes import MODES, Tag
from gradaudit.ops.samples import CI_SEED, Call, Make, SampleInput
from gradaudit.targets.database.base import Database
from gradaudit.targets.selection import Selection


class Unsupported(Exception):
    """The case cannot be timed, through no fault of the op."""


def list_points(database: Database, selection: Selection, tag: Tag) -> list[GridPoint]:
    selection.require_ops(database.ops)
    points = []
    for name in filter(selection.has_op, database.ops):
        op = database.ops[name]
        dtypes = {device: database.dtypes(op, device, backward=False) for device in DEVICES}
        if not database.benchmarks(op):
            differentiable = database.has_backward(op)
            points.append(GridPoint(name, LARGEST, dtypes, {} if differentiable else dict.fromkeys(DEVICES, MODES[1:])))
        for label, (grid, _) in _labelled(database, name, tag).items():
            points.append(GridPoint(name, label, dtypes, dict(grid.leave_out)))
    return points


def build(database: Database, setup: Setup, tag: Tag) -> Call:
    op = database.ops[setup.op]
    if not database.benchmarks(op):
        return _largest(database, op, setup)
    grid, values = _labelled(database, setup.op, tag)[setup.point]
    torch.manual_seed(CI_SEED)
    sample = grid.sample(Make(setup.device, getattr(torch, setup.dtype)), **values)
    if not isinstance(sample, SampleInput):
        raise TypeError(f"a grid's function must return one SampleInput, not a {type(sample).__name__}")
    return Call.of(database.function(op), sample)


def without_addresses(text: str) -> str:
    """Makes the text the same in every process."""
    return re.sub(r" at 0x[0-9a-f]+", "", text)


@cache
def _labelled(database: Database, name: str, tag: Tag) -> dict[str, tuple[Grid, Mapping[str, object]]]:
    """Labels the op's points, and numbers those that would read the same."""
    found: dict[str, tuple[Grid, Mapping[str, object]]] = {}
    repeats: dict[str, int] = {}
    for grid in database.benchmarks(database.ops[name]):
        if grid.tag != tag:
            continue
        for values in grid.points():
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
    return largest._replace(function=without_reseeding(database.function(op)))


def _size(call: Call) -> tuple[int, int]:
    """Ranks samples by size, and then by how few switches they turn on, such as `return_indices`."""
    values = (*call.args, *call.kwargs.values())
    return sum(tensor.numel() for tensor in call.tensors), -sum(value is True for value in values)
