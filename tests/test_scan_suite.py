"""Scans of pytest suites, through the real command line."""

import os
import re
import shutil
import sys
from types import SimpleNamespace

import pytest

from tests.databases import verdicts
from tests.helpers import ROOT, git, gradaudit, project, run, saved

SAMPLE_VERDICTS = {
    "remove": [
        "test_marked",
        "test_through_a_wrapper",
        "test_skipped_in_body",
        "test_reason_in_comment",
        "test_weakened",
        "TestMarkedTwice",
        "TestMarkedTwice.test_gradient",
        "TestWithUnittest.test_second_order",
    ],
    "narrow": ["test_uneven"],
    "switch": ["test_large", "Common.test_gradient"],
    "keep": ["test_slow_for_other_reasons"],
    "broken": [
        "test_weakened_hides_a_fault",
        "test_wrong_gradient",
        "test_rotten",
        "test_crashes",
        "TestWithUnittest.test_subtests",
    ],
    "unproven": ["test_on_gpu"],
    "ignored": ["test_not_about_time", "test_not_about_gradients"],
}


def passing(folder, *options):
    """The tests that plain pytest runs, all of which must pass."""
    done = run(sys.executable, "-m", "pytest", "-rp", "--continue-on-collection-errors", *options, cwd=folder)
    assert " failed" not in done.stdout.splitlines()[-1], done.stdout
    return {line.partition("::")[2] for line in done.stdout.splitlines() if line.startswith("PASSED")}


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = shutil.copytree(ROOT / "tests/data/suite", tmp_path_factory.mktemp("sample") / "suite")
    gradaudit("scan", ".", "--budget", "2s", cwd=project(folder, {}), status=1)
    return folder


def test_the_sample_suite_gets_its_verdicts(sample):
    results = saved(sample)
    assert verdicts(results) == {name: verdict for verdict, names in SAMPLE_VERDICTS.items() for name in names}
    assert not [case for case in results["cases"] if "not_about" in case["id"] and case["outcome"] != "not_run"]


def test_after_the_patches_pytest_runs_exactly_the_promised_tests(sample):
    unchanged = {"test_never_held_back", "test_weakened", "test_weakened_hides_a_fault"}
    revived = {"test_marked", "test_through_a_wrapper", "test_skipped_in_body", "test_reason_in_comment"}
    revived |= {
        "test_uneven[2]",
        "test_uneven[4]",
        "TestMarkedTwice::test_gradient",
        "TestWithUnittest::test_second_order",
    }
    git("apply", "reports/gradaudit/unskip.patch", cwd=sample)
    assert passing(sample) == unchanged | revived
    text = (sample / "tests/test_layers.py").read_text()
    assert "needs minutes" not in text and "win32" in text
    assert text.count("fast_mode=True") == text.count("takes too long") == 1
    git("apply", "reports/gradaudit/switch.patch", cwd=sample)
    assert passing(sample) == unchanged | revived | {"test_large", "TestSmall::test_gradient", "TestBig::test_gradient"}


ZOO = {
    "pytest.ini": """
        [pytest]
        addopts = -m "not nightly" --strict-markers -x -n 2
        timeout = 500
        markers =
            nightly: tests that take minutes
            large: big inputs
    """,
    "tests/kit.py": """
        import os, time, unittest
        import pytest, torch
        from torch.autograd import gradcheck as verify

        later = pytest.mark.skip(reason="takes ages")
        opt_in = unittest.skipUnless(os.environ.get("RUN_SLOW"), "opt in")

        def check(fn=torch.sin, seconds=0):
            time.sleep(seconds)
            assert verify(fn, torch.randn(2, dtype=torch.float64, requires_grad=True))

        def wrapper():
            # too slow otherwise
            verify(torch.sin, torch.randn(2, dtype=torch.float64, requires_grad=True), fast_mode=True)

        class Base:
            @later
            def test_inherited(self):
                self.helper()

            def helper(self):
                check()

        class Shared:
            @later
            def test_shared(self):
                check()
    """,
    "tests/test_unparsable.py": "from kit import Shared\nclass TestFar(Shared)\n",
    "tests/test_whole_file.py": """
        import pytest
        from kit import check

        pytestmark = pytest.mark.nightly

        def test_in_file():
            check()

        def test_slow_in_file():
            check(seconds=600)
    """,
    "tests/test_zoo.py": """
        import time, unittest
        import kit, pytest, torch
        from kit import Base, Shared, check, later, opt_in

        @pytest.fixture
        def checked():
            check()

        @pytest.fixture
        def costly():
            time.sleep(600)

        class TestChild(Base): pass
        class TestNear(Shared): pass

        @later
        def test_in_a_fixture(checked): pass

        @later
        def test_costly_fixture(costly): check()

        @opt_in
        def test_switch(): kit.check()

        @pytest.mark.large
        def test_configured(): check()

        @pytest.mark.parametrize("name", ["a|b", pytest.param("`<b>[red]x[/red]</b>|", marks=later)])
        def test_ids(name): check()

        @later
        def test_zero(): check(lambda x: x * 0)

        @later
        def test_never_checks():
            if False: check()

        @later
        def test_downloads():
            open("downloaded", "w")

        @later
        @pytest.mark.parametrize("n", [1, 2])
        def test_deselected(n): check()

        def test_wrapped(): kit.wrapper()

        @later
        class TestClass:
            def test_gradient(self): check()
            def test_training(self): time.sleep(600)
            @pytest.mark.skip(reason="broken")
            def test_stays_off(self): assert False

        class TestCalled(unittest.TestCase):
            @unittest.skip("too slow")
            def test_called(self): check()
            def test_caller(self): self.test_called()
    """,
}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    folder = project(tmp_path_factory.mktemp("zoo"), ZOO)
    options = ["--budget", "1.5s", "--engine", "torch", "--slow-mark", "large", "--apply"]
    done = gradaudit("scan", "tests", *options, "--", "--deselect", "tests/test_zoo.py::test_deselected[2]", cwd=folder)
    report = (folder / "reports/gradaudit/report.md").read_text()
    return SimpleNamespace(folder=folder, stdout=done.stdout, report=report, results=saved(folder))


def test_every_form_of_marker(zoo):
    assert verdicts(zoo.results) == {
        "wrapper": "review",
        "Base.test_inherited": "remove",
        "Shared.test_shared": "unproven",
        "the whole file": "narrow",
        "test_in_a_fixture": "remove",
        "test_costly_fixture": "keep",
        "test_switch": "remove",
        "test_configured": "remove",
        "test_ids[`<b>[red]x[/red]</b>|]": "remove",
        "test_zero": "remove",
        "test_never_checks": "ignored",
        "test_downloads": "ignored",
        "test_deselected": "narrow",
        "TestClass": "narrow",
        "TestCalled.test_called": "unproven",
    }
    assert not (zoo.folder / "downloaded").exists()


def test_after_apply_pytest_runs_exactly_the_promised_tests(zoo):
    assert passing(zoo.folder, "--maxfail=0", "-n0") == {
        *("test_ids[a|b]", "test_wrapped", "test_configured"),
        *("TestChild::test_inherited", "test_in_file", "test_in_a_fixture", "test_switch", "test_zero"),
        *("test_ids[`<b>[red]x[/red]</b>|]", "test_deselected[1]", "TestClass::test_gradient"),
    }


def test_what_the_report_points_out(zoo):
    assert re.search(r"test_zero \| the Jacobian was all zero", zoo.report)
    assert re.search(r"test_never_checks \| no gradient check ran", zoo.report)
    assert "tests/test_unparsable.py: SyntaxError" in zoo.report
    assert "Could not collect tests/test_unparsable.py" in zoo.stdout
    assert "`` test_ids[`<b>[red]x[/red]</b>\\|] ``" in zoo.report
    assert "test_ids[`<b>[red]x[/red]</b>|]" in zoo.stdout


DEVICES = """
    import pytest, torch

    @pytest.mark.skip(reason="slow")
    @pytest.mark.parametrize("device", ["cpu", "cuda"])
    def test_it(device):
        if device == "cuda" and not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        assert torch.autograd.gradcheck(torch.sin, torch.ones(2, dtype=torch.float64, device=device, requires_grad=True))
"""


def test_naming_cuda_as_a_ci_device_asks_for_its_evidence(tmp_path):
    done = gradaudit("scan", ".", "--ci-devices", "cpu,cuda", cwd=project(tmp_path, {"test_it.py": DEVICES}))
    assert verdicts(saved(tmp_path)) == {"test_it": "unproven"}
    assert "needs a CUDA GPU" in done.stdout


@pytest.mark.cuda
def test_a_gpu_proves_the_test_that_needs_one(tmp_path):
    gradaudit("scan", ".", "--budget", "20s", cwd=project(tmp_path, {"test_it.py": DEVICES}), env=os.environ)
    assert verdicts(saved(tmp_path)) == {"test_it": "remove"}


WEAK = """
    import pytest, torch, gradaudit

    @pytest.mark.skip(reason="slow")
    def test_it():
        x = torch.arange(4000, dtype=torch.float64, requires_grad=True)
        assert gradaudit.gradcheck(torch.relu, x, fast_mode=True)
"""


def test_a_weak_pass_proves_nothing(tmp_path):
    gradaudit("scan", ".", cwd=project(tmp_path, {"test_it.py": WEAK}))
    assert [marker["verdict"] for marker in saved(tmp_path)["markers"]] == ["unproven", "keep"]
    assert "passes only as strictly as fast mode" in (tmp_path / "reports/gradaudit/report.md").read_text()
