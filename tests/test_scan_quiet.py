"""Suites that weaken or leave out checks, with no marker that says why."""

import re
import shutil
import sys
from types import SimpleNamespace

import pytest

from tests.databases import verdicts
from tests.helpers import ROOT, git, gradaudit, project, run, saved

PATCHES = ("unskip", "review", "switch")


def scanned(folder, *options, status=0):
    stdout = gradaudit("scan", *options, cwd=folder, status=status).stdout
    return SimpleNamespace(folder=folder, stdout=stdout, results=saved(folder))


def findings(results):
    return {site["test"].partition("::")[2]: site["findings"] for site in results["sites"] if site["findings"]}


def patched(scan, *names):
    """Applies the patches, and gives what pytest then prints."""
    for name in names:
        git("apply", f"reports/gradaudit/{name}.patch", cwd=scan.folder)
    return run(sys.executable, "-m", "pytest", "-q", cwd=scan.folder).stdout


@pytest.fixture(scope="module")
def quiet(tmp_path_factory):
    return scanned(project(shutil.copytree(ROOT / "tests/data/quiet_suite", tmp_path_factory.mktemp("q") / "q"), {}))


def test_the_quiet_suite_gets_its_findings(quiet):
    assert findings(quiet.results) == {
        "test_large": ["blind"],
        "test_gated_by_parameter": ["never_ran"],
        "test_gated_by_environment": ["never_ran"],
        "test_skipped_without_a_reason": ["never_ran"],
        "test_skipped_for_another_reason": ["never_ran"],
        "test_left_out_by_tox": ["never_ran"],
        "test_saturated": ["vacuous"],
        "test_loose": ["blind"],
        "test_result_dropped": ["unheeded"],
    }
    small = quiet.results["sites"][0]
    assert (small["file"], small["line"], small["mode"], small["runs"]) == ("tests/test_quiet.py", 12, "fast", 1)
    assert "reaches: 4 of 5. `gradaudit cover`" in quiet.stdout
    assert "passes with atol=1e-05 in place of 0.01" in quiet.stdout


def test_the_quiet_suite_gets_its_verdicts(quiet):
    assert verdicts(quiet.results) == {
        "check": "review",
        "test_gated_by_parameter": "review",
        "test_gated_by_environment": "remove",
        "test_gated_in_a_loop": "review",
        "test_skipped_without_a_reason": "review",
        "test_skipped_for_another_reason": "ignored",
        "test_left_out_by_tox": "review",
    }
    assert re.search(r"check +2 +about \d+ s", quiet.stdout) and "gradaudit scan --budget 15s" in quiet.stdout


def test_its_patches_apply_alone_and_together_and_run_the_promised_checks(quiet):
    for name in PATCHES:
        git("apply", "--check", f"reports/gradaudit/{name}.patch", cwd=quiet.folder)
    output = patched(quiet, *reversed(PATCHES))
    assert "12 passed, 1 skipped" in output
    assert "12 gradient checks in 11 tests ran at full strictness; 1 of them had asked for fast mode." in output
    assert re.findall(r"(?m)^(\w+): tests/test_quiet", output) == ["unheeded", "vacuous", "blind", "never_ran"]
    text = (quiet.folder / "tests/test_quiet.py").read_text()
    assert "rnd(64, 256), fast_mode=True)" in text and "mark.grad" in text and "mark.big" not in text


NOISY = {
    "setup.cfg": "[tool:pytest]\naddopts = -ra\nmarkers =\n  online: uses the network\n  slow\n",
    ".github/workflows/ci.yml": "steps:\n  - run: |\n      pytest tests \\\n        -m 'not (online or slow)'\n",
    "lib/__init__.py": """
        import torch

        def assert_gradients(fn, x):
            assert torch.autograd.gradcheck(fn, x, fast_mode=True)
    """,
    "conftest.py": "",
    "tests/kit.py": """
        import torch

        FAST = True

        class Leaky(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            backward = staticmethod(lambda ctx, g: torch.cat([g[:-1], g[-1:] / 2]))

        def x(size=3):
            return torch.linspace(1, 2, size, dtype=torch.float64, requires_grad=True)

        class Base:
            @staticmethod
            def verify(fn, inputs, **options):
                assert type(options.setdefault("fast_mode", True)) is bool
                return torch.autograd.gradcheck(fn, inputs, **options)

        def maybe(fn, wanted):
            if not wanted:
                return
            torch.autograd.gradcheck(fn, x())
    """,
    "tests/test_it.py": """
        import contextlib, os, pytest, torch
        from kit import FAST, Base, Leaky, maybe, x
        from lib import assert_gradients
        from torch.autograd import gradcheck

        class TestLayers(Base):
            def test_a(self): self.verify(torch.sin, x())

            def test_b(self): self.verify(torch.cos, x())

            def test_c(self): self.verify(torch.tan, x() / 2)

            def test_d(self): self.verify(torch.tanh, x())

            def test_hidden_fault(self):
                self.verify(Leaky.apply, x(900))

            @pytest.mark.slow
            def test_held(self):
                self.verify(torch.exp, x())

            @pytest.mark.online
            def test_online(self):
                open("ran", "a").write("online")
                self.verify(torch.exp, x())

        def test_constant(): gradcheck(torch.sin, x(), fast_mode=FAST)

        def test_library(): assert_gradients(torch.sin, x())

        @pytest.mark.parametrize(("fn", "wanted"), [(torch.sin, True), (torch.cos, False)])
        def test_flag(fn, wanted): maybe(fn, wanted)

        def test_guard_with_a_cause():
            if os.environ.get("ALL"):  # crashes without the extension
                gradcheck(lambda t: open("ran", "a").write("guard") * t, x())

        def test_guard_around_more():
            if os.environ.get("ALL"):
                open("ran", "a").write("more")
                gradcheck(torch.sin, x())

        def test_guard_of_a_failure():
            if os.environ.get("ALL"):
                gradcheck(Leaky.apply, x())

        def test_swallowed():
            try:
                gradcheck(torch.sin, x())
            except RuntimeError as error:
                pytest.skip(str(error))

        def test_expects_a_failure():
            with pytest.raises(RuntimeError):
                gradcheck(Leaky.apply, x())

        def test_tries_again():
            try:
                gradcheck(torch.sin, x())
            except RuntimeError:
                gradcheck(torch.sin, x(), eps=1e-4)

        @pytest.mark.skipif(not os.environ.get("HAVE_IT"), reason="needs the extension")
        def test_elsewhere(): assert_gradients(Leaky.apply, x(900))

        def test_partly():
            gradcheck(torch.sin, x())
            os.environ.get("ALL") and gradcheck(torch.cos, x())

        def test_result_asserted():
            passed = gradcheck(torch.sin, x(), raise_exception=False)
            assert passed

        def test_an_empty_sample():
            for size in (0, 3):
                gradcheck(torch.sin, x(size))

        def test_counts_its_calls():
            calls = []
            gradcheck(lambda t: calls.append(1) or t.sin(), x(1), check_undefined_grad=False)
            assert len(calls) == 3

        def test_gradcheck_to_do():
            pass
            # # assert gradcheck(torch.sin, x())
    """,
    "ran": "",
}


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    return scanned(project(tmp_path_factory.mktemp("noisy"), NOISY), "--budget", "5s", status=1)


def test_verdicts_on_defaults_guards_and_marks(noisy):
    assert verdicts(noisy.results) == {
        "Base.verify": "review",
        "TestLayers.test_hidden_fault": "broken",
        "TestLayers.test_held": "remove",
        "TestLayers.test_online": "ignored",
        "test_constant": "review",
        "test_library": "unproven",
        "maybe": "review",
        "test_guard_with_a_cause": "ignored",
        "test_guard_of_a_failure": "keep",
    }
    assert not (noisy.folder / "ran").read_text()
    assert "its cases fit, but: fast mode is set outside the tests" in noisy.stdout
    assert "the check is commented out" in noisy.stdout and "nothing changed" not in noisy.stdout


def test_findings_beside_their_look_alikes(noisy):
    found = findings(noisy.results)
    assert found.pop("test_swallowed") == ["unheeded"]
    assert found.pop("test_partly") == found.pop("test_elsewhere") == ["never_ran"]
    assert set(found) == {"TestLayers::test_held", "TestLayers::test_online", "test_flag"} | {
        f"test_guard_{name}" for name in ("with_a_cause", "around_more", "of_a_failure")
    }


def test_the_patches_leave_the_suite_green_and_the_library_alone(noisy):
    library = (noisy.folder / "lib/__init__.py").read_text()
    assert re.search(r"\n\d+ passed, 1 skipped in", patched(noisy, *PATCHES))
    text = (noisy.folder / "tests/test_it.py").read_text()
    assert "self.verify(Leaky.apply, x(900), fast_mode=True)" in text
    assert (
        "--gradaudit-except=tests/test_it.py::TestLayers::test_hidden_fault" in (noisy.folder / "setup.cfg").read_text()
    )
    assert "test_elsewhere" in (noisy.folder / "setup.cfg").read_text()
    assert (noisy.folder / "lib/__init__.py").read_text() == library


def test_a_suite_without_tests_says_why(tmp_path):
    project(tmp_path, {"pyproject.toml": "", "checks.py": "def verify(): pass"})
    assert "No file is named test_*.py or *_test.py" in gradaudit("list", cwd=tmp_path, status=2).stderr
