"""A list of our own OpInfos."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import product
from typing import Any

import torch

from gradaudit.check.intercept import intercept
from gradaudit.common.errors import InputError
from gradaudit.common.records import Ending, Outcome
from gradaudit.ops.checking import Unchecked, check_op, our_samples
from gradaudit.ops.dtypes import DEVICES, LOW_DTYPES, dtype_name
from gradaudit.ops.grid import Grid
from gradaudit.ops.opinfo import DecorateInfo, OpInfo
from gradaudit.ops.samples import CI_SEED, Call
from gradaudit.source.reasons import About
from gradaudit.targets.database.base import Database, new_case
from gradaudit.targets.database.caller import Caller, CallSource
from gradaudit.targets.database.kind import OUR_OPINFOS
from gradaudit.targets.database.markers import DatabaseMarker
from gradaudit.targets.interface import Meter
from gradaudit.targets.records import Case


class OpInfoDatabase(Database):
    kind = OUR_OPINFOS.name
    arguments = OUR_OPINFOS.arguments

    def name(self, op: OpInfo) -> str:
        return op.name

    def identity(self, op: OpInfo) -> object:
        return op.name, id(op.samples), id(op.op), tuple(op.dtypes), tuple(op.checks)

    def is_op(self, value: object) -> bool:
        return isinstance(value, OpInfo)

    def marker_objects(self, op: OpInfo) -> Sequence[object]:
        return op.markers

    def find_markers(self, op: OpInfo) -> Iterator[DatabaseMarker]:
        for marker in op.markers:
            yield DatabaseMarker(marker.action, *self.locate(marker), text=marker.reason, value=marker)

    def claims(self, op: OpInfo) -> Sequence[str]:
        return op.checks

    def dtypes(self, op: OpInfo, device: str, *, backward: bool) -> set[str]:
        own = set(map(dtype_name, op.dtypes))
        return own | {low for low, double in LOW_DTYPES.items() if double in own}

    def function(self, op: OpInfo) -> Callable[..., Any]:
        return op.function

    def calls(self, op: OpInfo, device: str, dtype: str, seed: int) -> list[Call]:
        return our_samples(op, device, dtype, seed)

    def benchmarks(self, op: OpInfo) -> list[Grid]:
        if not all(isinstance(grid, Grid) for grid in op.benchmarks):
            raise InputError(f"The benchmarks of {op.name} must be a list of gradaudit.Grid.")
        return list(op.benchmarks)

    def caller(self, op: OpInfo) -> Caller:
        return _OurCaller(op)

    def cases(self, op: OpInfo, dtypes: tuple[str, ...]) -> Iterator[Case]:
        own = [dtype_name(dtype) for dtype in op.dtypes]
        low = [dtype for dtype in dtypes if LOW_DTYPES.get(dtype) in own]
        pins = [
            marker.value
            for marker, about in self.markers[op.name]
            if marker.action == "fast_mode" and about is not About.TIME
        ]
        for check, device, dtype in product(op.checks, DEVICES, own + low):
            fast = dtype in own and any(isinstance(p, DecorateInfo) and p.covers(check, device, dtype) for p in pins)
            yield new_case(op.name, check, device, dtype, "fast" if fast else "full")

    def covers(self, marker: DatabaseMarker, op: OpInfo, case: Case) -> bool:
        assert isinstance(marker.value, DecorateInfo)
        return marker.value.covers(case.check, case.device, case.dtype)

    def warm(self) -> None:
        pass

    def run(self, case: Case, repeat: int, meter: Meter) -> Ending:
        staying = {m.action: m.text for m, about in self.on(case) if not self.is_lifted(m, about, case.lift)}
        if "skip" in staying:
            return Ending(Outcome.SKIPPED, staying["skip"])
        op, fast = self.ops[case.op], "fast_mode" in staying
        try:
            with intercept(ours=True) if "gradaudit" in staying else nullcontext():
                check_op(op, case.check, case.device, case.dtype, fast=fast, seed=CI_SEED + repeat)
        except Unchecked as why:
            return Ending(Outcome.SKIPPED, str(why))
        except Exception:
            if "xfail" in staying:
                return Ending(Outcome.XFAIL, staying["xfail"])
            raise
        if "xfail" in staying and repeat == 0 and case.dtype not in LOW_DTYPES:
            return Ending(Outcome.FAIL, f"passed, but is expected to fail: {staying['xfail']}")
        return Ending(Outcome.PASS)


class _OurCaller:
    is_wrapped = False
    agrees_across_devices = True

    def __init__(self, op: OpInfo) -> None:
        self.function = op.function
        self.declared = None if op.strategy is None else op

    def differentiates(self, output: torch.Tensor) -> bool:
        return True

    def is_processed(self, sample: Call) -> bool:
        return False

    def disclaimed(self, call: Call) -> str:
        return ""

    def source(self, database: str, name: str, dtype: str, arguments: str, *, from_sample: bool) -> CallSource:
        make = f'gradaudit.Make("cpu", torch.{dtype})'
        return CallSource(
            lookup=[f"info = next(info for info in {database} if info.name == {name})"],
            samples=[f"torch.manual_seed({CI_SEED})", f"samples = list(info.samples({make}))"],
            call=f"info.function({arguments})",
        )
