"""A list of torch's OpInfos, its own `op_db` included.

A case in full mode runs as PyTorch's slow-gradcheck job runs it, and one in fast mode as ordinary CI does.
"""

import ast
import copy
import re
import unittest
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import torch

from gradaudit.common.records import Cause, Ending, Outcome
from gradaudit.ops.checking import Unchecked, check_low_precision
from gradaudit.ops.checks import CHECKS, TORCH_TESTS
from gradaudit.ops.dtypes import DEVICES, DOUBLE_DTYPES, LOW_DTYPES
from gradaudit.source.parsed import keyword, last_name
from gradaudit.source.reasons import About
from gradaudit.targets.database import torch_fields
from gradaudit.targets.database import torch_internals as internals
from gradaudit.targets.database.base import Database, new_case
from gradaudit.targets.database.caller import Caller
from gradaudit.targets.database.kind import TORCH_OPINFOS
from gradaudit.targets.database.markers import DatabaseMarker
from gradaudit.targets.database.torch_checkout import CheckoutMarker, markers_in_checkout
from gradaudit.targets.endings import ending_of
from gradaudit.targets.interface import Meter
from gradaudit.targets.records import Case

_GRADIENT_CLASSES = {cls for cls, _ in TORCH_TESTS.values()}
_GRADIENT_METHODS = {method for _, method in TORCH_TESTS.values()} | {"test_fn_fail_gradgrad"}
_UNEXPECTED_PASS = "passed, but is expected to fail"
_TOO_WIDE = "also covers tests other than the gradient tests, which gradaudit cannot run"


class TorchDatabase(Database):
    kind = TORCH_OPINFOS.name
    arguments = TORCH_OPINFOS.arguments
    claims = staticmethod(torch_fields.claims)
    dtypes = staticmethod(torch_fields.dtypes)
    calls = staticmethod(torch_fields.calls)

    def function(self, op: Any) -> Callable[..., Any]:
        function: Callable[..., Any] = op.get_op()
        return function

    def has_backward(self, op: Any) -> bool:
        return "grad" in self.claims(op)

    def caller(self, op: Any) -> Caller:
        return torch_fields.TorchCaller(op)

    def name(self, op: Any) -> str:
        return str(op.full_name)

    def identity(self, op: Any) -> object:
        return op.full_name, id(op.sample_inputs_func), id(op.op)

    def is_op(self, value: object) -> bool:
        # A Python reference copies the markers of the op that it mirrors, and has no gradient tests.
        return isinstance(value, internals.OpInfo) and not hasattr(value, "torch_opinfo")

    def marker_objects(self, op: Any) -> Sequence[object]:
        return list(op.decorators)

    def find_markers(self, op: Any) -> Iterator[DatabaseMarker]:
        if op.gradcheck_fast_mode:
            path, call = self.locate(op)
            pin = keyword(call, "gradcheck_fast_mode") if call else None
            literal = pin is not None and isinstance(pin.value, ast.Constant)
            yield DatabaseMarker("fast_mode", path, pin, obstacle="" if literal else "its value is computed", value=op)
        for decorator in op.decorators:
            if marker := self._marker_of(op, decorator):
                yield marker

    def _marker_of(self, op: Any, decorator: Any) -> DatabaseMarker | None:
        scoped = isinstance(decorator, internals.DecorateInfo)
        effects = [internals.effect_of(item) for item in (decorator.decorators if scoped else [decorator])]
        skips = [effect.skip for effect in effects if effect.skip is not None]
        slow = any(effect.slow for effect in effects)
        if not (skips or slow or any(effect.xfail for effect in effects)):
            return None
        path, node = self.locate(decorator) if scoped else self._locate_bare(op, slow)
        obstacle = ""
        if not scoped or not (decorator.cls_name in _GRADIENT_CLASSES or decorator.test_name in _GRADIENT_METHODS):
            obstacle = _TOO_WIDE
        elif not decorator.test_name and (own := self._own_tests_of(decorator.cls_name, path)):
            obstacle = f"also covers {own}, which gradaudit cannot run"
        elif len(effects) > 1:
            obstacle = "applies other decorators too"
        return DatabaseMarker(
            "skip" if skips or slow else "xfail",
            path,
            node,
            text="\n".join(skips),
            named_slow=slow,
            obstacle=obstacle,
            value=decorator,
        )

    def _own_tests_of(self, name: str, home: Path | None) -> str:
        """Names a test that a project other than PyTorch may have added to its class of that name."""
        if home is None or home.is_relative_to(Path(torch.__file__).parent):
            return ""
        texts = (path.read_text("utf-8", "replace") for path in self.project.users.files)
        bodies = (body for text in texts for body in re.findall(rf"(?ms)^class {name}\b(.*?)(?=^\w|\Z)", text))
        tests = (test for body in bodies for test in re.findall(r"\bdef (test\w*)", body))
        return next((f"{name}.{test}" for test in tests if test not in _GRADIENT_METHODS), "")

    def _locate_bare(self, op: Any, slow: bool) -> tuple[Any, ast.expr | None]:
        path, call = self.locate(op)
        lists = [item.value for item in call.keywords if item.arg in ("decorators", "skips")] if call else []
        elements = (element for value in lists for element in getattr(value, "elts", ()))
        names = ("slowTest",) if slow else ("skip", "skipIf", "skipUnless", "expectedFailure")
        return path, next((e for e in elements if last_name(e) in names), None)

    def cases(self, op: Any, dtypes: tuple[str, ...]) -> Iterator[Case]:
        name = self.name(op)
        low = [dtype for dtype in dtypes if dtype in LOW_DTYPES]
        for device in DEVICES:
            supported = self.dtypes(op, device, backward=True)
            for check, dtype in product(TORCH_TESTS, [*DOUBLE_DTYPES, *low]):
                skipped = "skip" in self._checkout_actions(op, check, device, dtype)
                if dtype in supported and _has(op, check, low=dtype in low) and not skipped:
                    yield new_case(name, check, device, dtype, "full")
                    if dtype not in low:
                        yield new_case(name, check, device, dtype, "fast", suffix="-fast")

    def worth_listing(self, case: Case) -> bool:
        """Leaves out fast mode, unless a marker that a scan decides skips it."""
        return case.mode == "full" or any(self.lift(marker, about) for marker, about in self.on(case))

    def covers(self, marker: DatabaseMarker, op: Any, case: Case) -> bool:
        if marker.value is op:
            return case.mode == "full"
        info: Any = marker.value
        if not isinstance(info, internals.DecorateInfo):
            return True
        if case.mode == "fast" and internals.skipIfSlowGradcheckEnv in info.decorators:
            return False
        dtype = getattr(torch, LOW_DTYPES.get(case.dtype, case.dtype))
        arguments = {"op": op, "device": case.device, "dtype": dtype}
        return bool(info.is_active(*internals.test_name(op, case.check), case.device, dtype, arguments))

    def warm(self) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        op = internals.tiny_op()
        _run_test(internals.build_test(op, new_case("sin", "gradgrad", device, "float64", "full"), 0), 0)

    def run(self, case: Case, repeat: int, meter: Meter) -> Ending:
        original = self.ops[case.op]
        if case.dtype in LOW_DTYPES:
            return self._run_low_precision(original, case, repeat)
        lifted = [marker.value for marker, about in self.markers[case.op] if self.is_lifted(marker, about, case.lift)]
        op = copy.copy(original)
        op.decorators = tuple(d for d in op.decorators if not any(d is value for value in lifted))
        if any(value is original for value in lifted):
            op.gradcheck_fast_mode = None
        actions = self._checkout_actions(original, case.check, case.device, case.dtype)
        try:
            ending = _run_test(internals.build_test(op, case, repeat), repeat)
        except Exception as error:
            ending = ending_of(error)
        if ending.outcome.failed and self._checkout_markers is None and self._is_torchs_own(original):
            why = f"PyTorch may expect this failure; scan in a checkout to tell: {ending.message}"
            return Ending(Outcome.SKIPPED, why, Cause.MAY_BE_EXPECTED)
        if actions and ending.outcome is Outcome.PASS and repeat == 0:
            return Ending(Outcome.FAIL, _UNEXPECTED_PASS)
        return Ending(Outcome.XFAIL) if actions and ending.outcome.failed else ending

    @cached_property
    def _checkout_markers(self) -> list[CheckoutMarker] | None:
        return markers_in_checkout()

    def _checkout_actions(self, op: Any, check: str, device: str, dtype: str) -> set[str]:
        """Tells what PyTorch's test files do with this check: nothing, "skip" or "xfail"."""
        point = internals.test_name(op, check)[1], self.name(op), device, getattr(torch, LOW_DTYPES.get(dtype, dtype))
        actions = {marker.action for marker in self._checkout_markers or () if marker.holds(*point)}
        return actions if actions and self._is_torchs_own(op) else set()

    def _is_torchs_own(self, op: Any) -> bool:
        path, _ = self.locate(op)
        return path is not None and path.is_relative_to(Path(torch.__file__).resolve().parent)

    def _run_low_precision(self, op: Any, case: Case, repeat: int) -> Ending:
        if any(marker.action != "fast_mode" and about is not About.TIME for marker, about in self.on(case)):
            return Ending(Outcome.SKIPPED, "PyTorch skips this check in double precision, or expects it to fail")
        try:
            check_low_precision(case.op, self.calls(op, case.device, case.dtype, repeat), case.check)
        except Unchecked as why:
            return Ending(Outcome.SKIPPED, str(why))
        return Ending(Outcome.PASS)


def _has(op: Any, check: str, *, low: bool) -> bool:
    """Whether PyTorch's test does any work. In low precision, which it has no test for: whether the op claims it."""
    if CHECKS[check].inplace and (low or not (op.inplace_variant and op.supports_inplace_autograd)):
        return False
    if low:
        return bool(op.supports_autograd and check in torch_fields.claims(op))
    return bool(check == "grad" or op.supports_autograd or op.supports_forward_ad)


class _Result(unittest.TestResult):
    """Keeps the exception itself, where unittest keeps its text."""

    error: BaseException | None = None

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        self.error = self.error or err[1]

    addFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err:
            self.addError(test, err)


def _run_test(test: unittest.TestCase, repeat: int) -> Ending:
    result = _Result()
    unittest.TestSuite([test]).run(result)
    if result.error:
        raise result.error
    if result.skipped:
        return Ending(Outcome.SKIPPED, result.skipped[0][1])
    if result.unexpectedSuccesses and repeat == 0:
        return Ending(Outcome.FAIL, _UNEXPECTED_PASS)
    return Ending(Outcome.XFAIL if result.expectedFailures else Outcome.PASS)
