"""Inside a worker: lists the ops, and runs examples and reproductions."""

import gc
import os
import re
import runpy
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from msgspec.structs import replace
from torch.autograd.gradcheck import GradcheckError

from gradaudit.fuzz import draw, oracle, reproduction
from gradaudit.fuzz.model import Example, Fault, Verdict
from gradaudit.fuzz.subject import subject
from gradaudit.names import DEVICES, NESTINGS
from gradaudit.opcheck import Call
from gradaudit.results.model import TargetSpec
from gradaudit.run.process import SCRATCH
from gradaudit.run.worker import tell
from gradaudit.targets import timing
from gradaudit.targets.database import Database

_HEARTBEAT = 0.1  # seconds
# What the CPU refuses in these words, a GPU refuses with an assertion that costs the worker its life.
_ASSERTED = re.compile("index|bound|range|between", re.IGNORECASE)


def warm(database: Database) -> None:
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(True)
    for device in DEVICES[: 1 + torch.cuda.is_available()]:
        x = torch.ones(1, dtype=torch.float64, device=device, requires_grad=True)
        oracle.rule(Call(torch.square, (x,), {}), tuple(NESTINGS))
    draw.warm(database)


def survey(database: Database) -> dict[str, list[str]]:
    """By op, the devices on which it claims a derivative."""
    ops = (subject(database, name) for name in database.ops)
    return {op.name: [device for device in DEVICES if op.checks and op.dtypes(device)] for op in ops}


def judge(database: Database, example: Example, device: str, only: str, time_limit: float) -> Verdict:
    """In the check named by `only`, or in every claimed one."""
    op = subject(database, example.op)
    checks = [only] if only else op.checks
    try:
        call = _beating(op.call(example, device))
    except Exception as error:  # an earlier finding that the op's samples no longer fit
        return Verdict("rejected", oracle.described(error))
    if device == "cuda" and (refusal := oracle.refusal(op.call(example, "cpu"))) and _ASSERTED.search(refusal):
        return Verdict("rejected", timing.storable(refusal))
    if why := op.disclaimed(call):
        return Verdict("rejected", why)
    status, message, check = oracle.rule(call := op.restricted(call), checks, time_limit)
    if device == "cuda":
        _require_working_gpu()
        if status == "passed" and op.comparable:
            reference = op.restricted(_beating(op.call(example, "cpu")))
            status, message, check = oracle.compare(call, reference, checks, time_limit)
    message = timing.storable(message)
    if status == "passed" or status == "rejected" or status == "inconclusive":
        return Verdict(status, message)
    signature = _signature(message) if status == "error" else ""
    return Verdict("failed", message, with_reason(database, Fault(op.name, device, status, check, signature), example))


def with_reason(database: Database, fault: Fault, example: Example) -> Fault:
    return replace(fault, known=subject(database, fault.op).known(fault, example.dtype))


def provoke(database: Database, example: Example, device: str, repeats: int) -> None:
    """A write out of bounds kills a process only when the damaged memory is used again."""
    op = subject(database, example.op)
    for _ in range(repeats):
        with suppress(Exception):
            if not op.disclaimed(call := _beating(op.call(example, device))):
                oracle.exercise(call, op.checks)
    gc.collect()


def reproduce(
    database: Database, spec: TargetSpec, example: Example, verdict: Verdict, timeout: float, folder: Path
) -> tuple[str, str] | None:
    """The first pytest file for `folder` that does fail, and the call in a line."""
    op, fault = subject(database, example.op), verdict.fault
    assert fault
    writer = reproduction.Writer(op, spec, example, fault, timeout)
    with TemporaryDirectory(dir=os.environ[SCRATCH]) as scratch:
        for body in writer.candidates():
            draft = Path(scratch, "test_draft.py")
            draft.write_text(writer.source(body, draft.parent), "utf-8")
            tell(None)
            if _fails(draft, fault):
                return writer.source(body, folder, verdict.message), op.call(example, "cpu").describe()
    return None


def _fails(file: Path, fault: Fault) -> bool:
    try:
        runpy.run_path(str(file))[reproduction.TEST]()
    except Exception as error:
        if fault.kind == "error":
            return _signature(oracle.described(error)) == fault.signature
        return isinstance(error, AssertionError | GradcheckError)
    return False


def _signature(message: str) -> str:
    return " ".join(re.findall(r"[A-Za-z]{2,}", message.partition("\n")[0])[:12])


def _beating(call: Call) -> Call:
    """Tells the parent that calls still return, so that only a single one that does not counts as a hang."""
    function: Callable[..., Any] = call.function
    last = 0.0

    def beating(*args: Any, **kwargs: Any) -> Any:
        nonlocal last
        if time.monotonic() - last > _HEARTBEAT:
            last = time.monotonic()
            tell(None)
        return function(*args, **kwargs)

    return call._replace(function=beating)


def _require_working_gpu() -> None:
    """After an illegal access or a failed assertion, every later call in the process would fail too."""
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        os.write(2, str(error).partition("\n")[0].encode() + b"\n")
        os._exit(1)
