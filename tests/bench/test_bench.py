"""`gradaudit bench`, with real workers."""
# ruff: noqa: E501  (snapshots)

import json
import os
import pty
import signal
import subprocess
import textwrap
import time
from contextlib import suppress

import pytest
import torch
from expecttest import assert_expected_inline

from gradaudit.bench import records, report
from gradaudit.bench import run as bench_run
from gradaudit.bench.axes import Axes
from gradaudit.bench.records import Finding
from gradaudit.bench.session import Effort
from gradaudit.bench.worker import clock
from gradaudit.common.records import Outcome
from gradaudit.targets.records import TargetSpec
from gradaudit.targets.selection import Selection
from gradaudit.workers.pool import Pool
from tests.bench.rows import row, run
from tests.helpers import GRADAUDIT, NO_GPU, gradaudit

QUICK = ("--processes", 2, "--min-time", "1ms")
OPS = """
    import os, time, torch
    from pathlib import Path
    from gradaudit import Grid, OpInfo, SampleInput

    def vector(make, n):
        return SampleInput(torch.ones(n, device=make.device, requires_grad=True))

    def op(name, function, sizes=[8]):
        return OpInfo(name, list, op=function, benchmarks=[Grid("short", vector, {"n": sizes})])

    def sign_in(x):
        Path(f"{os.getpid()}-{torch.get_num_threads()}.pid").touch()
        return x.sin()

    def only_without_grad(misbehave):
        return lambda x: misbehave() if torch.is_inference_mode_enabled() else x.sin()

    def hang():
        Path("hanging").touch()
        time.sleep(600)

    db = [
        op("sizes", torch.sin, [8, 2**28, 2**55, 16]),
        op("crash", only_without_grad(os.abort)),
        op("error", only_without_grad(lambda: 1 / 0)),
        op("hang", only_without_grad(hang)),
        op("sign_in", sign_in),
    ]
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "ops.py").write_text(textwrap.dedent(OPS))
    return tmp_path


def test_a_run_on_a_terminal_shows_progress_and_keeps_the_run_before(tmp_path):
    (tmp_path / "bench.json").write_text("the run before")
    ours, theirs = pty.openpty()
    words = ["bench", "--ops", "*.max_pool2d", "--tag", "short", "--out", ".", *map(str, QUICK)]
    env = {**NO_GPU, "TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen([*GRADAUDIT, *words], cwd=tmp_path, env=env, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as screen, suppress(OSError):  # noqa: PTH123
            while chunk := screen.read(4096):
                shown += chunk
    assert process.returncode == 0, shown
    assert b"Timing" in shown and "━".encode() in shown and b"1 op pays for training" in shown

    bench = records.load(tmp_path / "bench.json")
    assert bench.complete and [finding.kind for finding in bench.findings] == ["unused_buffer"]
    assert [(len(case.seconds), case.allocated > 0) for case in bench.cases] == [(2, True)] * 5
    assert (tmp_path / "bench.md").read_text() == report.markdown(bench)
    assert (tmp_path / "earlier/bench-1.json").read_text() == "the run before"
    assert not (tmp_path / "bench.partial.json").exists()


def test_a_case_that_fails_costs_only_its_own_row(folder):
    ops = ["--ops", "sizes", "--ops", "crash", "--ops", "error", "--mode", "inference_mode,train"]
    done = gradaudit("bench", "ops.py:db", *ops, *QUICK, "--memory", "100M", "--out", ".", cwd=folder, status=1)
    outcomes = {}
    for case in records.load(folder / "bench.json").cases:
        outcomes.setdefault(f"{case.op} {case.point}", []).append(str(case.outcome))
    assert outcomes == {
        "sizes n=8": ["pass", "pass"],
        f"sizes n={2**28}": ["out_of_memory", "out_of_memory"],
        f"sizes n={2**55}": ["out_of_memory", "out_of_memory"],
        "sizes n=16": ["pass", "pass"],
        "crash n=8": ["crash", "pass"],
        "error n=8": ["error", "pass"],
    }
    assert "ZeroDivisionError" in done.stdout and "Timed 6 of 12 cases." in done.stdout


def test_an_interrupted_run_saves_its_samples_and_spares_the_last_run(folder):
    (folder / "bench.json").write_text("the run before")
    command = [*GRADAUDIT, "bench", "ops.py:db", "--ops", "error", "--ops", "hang", "--out", "."]
    with subprocess.Popen(command, cwd=folder, env=NO_GPU, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (folder / "hanging").exists():
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        assert process.communicate()[1] == "Interrupted. The samples so far are in bench.partial.json.\n"
    assert process.returncode == 130
    partial = records.load(folder / "bench.partial.json")
    assert not partial.complete and partial.cases[0].kernel == "sin"
    assert (folder / "bench.json").read_text() == "the run before"


@pytest.mark.parametrize(("fork", "threads"), [(True, (1, 2)), (False, (1,))])
def test_every_sample_has_a_fresh_process_with_one_number_of_threads(folder, monkeypatch, fork, threads):
    monkeypatch.setattr("gradaudit.bench.session._RETAKES", 0)
    axes = Axes(Selection(("sign_in",), devices=("cpu",)), modes=("train",), threads=threads)
    with Pool(fork=fork) as pool:
        session, _ = bench_run._plan(pool, TargetSpec("ops.py:db", str(folder)), axes, Effort(1, 0.001, 60, 2**30))
        session.run(lambda *_: None)
    assert [len(case.seconds) for case in session.rows.values()] == [1] * len(threads)
    pids, counts = zip(*(path.stem.split("-") for path in folder.glob("*.pid")), strict=True)
    assert len(set(pids)) == len(pids)
    assert sorted(map(int, counts)) == sorted(threads * 2)  # one to profile, one to time


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--ops", "nn.functional.max_pol2d"], "Did you mean nn.functional.max_pool2d"),
        (["ops.py"], "this command needs ops"),
        (["--min-time", "1m"], "--timeout must be at least"),
    ],
)
def test_bad_usage_gets_one_line_and_writes_nothing(folder, words, message):
    done = gradaudit("bench", *words, cwd=folder, status=2)
    assert message in done.stderr and done.stderr.count("\n") == 1
    assert not (folder / "reports").exists()


def test_torchs_own_opinfos_use_their_largest_sample(tmp_path):
    (tmp_path / "theirs.py").write_text(
        textwrap.dedent("""
            import torch
            from torch.testing._internal.common_dtype import floating_types
            from torch.testing._internal.opinfo.core import OpInfo, SampleInput

            def samples(op, device, dtype, requires_grad, **_):
                return [SampleInput(torch.ones(n, dtype=dtype, requires_grad=requires_grad)) for n in (2, 9, 3)]

            db = [
                OpInfo("sin", dtypes=floating_types(), sample_inputs_func=samples),
                OpInfo("argmax", dtypes=floating_types(), sample_inputs_func=samples, supports_autograd=False),
            ]
        """)
    )
    gradaudit("bench", "theirs.py:db", "--mode", "plain,backward", *QUICK, "--out", ".", cwd=tmp_path)
    cases = json.loads((tmp_path / "bench.json").read_text())["cases"]
    assert [(case["op"], case["mode"], case["inputs"], case["outcome"]) for case in cases] == [
        ("sin", "plain", "float32[9]", "pass"),
        ("sin", "backward", "float32[9]", "pass"),
        ("argmax", "plain", "float32[9]", "pass"),
    ]


def test_the_report():
    where = {"op": "pool", "point": "n=8", "device": "cpu", "dtype": "float32"}
    finding = Finding(**where, kind="unused_buffer", modes=("plain", "no_grad"), kernels=("pool",), wasted=2048)
    bench = run(
        row("pool", mode="no_grad", kernel="pool", allocated=3072),
        row("pool", 13, kernel="pool_with_indices", allocated=3 << 20),
        row("<b>|", samples=(), outcome=Outcome.OUT_OF_MEMORY, message="killed"),
        findings=[finding],
        command="gradaudit bench ops",
    )
    assert_expected_inline(
        report.markdown(bench),
        """\
## Benchmarks of ops

Timed 2 of 3 cases. 1 op pays for training while gradients are off. In every row: device cpu, dtype float32, autocast off, threads 1.

### Paying for training while gradients are off

| Op | Point | Modes | What it does | Wasted |
|---|---|---|---|--:|
| pool | `n=8` | plain, no_grad | pool fills a buffer that only backward reads | 2.00 KiB |

### Times

| Op | Point | Mode | Backend | Kernel | Median | Spread | vs no_grad | Allocated |
|---|---|---|---|---|--:|--:|--:|--:|
| pool | `n=8` | no_grad | native | pool | 1.00 ms | 2% | 1.00x | 3.00 KiB |
| pool | `n=8` | train | native | pool_with_indices | 13.0 ms | 2% | 13.0x | 3.00 MiB |

### Not timed

| Op | Point | Modes | Outcome | Why |
|---|---|---|---|---|
| `<b>\\|` | `n=8` | train | out_of_memory | killed |

### Machines

| Machine | Hardware | System | Python | torch | gradaudit |
|---|---|---|---|---|---|
| cpu | Some CPU, 8 cores | Linux x86_64 | 3.12.0 | 2.13.0 | 0.1.0 |

A time is that of one call: the median over 10 fresh processes, each giving its fastest block of calls. Spread is their interquartile range. Allocated counts every allocation of one call. Backend and kernel are those that ran; MKL-DNN's own primitives stand in brackets. To repeat:

```sh
gradaudit bench ops
```
""",
    )


@pytest.mark.cuda
def test_cuda_backends_and_autocast(tmp_path):
    axes = ["--backend", "cudnn,native", "--autocast", "off,bfloat16", "--mode", "no_grad,backward"]
    words = ["--ops", "*.conv2d", "--device", "cuda", *axes, *QUICK, "--out", "."]
    gradaudit("bench", *words, cwd=tmp_path, env=os.environ)
    bench = records.load(tmp_path / "bench.json")
    assert len(bench.cases) == 16 and not bench.findings and list(bench.environments) == ["cuda"]
    assert all(len(case.seconds) == 2 and case.backend == case.asked and case.allocated for case in bench.cases)


@pytest.mark.cuda
def test_a_point_too_large_for_the_gpu_costs_only_its_own_row(folder):
    words = ["--ops", "sizes", "--device", "cuda", "--mode", "train", *QUICK, "--out", "."]
    gradaudit("bench", "ops.py:db", *words, cwd=folder, env=os.environ)
    outcomes = [case.outcome for case in records.load(folder / "bench.json").cases]
    assert outcomes == ["pass", "pass", "out_of_memory", "pass"]


@pytest.mark.cuda
def test_cuda_times_wait_for_the_gpu(monkeypatch):
    x, idle, read = torch.ones(4096, 4096, device="cuda"), [], time.perf_counter
    monkeypatch.setattr(clock, "yardstick", lambda: 1.0)
    monkeypatch.setattr(time, "perf_counter", lambda: idle.append(torch.cuda.current_stream().query()) or read())
    clock.sample(lambda: x @ x, "cuda", 1, 0.01)
    assert idle and all(idle)
