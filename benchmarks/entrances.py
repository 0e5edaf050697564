"""The checker through each of its entrances, against torch's fast mode, on functions that it was not tuned to."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
from checker_common import print_table

import gradaudit

SIDES = (3, 40, 125)  # about 10, 1,600 and 16,000 elements in each input
FUNCTIONS = {
    "logcumsumexp": (lambda x: x.logcumsumexp(1), 1),
    "cosine_similarity": (F.cosine_similarity, 2),
    "gated cell": (lambda x, h, w: torch.lerp(h, (x @ w / len(w)).tanh(), (h @ w / len(w)).sigmoid()), 3),
    "sort": (lambda x: x.sort().values, 1),
    "matrix_exp": (lambda x: torch.matrix_exp(x / len(x)), 1),
    "cross_entropy": (lambda x: F.cross_entropy(x, torch.arange(len(x))), 1),
    "eigvalsh": (lambda x: torch.linalg.eigvalsh(x + x.T), 1),
    "pixel_shuffle, silu": (lambda x: F.silu(F.pixel_shuffle(x.expand(4, -1, -1), 2)), 1),
}
ENTRANCES = {
    "gradcheck": (gradaudit.gradcheck, torch.autograd.gradcheck),
    "gradgradcheck": (gradaudit.gradgradcheck, torch.autograd.gradgradcheck),
    "check_grads": (gradaudit.check_grads, torch.autograd.gradcheck),
}
SUITE = """
import pytest, torch
from entrances import FUNCTIONS, inputs

@pytest.mark.parametrize("repeat", range({repeats}))
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it(name, repeat):
    torch.set_num_threads(1)
    torch.autograd.gradcheck(FUNCTIONS[name][0], inputs(name, 40), fast_mode=True)
"""


def inputs(name, side):
    torch.manual_seed(0)
    return tuple(torch.randn(side, side, dtype=torch.float64, requires_grad=True) for _ in range(FUNCTIONS[name][1]))


def medians(calls, rounds):
    """The calls take turns, after one round that is not counted."""
    times = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return [median(taken[1:]) for taken in times]


def python_rows():
    for entrance, (ours, theirs) in ENTRANCES.items():
        for side in SIDES:
            timed = {}
            for name, (function, _) in FUNCTIONS.items():
                given = function, inputs(name, side)
                timed[name] = medians([partial(ours, *given), partial(theirs, *given, fast_mode=True)], 5)
            ratios = {name: mine / fast for name, (mine, fast) in timed.items()}
            worst = max(ratios, key=ratios.get)
            took = median(mine for mine, _ in timed.values()) * 1e3
            usual = f"{median(ratios.values()):.1f}x"
            yield f"`{entrance}`", f"{side**2:,}", f"{took:.1f}", usual, f"{ratios[worst]:.1f}x, {worst}"


def pytest_rows():
    for repeats in (1, 100):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "test_it.py").write_text(SUITE.format(repeats=repeats))
            command = [sys.executable, "-m", "pytest", "-o", f"pythonpath={Path(__file__).resolve().parent}"]
            run = partial(subprocess.run, cwd=folder, check=True, stdout=subprocess.DEVNULL)
            ways = [["-p", "no:gradaudit"], [], ["--gradaudit"]]
            bare, *others = medians([partial(run, [*command, *options]) for options in ways], 3)
        yield repeats * len(FUNCTIONS), f"{bare:.1f} s", *(f"{seconds / bare:.2f}x" for seconds in others)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_table(["Entrance", "Elements of an input", "Median, ms", "Time over fast mode", "Worst"], python_rows())
    print_table(["Tests in fast mode", "pytest alone", "With the plugin unused", "With `--gradaudit`"], pytest_rows())
