"""Each command at a usual size and at ten times that: time and memory should grow no faster than the job."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from gradaudit.bench.records import Bench, Row
from gradaudit.common import store
from gradaudit.common.records import Environment, Outcome
from gradaudit.scan.records import MarkerRow, Measurement, Results
from gradaudit.source.reasons import About
from gradaudit.targets.records import TargetSpec


def database(folder, size):
    rows = (f'    OpInfo("op{n}", samples, op=abs, markers=[DecorateInfo("skip", "too slow")]),\n' for n in range(size))
    header = "from gradaudit import *\ndef samples(make): yield SampleInput(make(2, low=0.5))\nop_db = [\n"
    (folder / "db.py").write_text(header + "".join(rows) + "]\n")
    return ["list", "db.py:op_db"]


def scan(folder, size):
    database(folder, size)
    return ["scan", "db.py:op_db", "--ci-devices", "cpu"]


def suite(folder, size):
    test = "@pytest.mark.parametrize('n', range(10))\ndef test_{}(n):\n    torch.autograd.gradcheck(abs, n)\n"
    for file in range(size // 500):
        tests = (("" if n % 10 else "@pytest.mark.slow\n") + test.format(n) for n in range(50))
        (folder / f"test_{file}.py").write_text("import pytest, torch\n" + "".join(tests))
    (folder / "pytest.ini").write_text("[pytest]\nmarkers = slow\n")
    return ["list", "."]


def measurements(folder, size):
    usual = {"check": "grad", "device": "cpu", "dtype": "float64", "outcome": Outcome.PASS, "environment": "m"}
    rows = [Measurement(id=f"case{n}", op=f"op{n}", seconds=(n % 97 / 90,) * 3, **usual) for n in range(size)]
    place = {"file": "db.py", "action": "skip", "subject": "ops", "reason": "slow", "about": About.TIME}
    markers = [
        MarkerRow(line=n, span=(n, 0, n, 1), covers={row.id: () for row in rows[n : n + 10]}, **place)
        for n in range(0, size, 10)
    ]
    target = {"kind": "opinfo", "target": TargetSpec("db.py:op_db", "."), "root": ".", "sources": {"db.py": "0"}}
    machines = {"m": Environment(hardware="any")}
    store.save(Results(**target, torch="2", environments=machines, markers=markers, cases=rows), folder / "r.json")
    return ["report", "r.json"]


def log(folder, megabytes):
    line = "2026-07-06T10:41:02.1180345Z test_ops.py::{}_cuda_float64 PASSED [0.3101s] [ 16%]\n"
    with (folder / "ci.log").open("w") as file:
        while file.tell() < megabytes * 10**6:
            file.write(line.format("TestBwdGradientsCUDA::test_fn_grad_fft_fft"))
            file.writelines(line.format(f"TestCommonCUDA::test_out_{n}") for n in range(5000))
    return ["report", "ci.log"]


def fuzz(folder, size):
    database(folder, size)
    return ["fuzz", "db.py:op_db", "--examples", "6", "--time", "1h", "--seed", "0"]


def bench(folder, size):
    database(folder, size)
    return ["bench", "db.py:op_db"]


def compare(folder, size):
    usual = {"point": "any", "device": "cpu", "dtype": "float32", "mode": "train", "outcome": Outcome.PASS}
    rows = [Row(op=f"op{n}", seconds=tuple(1 + (n + k) % 7 / 99 for k in range(14)), **usual) for n in range(size)]
    store.save(Bench(kind="bench", target="db.py:op_db", complete=True, cases=rows), folder / "b.json")
    return ["compare", "b.json", "b.json"]


def measure(command, folder):
    """Seconds, and the most memory that any one process held."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", "gradaudit", *command], cwd=folder, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, *(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
        time.sleep(0.1)
    assert process.returncode == os.EX_OK
    return f"{time.perf_counter() - start:.1f} s, {peak / 1e6:,.0f} MB"


JOBS = {
    "list": ("`list`, ops", database, 700),
    "scan": ("`scan`, marked ops of two cases each", scan, 70),
    "suite": ("`list`, tests", suite, 10_000),
    "report": ("`report`, measurements", measurements, 20_000),
    "log": ("`report`, megabytes of log", log, 50),
    "fuzz": ("`fuzz`, ops with six examples each", fuzz, 70),
    "bench": ("`bench`, ops in five modes", bench, 3),
    "compare": ("`compare`, cases", compare, 5000),
}

if __name__ == "__main__":
    print("| Job | Size | Cost | Ten times the size |\n|---|--:|--:|--:|")
    for title, make, size in (JOBS[name] for name in sys.argv[1:] or JOBS):
        costs = []
        for factor in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                costs.append(measure(make(Path(folder), size * factor), folder))
        print(f"| {title} | {size:,} | {' | '.join(costs)} |", flush=True)
