"""A list of our own OpInfos."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

from gradaudit.names import DEVICES, LOW_DTYPES, dtype_name
from gradaudit.opcheck import CI_SEED, Call, Unchecked, check_op, our_samples
from gradaudit.opinfo import DecorateInfo, OpInfo
from gradaudit.results.model import About, Case, Outcome
from gradaudit.targets.database import Database, new_case
from gradaudit.targets.holds import Hold
from gradaudit.targets.inventory import Ran


class OpInfoDatabase(Database):
    kind = "opinfo"

    def name(self, op: OpInfo) -> str:
        return op.name

    def identity(self, op: OpInfo) -> object:
        return op.name, id(op.samples), id(op.op), tuple(op.dtypes), tuple(op.checks)

    def is_op(self, value: object) -> bool:
        return isinstance(value, OpInfo)

    def marker_objects(self, op: OpInfo) -> Sequence[object]:
        return op.markers

    def find_holds(self, op: OpInfo) -> Iterator[Hold]:
        for marker in op.markers:
            yield Hold(marker.action, *self.locate(marker), text=marker.reason, value=marker)

    def claims(self, op: OpInfo) -> Sequence[str]:
        return op.checks

    def dtypes(self, op: OpInfo, device: str, *, backward: bool) -> set[str]:
        own = set(map(dtype_name, op.dtypes))
        return own | {low for low, double in LOW_DTYPES.items() if double in own}

    def function(self, op: OpInfo) -> Callable[..., Any]:
        return op.function

    def calls(self, op: OpInfo, device: str, dtype: str, seed: int) -> list[Call]:
        return our_samples(op, device, dtype, seed)

    def cases(self, op: OpInfo, dtypes: tuple[str, ...]) -> Iterator[Case]:
        own = [dtype_name(dtype) for dtype in op.dtypes]
        low = [dtype for dtype in dtypes if LOW_DTYPES.get(dtype) in own]
        pins = [
            hold.value for hold, about in self.holds[op.name] if hold.action == "fast_mode" and about is not About.TIME
        ]
        for check, device, dtype in product(op.checks, DEVICES, own + low):
            fast = dtype in own and any(isinstance(p, DecorateInfo) and p.covers(check, device, dtype) for p in pins)
            yield new_case(op.name, check, device, dtype, "fast" if fast else "full")

    def covers(self, hold: Hold, op: OpInfo, case: Case) -> bool:
        assert isinstance(hold.value, DecorateInfo)
        return hold.value.covers(case.check, case.device, case.dtype)

    def warm(self) -> None:
        pass

    def run(self, case: Case, repeat: int) -> Ran:
        staying = {hold.action: hold.text for hold, about in self.on(case) if about is not About.TIME}
        if "skip" in staying:
            return Ran(Outcome.SKIPPED, staying["skip"])
        op, fast = self.ops[case.op], case.mode == "fast"
        try:
            check_op(op, case.check, case.device, case.dtype, fast=fast, seed=CI_SEED + repeat)
        except Unchecked as why:
            return Ran(Outcome.SKIPPED, str(why))
        except Exception:
            if "xfail" in staying:
                return Ran(Outcome.XFAIL, staying["xfail"])
            raise
        if "xfail" in staying and repeat == 0 and case.dtype not in LOW_DTYPES:
            return Ran(Outcome.FAIL, f"passed, but is expected to fail: {staying['xfail']}")
        return Ran(Outcome.PASS)
