"""What recording costs a suite: its tests' processor time, outcomes and peak memory, under pytest and under `cover`.

    python benchmarks/cover_overhead.py                  # made-up suites, at one and ten times their size
    python benchmarks/cover_overhead.py FOLDER [PATH]...  # a project's own

Each figure is the least of three runs. This file is also the pytest plugin that measures them.
"""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Generator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pytest

LOG = "COVER_OVERHEAD_LOG"
RUNS = 3
SUITE = """
import pytest, torch

class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return scale * x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.scale * ctx.saved_tensors[0] ** 2 * g, None

@pytest.mark.parametrize("number", range({tests}))
def test_it(number):
    for call in range({calls}):
        x = torch.randn(1 + call % 7, 1 + number % 5, requires_grad=True)
        {statement}
"""
# Nothing but calls of a tiny op, so that no other work hides the cost: tests, calls in each, and the call.
SHAPES = {
    "Many tests": (300, 10, "Cube.apply(x, call).sum().backward()"),
    "Long tests": (3, 10_000, "Cube.apply(x, call)"),
    "Checks": (30, 2, "torch.autograd.gradcheck(Cube.apply, (x.double(), call))"),
}


class Run(NamedTuple):
    seconds: float
    megabytes: float
    outcomes: list[str]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol() -> Generator[None, Any, Any]:
    start = time.process_time()
    result = yield
    log(f"time {time.process_time() - start} {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}")
    return result


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    log(f"outcome {report.outcome} {report.when} {report.nodeid!r}")


def log(line: str) -> None:
    with Path(os.environ[LOG]).open("a") as file:
        print(line, file=file)


def run(folder: Path, paths: list[str], *, recorded: bool) -> Run:
    with TemporaryDirectory() as scratch:
        file, plugin = Path(scratch, "log"), ["-p", "cover_overhead", "-p", "no:cacheprovider"]
        cover = ["gradaudit", "cover", *paths, "--jobs", "1", "--out", scratch, "--"]
        command = [sys.executable, "-B", "-m", *(cover if recorded else ["pytest", *paths]), *plugin]
        path = os.pathsep.join([str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")])
        env = {**os.environ, LOG: str(file), "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
        file.touch()  # or `cover` would remove it, as a file that the tests have made
        subprocess.run(command, cwd=folder, env=env, capture_output=True)
        lines = file.read_text().splitlines()
    times = [[float(word) for word in line.split()[1:]] for line in lines if line.startswith("time")]
    outcomes = [line for line in lines if line.startswith("outcome")]
    return Run(sum(seconds for seconds, _ in times), times[-1][1], outcomes)


def row(name: str, folder: Path, paths: list[str]) -> str:
    runs = [[run(folder, paths, recorded=recorded) for recorded in (False, True)] for _ in range(RUNS)]
    plain, recorded = (min(each) for each in zip(*runs, strict=True))
    cells = (
        name,
        f"{plain.seconds:.2f}",
        f"{recorded.seconds:.2f}",
        f"{recorded.seconds / plain.seconds - 1:+.0%}",
        f"{recorded.megabytes:.0f}",
        "the same" if plain.outcomes == recorded.outcomes else "differ",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    print("| Suite | pytest, s | Recorded, s | Change | Peak MB when recorded | Outcomes |\n|---|--:|--:|--:|--:|---|")
    if len(sys.argv) > 1:
        print(row(Path(sys.argv[1]).resolve().name, Path(sys.argv[1]), sys.argv[2:]))
        return
    for name, (tests, calls, statement) in SHAPES.items():
        for times in (1, 10):
            with TemporaryDirectory() as folder:
                source = SUITE.format(tests=times * tests, calls=calls, statement=statement)
                Path(folder, "test_made_up.py").write_text(source)
                print(row(f"{name}: {times * tests:,} of {calls:,} calls", Path(folder), []), flush=True)


if __name__ == "__main__":
    main()
