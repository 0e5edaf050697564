"""Inside a worker: lists the ops, and runs examples and reproductions."""

import gc
import os
import re
import runpy
import warnings
from contextlib import suppress
from functools import cache, partial, wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from msgspec.structs import replace
from torch.autograd.gradcheck import GradcheckError

from gradaudit.common.records import storable
from gradaudit.fuzz.records import Example, Fault, Judgement
from gradaudit.fuzz.worker import conditions, draw, oracle, reproduction
from gradaudit.fuzz.worker.subject import Subject, on_device, subject
from gradaudit.ops.checks import NESTINGS
from gradaudit.ops.dtypes import DEVICES, LOW_DTYPES, double_of
from gradaudit.ops.samples import Call
from gradaudit.ops.torch_errors import would_assert_on_gpu
from gradaudit.targets.database.base import Database
from gradaudit.targets.records import TargetSpec
from gradaudit.workers.process import SCRATCH
from gradaudit.workers.serving import heartbeat, pulse

_MOST_SAMPLES = 12  # that are run to see what a marker expects
_SAMPLE_SECONDS = 1.0


def warm(database: Database) -> None:
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(True)
    for device in DEVICES if torch.cuda.is_available() else ["cpu"]:
        x = torch.ones(1, dtype=torch.float64, device=device, requires_grad=True)
        oracle.diagnose(Call(torch.square, (x,), {}), tuple(NESTINGS))
    draw.warm(database)


def survey(database: Database) -> dict[str, list[str]]:
    """Lists, by op, the devices on which it claims a derivative."""
    ops = (subject(database, name) for name in database.ops)
    return {op.name: [device for device in DEVICES if op.checks and op.dtypes(device)] for op in ops}


def judge(database: Database, example: Example, device: str, only: str, time_limit: float) -> Judgement:
    """Runs the example in the check named by `only`, or in every claimed one."""
    op = subject(database, example.op)
    try:
        call = _beating(op.call(example, device))
    except Exception as error:  # an earlier finding that the op's samples no longer fit
        return Judgement("rejected", oracle.described(error))
    if device == "cuda" and (refusal := oracle.refusal(op.call(example, "cpu"))) and would_assert_on_gpu(refusal):
        return Judgement("rejected", storable(oracle.described(refusal)))
    if why := op.caller.disclaimed(call):
        return Judgement("rejected", why)
    checks = [only] if only else oracle.worthwhile(call, op.checks_for(example))
    diagnosis = oracle.diagnose(call := op.restricted(call), checks, time_limit, op.reference)
    if device == "cuda":
        _require_working_gpu()
        if diagnosis.status == "passed" and op.caller.agrees_across_devices and example.dtype not in LOW_DTYPES:
            on_cpu = op.restricted(_beating(op.call(example, "cpu")))
            diagnosis = oracle.compare(call, on_cpu, checks, time_limit)
    status, message = diagnosis.status, storable(diagnosis.message)
    if status == "passed" or status == "rejected" or status == "inconclusive":
        return Judgement(status, message)
    fault = Fault(op.name, device, status, diagnosis.check, _signature(op, call, diagnosis, example.dtype, time_limit))
    return Judgement("failed", message, with_reason(database, fault, example))


def with_reason(database: Database, fault: Fault, example: Example) -> Fault:
    """Calls it known if a marker covers its check. Where samples show what that expects, it must be like theirs."""
    op, dtype = subject(database, fault.op), double_of(example.dtype)
    reason, skipped = op.known(fault, dtype)
    if reason and not skipped:
        expected = _signatures_of_samples(op, fault.check, fault.device, dtype)
        if expected and not any(conditions.may_be_one(fault.signature, each) for each in expected):
            reason = ""
    return replace(fault, known=reason)


@cache
def _signatures_of_samples(op: Subject, check: str, device: str, dtype: str) -> set[str]:
    found = set()
    for sample in op.samples(dtype)[:_MOST_SAMPLES]:
        call = op.restricted(_beating(sample.mapped(partial(on_device, device))))
        diagnosis = oracle.diagnose(call, [check], _SAMPLE_SECONDS, op.reference)
        if diagnosis.status in ("mismatch", "error"):
            found.add(_signature(op, call, diagnosis, dtype, _SAMPLE_SECONDS))
    return found


def _signature(op: Subject, call: Call, diagnosis: oracle.Diagnosis, dtype: str, time_limit: float) -> str:
    def passes(other: Call) -> bool:
        return oracle.diagnose(other, [diagnosis.check], time_limit, op.reference).status == "passed"

    if diagnosis.mismatch:
        return conditions.signature(call, diagnosis.mismatch, dtype, passes)
    return _words(storable(diagnosis.message)) if diagnosis.status == "error" else ""


def provoke(database: Database, example: Example, device: str, repeats: int) -> None:
    """Repeats an example: a write out of bounds kills a process only when the damaged memory is used again."""
    op = subject(database, example.op)
    for _ in range(repeats):
        with suppress(Exception):
            if not op.caller.disclaimed(call := _beating(op.call(example, device))):
                oracle.exercise(call, op.checks)
    gc.collect()


def reproduce(
    database: Database, spec: TargetSpec, example: Example, judgement: Judgement, timeout: float, folder: Path
) -> tuple[str, str] | None:
    """Gives the first pytest file for `folder` that does fail, and the call in a line."""
    op, fault = subject(database, example.op), judgement.fault
    assert fault
    writer = reproduction.Writer(op, spec, example, fault, timeout)
    with TemporaryDirectory(dir=os.environ[SCRATCH]) as scratch:
        for body in writer.candidates():
            draft = Path(scratch, "test_draft.py")
            draft.write_text(writer.source(body, draft.parent), "utf-8")
            heartbeat()
            if _fails(draft, fault):
                return writer.source(body, folder, judgement.message), op.call(example, "cpu").describe()
    return None


def _fails(file: Path, fault: Fault) -> bool:
    try:
        runpy.run_path(str(file))[reproduction.TEST]()
    except Exception as error:
        if fault.kind == "error":
            return _words(oracle.described(error)) == fault.signature
        return isinstance(error, AssertionError | GradcheckError)
    return False


def _words(message: str) -> str:
    return " ".join(re.findall(r"[A-Za-z]{2,}", message.partition("\n")[0])[:12])


def _beating(call: Call) -> Call:
    """Tells the parent that calls still return, so that only a single one that does not counts as a hang."""

    @wraps(call.function)
    def beating(*args: Any, **kwargs: Any) -> Any:
        pulse()
        return call.function(*args, **kwargs)

    return call._replace(function=beating)


def _require_working_gpu() -> None:
    """Ends the process after an illegal access or a failed assertion, since every later call would fail too."""
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        os.write(2, str(error).partition("\n")[0].encode() + b"\n")
        os._exit(1)
