"""PyTorch's slow-gradcheck job for an installed torch, whose wheel has no tests. Give this module to pytest."""

import pytest
import torch
from msgspec.structs import replace

from gradaudit.common.records import Outcome
from gradaudit.targets.database.load import load_database
from gradaudit.targets.imports import Overlay
from gradaudit.targets.records import Case, Lift

_DATABASE = load_database("torch", Overlay({}))
_DEVICES = ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",)
_CASES = [
    case
    for op in _DATABASE.ops.values()
    for case in _DATABASE.cases(op, ())
    if case.mode == "full" and case.device in _DEVICES
]


class _NoMeter:
    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def charge(self, seconds: float) -> None: ...


@pytest.mark.parametrize("case", _CASES, ids=lambda case: case.id)
def test_gradients(case: Case) -> None:
    ending = _DATABASE.run(replace(case, lift=Lift.NOTHING), 0, _NoMeter())
    if ending.outcome is Outcome.SKIPPED:
        pytest.skip(ending.message)
    assert ending.outcome.as_expected, ending.message
