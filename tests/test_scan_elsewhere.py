"""What a patch would do in other files, other CI jobs and on other machines."""

import sys

from tests.databases import verdicts
from tests.helpers import git, gradaudit, notes, project, run, saved
from tests.test_scan_harm import BASE

OTHER_FILES = {
    "library.py": """
        import torch
        EPS, _EYES = 1e-6, {}

        def smooth(x):
            return x @ _EYES.setdefault(len(x), torch.eye(len(x), dtype=x.dtype))
    """,
    "test_a.py": "import library\ndef test_eps(): assert library.EPS\ndef test_failed_before(): assert False",
    "test_b.py": """
        import pytest, library
        from kit import check

        pytest.skip("too slow", allow_module_level=True)
        library.EPS = 0.0

        def test_it(): check()
    """,
    "test_c.py": """
        import torch, library
        from kit import check, slow

        @slow
        def test_innocent(): check()

        @slow
        def test_fills_a_cache():
            torch.autograd.gradcheck(library.smooth, torch.ones(4, dtype=torch.float64, requires_grad=True))
    """,
    "test_d.py": "import torch, library\ndef test_floats(): library.smooth(torch.ones(4))",
    "test_e.py": "import torch\ndef test_predict(): torch.set_grad_enabled(False)",
    "test_f.py": "from kit import check, slow\n@slow\ndef test_after_a_leak(): check()",
}


def test_the_whole_suite_is_rehearsed(tmp_path):
    done = gradaudit("scan", cwd=project(tmp_path, BASE | OTHER_FILES))
    said = notes(tmp_path)
    assert [name for name, verdict in verdicts(saved(tmp_path)).items() if verdict == "remove"] == ["test_innocent"]
    assert "test_a.py::test_eps fails" in said["the whole file"]
    assert "test_d.py::test_floats fails" in said["test_fills_a_cache"]
    assert "test_f.py::test_after_a_leak fails" in said["test_after_a_leak"]
    assert "--rehearsal" not in done.stdout


def test_a_long_suite_is_given_up_early_and_the_report_says_so(tmp_path):
    long = "import time\ndef test_it():\n    print(__name__, file=open('log', 'a'), flush=True)\n    time.sleep(10)"
    files = {f"test_{number:02}.py": long for number in range(40)}
    project(tmp_path, BASE | files | {"log": "", "test_z.py": "from kit import *\n@slow\ndef test_it(): check()"})
    assert "39 other files did not run" in gradaudit("scan", cwd=tmp_path).stdout
    assert (tmp_path / "log").read_text().split() == ["test_00", "test_01"]
    assert "--rehearsal" in (tmp_path / "reports/gradaudit/report.md").read_text()
    assert "did not run with" not in gradaudit("scan", "--rehearsal", "10m", cwd=tmp_path).stdout


JOBS = {
    "pytest.ini": "[pytest]\nmarkers =\n  slow\n  slow_gradcheck\npythonpath = .",
    ".github/workflows/ci.yml": """
        - run: pytest unit --cov integration -m "not slow" -k "not odd" --ignore=unit/test_ignored.py
        - run: pytest -m slow
    """,
    "Makefile": "test:\n\tpytest",
    "conftest.py": """
        import pytest

        @pytest.fixture
        def fast(request):
            return not request.node.get_closest_marker("slow_gradcheck")
    """,
    "integration/test_model.py": "from kit import *\n@slow\ndef test_nightly_only(): check()",
    "unit/test_ignored.py": "from kit import *\n@slow\ndef test_in_an_ignored_file(): check()",
    "unit/test_unit.py": """
        from kit import *

        @slow
        def test_moves_over(): check()

        @slow
        def test_odd(): check()

        @pytest.mark.slow_gradcheck
        def test_asks_for_slow_mode(fast):
            options = dict([("fast_mode", fast)])
            torch.autograd.gradcheck(torch.sin, torch.ones(2, dtype=torch.float64, requires_grad=True), **options)

        class TestSteps:
            @slow
            def test_build(self):
                type(self).model = check()

            @slow
            def test_train(self): self.model
    """,
}


def test_a_freed_test_keeps_a_job_its_strictness_and_its_sequel(tmp_path):
    gradaudit("scan", cwd=project(tmp_path, BASE | JOBS))
    said = notes(tmp_path)
    assert [name for name, verdict in verdicts(saved(tmp_path)).items() if verdict == "remove"] == ["test_moves_over"]
    for name in ("test_nightly_only", "test_in_an_ignored_file", "test_odd"):
        assert "no CI job would run" in said[name]
    assert "would run in fast mode" in said["test_asks_for_slow_mode"]
    assert "leaves test_unit.TestSteps.model changed" in said["TestSteps.test_build"]


HELPERS = {
    "pytest.ini": "[pytest]\npythonpath = tests",
    "tests/helpers.py": """
        import torch
        EXTRA = None

        def ones(): return torch.ones(2, dtype=torch.float64, requires_grad=True)

        def wrapped(check_grad):
            if check_grad:
                torch.autograd.gradcheck(torch.sin, ones())

        def branched(check_grad):
            if check_grad:
                torch.autograd.gradcheck(torch.sin, ones())
    """,
    "tests/wrappers.py": "from helpers import wrapped\ndef outer(**options): wrapped(**options)",
    "tests/base.py": """
        import torch
        from helpers import ones

        class Base:
            def check(self, x, fast_mode=True):
                torch.autograd.gradcheck(torch.sin, x, fast_mode=fast_mode)

        class Contract(Base):
            def test_inherited(self): self.check(ones())
    """,
    "tests/test_extra.py": """
        import pytest
        from base import Contract
        from wrappers import outer

        pytest.importorskip("extra_kernels")
        class TestExtra(Contract): pass
        def test_half(): outer(check_grad=False)
    """,
    "tests/test_here.py": """
        import os, torch
        from base import Base, Contract
        from helpers import EXTRA, branched, ones
        from wrappers import outer

        def test_wrapped(): outer(check_grad=False)

        def test_branched():
            branched(check_grad=False)
            if not EXTRA:
                return
            assert EXTRA.is_ready
            branched(check_grad=False)

        def test_jumps():
            for size in (2, 4096):
                if os.environ.get("GRADCHECK"):
                    if size > 100:
                        continue
                    torch.autograd.gradcheck(torch.sin, ones())
                assert size

        class TestHere(Contract):
            def test_branch(self):
                self.check(ones())
                if EXTRA:
                    assert EXTRA.is_ready
                    self.check(EXTRA.large)
    """
    + "".join(f"\n            def test_{number}(self): self.check(ones())" for number in range(5)),
}


def test_a_helper_stays_as_it_is_for_calls_that_did_not_run_here(tmp_path):
    gradaudit("scan", cwd=project(tmp_path, HELPERS))
    said = notes(tmp_path)
    assert verdicts(saved(tmp_path)) == {"wrapped": "unproven", "branched": "unproven", "Base.check": "review"}, said
    assert "tests/test_extra.py may use it too" in said["wrapped"]
    assert "the call at tests/test_here.py:13 did not run here" in said["branched"]
    git("apply", "reports/gradaudit/review.patch", "reports/gradaudit/switch.patch", cwd=tmp_path)
    assert "self.check(ones(), fast_mode=True)" in (tmp_path / "tests/base.py").read_text()
    assert "self.check(EXTRA.large, fast_mode=True)" in (tmp_path / "tests/test_here.py").read_text()
    assert "--gradaudit-except=tests/test_extra.py" in (tmp_path / "pytest.ini").read_text()
    (tmp_path / "tests/extra_kernels.py").touch()
    assert "0 gradient checks" in run(sys.executable, "-m", "pytest", "tests/test_extra.py", cwd=tmp_path).stdout


FILES = {
    "local.cfg": "mine",
    "test_config.py": """
        import os
        from kit import *

        @slow
        def test_dies_before_it_restores():
            (HERE / "local.cfg").write_text("for the test")
            check()
            os._exit(1)
    """,
    "test_import.py": """
        from kit import *

        pytest.skip("too slow", allow_module_level=True)
        (HERE / "artifacts").mkdir(exist_ok=True)
        torch.save(torch.ones(1), HERE / "artifacts/x.pt")

        def test_loads():
            torch.load(HERE / "artifacts/x.pt")
            check()
    """,
}


def test_what_a_case_overwrites_is_kept_and_what_an_import_makes_is_removed(tmp_path):
    gradaudit("scan", cwd=project(tmp_path, BASE | FILES), status=1)
    assert (tmp_path / "reports/gradaudit/originals/local.cfg").read_text() == "mine"
    assert verdicts(saved(tmp_path))["the whole file"] == "remove" and not (tmp_path / "artifacts").exists()
