"""The real command on planted faults. Runs end by `--examples`, so that no result depends on the clock."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.helpers import GRADAUDIT, NO_GPU, gradaudit, project, run

PLANTED = Path(__file__).with_name("planted.py")
SLOWLY = ("--time", "1h", "--timeout", "5m", "--seed", "0", "--jobs", "1", "--out", "out")
FAULTY = ("tail", "strides", "single_row", "zero", "crash")


def fuzz(folder, *ops, examples=54, status=1, more=(), env=NO_GPU, target="planted.py:op_db"):
    shutil.copy(PLANTED, folder)
    chosen = [f"--ops={op}" for op in ops]
    done = gradaudit(
        "fuzz", target, *chosen, *SLOWLY, "--examples", examples, *more, cwd=folder, status=status, env=env
    )
    return done, json.loads((folder / "out/fuzz.json").read_text())


def by_op(record):
    return {finding["fault"]["op"].split()[0]: finding for finding in record["findings"]}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    return folder, *fuzz(folder, "right", "known*", *FAULTY)


def test_finds_each_planted_fault_once_and_nothing_else(first_run):
    _, _, record = first_run
    found = sorted((f["fault"]["op"].split()[0], f["fault"]["kind"], f["status"]) for f in record["findings"])
    assert found == [
        ("crash", "crash", "confirmed"),
        ("known", "mismatch", "confirmed"),
        ("single_row", "error", "confirmed"),
        ("strides", "mismatch", "confirmed"),
        ("tail", "mismatch", "confirmed"),
        ("zero", "mismatch", "confirmed"),
    ]


def test_goes_on_after_a_crash_and_counts_duplicates(first_run):
    _, _, record = first_run
    tally = next(tally for tally in record["tallies"] if tally["op"] == "crash")
    assert 1 < by_op(record)["crash"]["examples"] == tally["failed"] < tally["valid"] == tally["tried"]


def test_shrinks_wrong_gradients_and_crashes(first_run):
    _, _, record = first_run
    assert by_op(record)["crash"]["call"] in ("float64[1, 4]", "float64[1, 1]")
    assert by_op(record)["zero"]["call"] == "float64[2, 4]"


def test_every_reproduction_fails_under_pytest_from_another_folder(first_run, tmp_path):
    folder, _, record = first_run
    done = run(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", folder / "out/findings", cwd=tmp_path)
    assert f"{len(record['findings'])} failed" in done.stdout.splitlines()[-1]
    assert "Jacobian mismatch" in done.stdout
    assert not any("import gradaudit" in file.read_text() for file in (folder / "out/findings").glob("*.py"))


def test_the_report_lists_known_findings_apart_and_quotes_them(first_run):
    folder, done, _ = first_run
    new, known = (folder / "out/fuzz.md").read_text().split("### Examples")[0].split("### Declared as known")
    assert all(f"| {op} |" in new for op in FAULTY)
    assert r'| `known """ \| <b>\` |' in known and "`the tail is *lost*`" in known
    assert "5 findings, and 1 declared as known." in done.stdout
    assert not (folder / ".hypothesis").exists()


def test_a_seed_repeats_an_op_whatever_else_runs_and_known_findings_pass(first_run, tmp_path):
    _, _, first = first_run
    _, again = fuzz(tmp_path, "known*", status=0, more=["--jobs", "2"])
    assert again["tallies"] == [tally for tally in first["tallies"] if tally["op"].startswith("known")]
    assert again["findings"][0]["examples"] == by_op(first)["known"]["examples"]


def test_past_findings_are_replayed_and_kept(first_run, tmp_path):
    folder = shutil.copytree(first_run[0], tmp_path / "copy")
    files = {file: file.read_bytes() for file in (folder / "out/findings").glob("*.py")}
    _, record = fuzz(folder, "tail", "crash", examples=1)  # one example is the sample itself, which is right
    assert {op for op, finding in by_op(record).items() if finding["status"] == "confirmed"} == {"tail", "crash"}
    _, record = fuzz(folder, "tail", examples=1, status=0, env={**NO_GPU, "REPAIRED": "1"})
    assert (by_op(record)["tail"]["status"], by_op(record)["zero"]["status"]) == ("gone", "earlier")
    assert files == {file: file.read_bytes() for file in (folder / "out/findings").glob("*.py")}


def test_a_hang_is_a_finding(tmp_path):
    _, record = fuzz(tmp_path, "hang", examples=1, more=["--timeout", "1s"])
    (finding,) = record["findings"]
    assert (finding["fault"]["kind"], finding["status"], finding["call"]) == ("hang", "confirmed", "float64[1, 4]")


def test_an_interrupted_run_keeps_its_findings(tmp_path):
    shutil.copy(PLANTED, tmp_path)
    command = [*GRADAUDIT, "fuzz", "planted.py:op_db", "--ops=zero", *SLOWLY]
    with subprocess.Popen(command, cwd=tmp_path, env=NO_GPU, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not list(tmp_path.glob("out/findings/*.py")):
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        assert "Interrupted" in process.communicate()[1]
    assert process.returncode == 130
    assert list(by_op(json.loads((tmp_path / "out/fuzz.json").read_text()))) == ["zero"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--time", "soon"], "--time takes a time"),
        (["."], "this command needs ops"),
        (["--out", "damaged"], "fuzz.json is damaged"),
        (["ops.py:op_db"], "The strategy of sin fails: ZeroDivisionError"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, arguments, message):
    ops = "from gradaudit import OpInfo\nop_db = [OpInfo('sin', lambda make: [], strategy=lambda make: 1 / 0)]"
    project(tmp_path, {"damaged/fuzz.json": "{", "ops.py": ops})
    assert message in gradaudit("fuzz", *SLOWLY, *arguments, cwd=tmp_path, status=2).stderr
    assert (tmp_path / "damaged/fuzz.json").read_text() == "{"


TORCH_OPS = """
import torch
from torch.testing._internal.common_dtype import floating_types
from torch.testing._internal.opinfo.core import DecorateInfo, OpInfo, SampleInput
from unittest import expectedFailure

def info(name, op, sample, **fields):
    def samples(info, device, dtype, requires_grad, **_):
        yield sample(torch.rand(3, dtype=dtype, device=device, requires_grad=requires_grad))
    return OpInfo(name, op=op, dtypes=floating_types(), sample_inputs_func=samples, **fields)

def leaky(x):
    return x + x.detach()

op_db = [
    info("processed", lambda x: (x.sin(), leaky(x)), lambda x: SampleInput(x, output_process_fn_grad=lambda y: y[0])),
    info("statistics", lambda x: (x.sin(), x.detach().mean()), SampleInput),
    info("wrapped", leaky, SampleInput, gradcheck_wrapper=lambda op, x: op(x.round()) + x),
    info("borrowing", lambda x, f: f(x), lambda x: SampleInput(x, args=(leaky,))),
    info("known", leaky, SampleInput, skips=[DecorateInfo(expectedFailure, "TestBwdGradients", "test_fn_grad")]),
    info("unclaimed", leaky, SampleInput, supports_autograd=False),
]
"""


def test_follows_what_torchs_opinfos_declare(tmp_path):
    """Fails when torch changes a field that `targets/database/torch_fields.py` reads."""
    project(tmp_path, {"ops.py": TORCH_OPS})
    _, record = fuzz(tmp_path, target="ops.py:op_db", examples=1)
    assert {op: bool(f["fault"]["known"]) for op, f in by_op(record).items()} == {"borrowing": False, "known": True}
    assert {f["status"] for f in record["findings"]} == {"confirmed"}
    passed = {tally["op"] for tally in record["tallies"] if tally["valid"] > tally["failed"] + tally["inconclusive"]}
    assert passed == {"processed", "statistics", "wrapped"} and len(record["tallies"]) == 5


@pytest.mark.cuda
def test_compares_cuda_with_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    _, record = fuzz(tmp_path, "right", "devices", "tail", env=os.environ)
    found = {(f["fault"]["op"], f["fault"]["device"], f["fault"]["kind"], f["status"]) for f in record["findings"]}
    assert found == {
        ("devices", "cuda", "devices", "confirmed"),
        ("tail", "cpu", "mismatch", "confirmed"),
        ("tail", "cuda", "mismatch", "confirmed"),
    }
    with pytest.raises(AssertionError, match="not close"):
        runpy.run_path(str(tmp_path / "out" / by_op(record)["devices"]["file"]))["test_finding"]()
