import importlib
import sys

import pytest
import torch
from torch.autograd.gradcheck import GradcheckError

import gradaudit
from gradaudit.check.audit.auditor import Onlooker
from gradaudit.check.intercept import intercept
from tests.helpers import project, run

SUITE = """
    import functools, pytest, torch
    from torch.autograd import gradcheck as imported_early, gradgradcheck

    wrapped = functools.partial(imported_early, fast_mode=True)

    class Leaky(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: torch.cat([g[:-1], g[-1:] / 2]))

    def x(size):
        return torch.ones(size, dtype=torch.float64, requires_grad=True)

    def test_plain(): assert wrapped(Leaky.apply, x(900))

    @pytest.mark.gradaudit
    def test_marked(): assert wrapped(Leaky.apply, x(900))

    def test_second_order(): assert gradgradcheck(torch.sin, x(2))

    def test_zero(): assert imported_early(lambda t: t * 0, x(2))
"""


def pytest_in(folder, *options):
    return run(sys.executable, "-m", "pytest", "-q", "--strict-markers", *options, cwd=folder).stdout


def test_the_mark_routes_one_test(tmp_path):
    output = pytest_in(project(tmp_path, {"test_it.py": SUITE}))
    assert "FAILED test_it.py::test_marked" in output and "1 failed, 3 passed" in output
    assert "1 gradient check in 1 test" in output


def test_the_option_routes_every_call_and_its_summary_crosses_xdist(tmp_path):
    output = pytest_in(project(tmp_path, {"test_it.py": SUITE}), "--gradaudit", "-n1")
    assert "2 failed, 2 passed" in output
    assert "4 gradient checks in 4 tests ran at full strictness; 2 of them had asked for fast mode." in output
    assert "vacuous: test_it.py:20: the Jacobian is zero" in output


def test_unused_it_imports_no_torch_and_prints_nothing(tmp_path):
    test = "import sys\ndef test_it(): assert 'gradaudit.plugin' in sys.modules and 'torch' not in sys.modules"
    output = pytest_in(project(tmp_path, {"test_it.py": test}))
    assert "1 passed" in output and "gradaudit" not in output


def test_torch_still_sends_both_checkers_through_one_private_function():
    module = importlib.import_module("torch.autograd.gradcheck")
    before = dict(vars(module))
    x = torch.ones(101, dtype=torch.float64, requires_grad=True)
    with intercept(ours=False) as counts:
        torch.autograd.gradcheck(torch.sin, x, fast_mode=True)
        torch.autograd.gradgradcheck(torch.sin, x)
        with pytest.raises(GradcheckError) as failure:
            torch.autograd.gradcheck(lambda t: t + t.detach(), x, fast_mode=True)
    assert (counts.full, counts.fast, counts.zero) == (1, 2, 0)
    assert "slow mode" not in str(failure.value)
    assert vars(module).items() >= before.items()


@pytest.mark.parametrize("ours", [False, True])
def test_direct_calls_of_our_checker_are_counted_once(ours):
    x = torch.ones(2, dtype=torch.float64, requires_grad=True)
    with intercept(ours=ours) as counts:
        gradaudit.check_grads(torch.sin, (x,))
        torch.autograd.gradcheck(torch.sin, x, fast_mode=True)
    assert (counts.full, counts.fast) == (1, 1)


NOISY = """
    import itertools, time, torch

    def test_kink():
        x = torch.arange(4000, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(torch.relu, x, fast_mode=True)

    def test_long(monkeypatch):
        monkeypatch.setattr(time, "perf_counter", itertools.count(0, 5).__next__)
        assert torch.autograd.gradcheck(torch.sin, torch.rand(50, dtype=torch.float64, requires_grad=True))
"""


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_weak_passes_are_named_and_long_checks_say_so(tmp_path, workers):
    ran = run(sys.executable, "-m", "pytest", "--gradaudit", workers, cwd=project(tmp_path, {"test_it.py": NOISY}))
    assert "2 passed" in ran.stdout and "1 gradient check in 1 test ran at full strictness.\n" in ran.stdout
    assert "as fast mode:\n  test_it.py::test_kink: it meets a kink in input 0 at [0]; an error of up to " in ran.stdout
    assert "gradaudit: test_it.py::test_long: A gradient check has run for 15 s" in ran.stderr


def test_a_site_that_is_known_to_be_blind_gets_no_more_planted_faults():
    calls, known, counts = [], {}, []
    for _ in range(2):
        onlooker = Onlooker(lambda frames: (("test_it.py", 1), []), known)
        with intercept(ours=False, around=onlooker):
            x = torch.ones(2, dtype=torch.float64, requires_grad=True)
            torch.autograd.gradcheck(lambda t: calls.append(1) or t.sin(), x, rtol=1)
        counts.append(len(calls))
    assert counts[1] - counts[0] < counts[0]
    assert known["test_it.py", 1].findings == ("blind",)
