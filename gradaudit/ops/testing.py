"""Turns a database into ordinary pytest tests."""

from collections.abc import Callable, Iterable, Iterator
from itertools import product

import pytest
import torch

from gradaudit.ops.checking import check_op
from gradaudit.ops.dtypes import DEVICES, dtype_name
from gradaudit.ops.opinfo import OpInfo


def make_tests(op_db: Iterable[OpInfo]) -> Callable[..., None]:
    """Makes a test per op, check, device and dtype. Assign it to a name: `test_gradients = make_tests(op_db)`."""

    @pytest.mark.parametrize(("op", "check", "device", "dtype"), [p for op in op_db for p in _params(op)])
    def test_gradients(op: OpInfo, check: str, device: str, dtype: str) -> None:
        check_op(op, check, device, dtype, fast="fast_mode" in op.actions(check, device, dtype))

    return test_gradients


def _params(op: OpInfo) -> Iterator[object]:
    for check, device, dtype in product(op.checks, DEVICES, map(dtype_name, op.dtypes)):
        actions = op.actions(check, device, dtype)
        marks = []
        if "skip" in actions:
            marks.append(pytest.mark.skip(reason=actions["skip"]))
        if device == "cuda" and not torch.cuda.is_available():
            marks.append(pytest.mark.skip(reason="needs a CUDA GPU"))
        if "gradaudit" in actions:
            marks.append(pytest.mark.gradaudit)
        if "xfail" in actions:
            marks.append(pytest.mark.xfail(reason=actions["xfail"], strict=True))
        yield pytest.param(op, check, device, dtype, marks=marks, id=f"{check}-{op.name}-{device}-{dtype}")
