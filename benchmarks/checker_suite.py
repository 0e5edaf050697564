"""Times every gradient check of a pytest suite with the checker and with torch's fast mode, in one run.

Run it in the suite's folder. Its arguments go to pytest.
"""

import sys
import time
import warnings
from contextlib import suppress
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from checker_common import print_table
from torch.autograd.gradcheck import GradcheckError

import gradaudit
from gradaudit.check.torch_private import CHECKER, EXPLAINER, GRADCHECK, torch_checker


class Timing(NamedTuple):
    test: str
    ours: float
    fast: float
    remark: str


class Rivals:
    """A pytest plugin. Each check gets the checker's verdict."""

    def __init__(self):
        self.test, self.timings = "", []

    def pytest_runtest_logstart(self, nodeid):
        self.test = nodeid

    def check(self, func, inputs, **options):
        func(*(inputs if isinstance(inputs, tuple | list) else [inputs]))  # a first call may compile or load
        start = time.thread_time()
        with torch.random.fork_rng(), suppress(GradcheckError):
            torch_checker(func, inputs, **options | {"fast_mode": True})
        middle, remark = time.thread_time(), ""
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                gradaudit.gradcheck(func, inputs, **options)
            remark = next((str(w.message) for w in caught if w.category is gradaudit.WeakCheckWarning), "")
            return True
        except Exception as error:
            remark = " ".join(str(error).split())
            raise
        finally:
            self.timings.append(Timing(self.test, time.thread_time() - middle, middle - start, remark))


def main():
    torch.set_num_threads(1)
    x = torch.randn(99, dtype=torch.float64, requires_grad=True)
    for module in (torch.autograd, gradaudit):  # the first call imports much
        module.gradcheck(torch.sin, x, fast_mode=True)
    rivals = Rivals()
    with mock.patch.object(GRADCHECK, CHECKER, rivals.check), mock.patch.object(GRADCHECK, EXPLAINER, lambda *_: ""):
        pytest.main(sys.argv[1:], plugins=[rivals])
    timings = rivals.timings
    worst = sorted(timings, key=lambda timing: timing.fast - timing.ours)[:8]
    total = Timing(f"All {len(timings)} checks", sum(t.ours for t in timings), sum(t.fast for t in timings), "")
    rows = [(t.test, f"{t.ours:.2f}", f"{t.fast:.2f}", f"{t.ours / t.fast:.2f}x") for t in [total, *worst]]
    print_table(["Test", "gradaudit, s", "Fast mode, s", "Time over fast"], rows)
    print_table(["Test", "Failure or weak pass"], [(t.test, t.remark) for t in timings if t.remark])


if __name__ == "__main__":
    main()
