"""What a patch would do in other files, other CI jobs and on other machines."""

import sys

import pytest

from gradaudit.targets.imports import Overlay
from gradaudit.targets.project import Project
from gradaudit.targets.records import TargetSpec
from gradaudit.targets.suite.ci_jobs import commands
from gradaudit.targets.suite.selection import read_job
from gradaudit.targets.suite.sources import SuiteSources
from tests.databases import database, verdicts
from tests.helpers import git, gradaudit, notes, project, run, saved
from tests.test_scan_harm import BASE, KIT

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


def test_a_long_suite_gets_its_allowance_and_the_report_says_so(tmp_path):
    files = {f"test_{number}.py": "import time\ndef test_it(): time.sleep(25)" for number in range(5)}
    project(tmp_path, BASE | files | {"test_z.py": "from kit import *\n@slow\ndef test_it(): check()"})
    assert "3 files did not run" in gradaudit("scan", cwd=tmp_path).stdout
    assert "--rehearsal" in (tmp_path / "reports/gradaudit/report.md").read_text()
    assert "did not run with" not in gradaudit("scan", "--rehearsal", "10m", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        ("CACHE.get('wide') and os.abort()", "does not end: Aborted"),
        ("CACHE.get('wide') and time.sleep(999)", "does not end: test_b.py::test_later had not ended"),
        ("assert (HERE / 'settings').read_text() == 'mine'", "test_later fails"),
    ],
)
def test_a_crash_a_hang_or_a_changed_file_in_another_file_keeps_the_marker(tmp_path, harm, said):
    cause = "(HERE / 'settings').write_text('')" if "settings" in harm else "CACHE['wide'] = True"
    files = {
        "kit.py": KIT + "\n    CACHE = {}",
        "settings": "mine",
        "test_a.py": f"from kit import *\n@slow\ndef test_it():\n    {cause}\n    check()",
        "test_b.py": f"import os, time\nfrom kit import *\ndef test_later(): {harm}",
    }
    gradaudit("scan", cwd=project(tmp_path, BASE | files))
    assert said in notes(tmp_path)["test_it"]


def test_a_database_is_rehearsed_as_its_tests_run_it(tmp_path):
    source = database("""
        import warnings
        from gradaudit import make_tests

        def warns(x):
            warnings.warn("experimental")
            return x.sin()

        op_db = [
            OpInfo("sin", small, checks=["grad"], markers=[DecorateInfo("skip", "too slow")]),
            OpInfo("warns", small, op=warns, checks=["grad"], markers=[DecorateInfo("skip", "too slow")]),
        ]
        test_gradients = (lambda test: test)(make_tests(op_db))
    """)
    project(tmp_path, {"test_ops.py": source, "pytest.ini": "[pytest]\nfilterwarnings = error::UserWarning"})
    gradaudit("scan", "test_ops.py:op_db", "--ci-devices", "cpu", cwd=tmp_path)
    assert verdicts(saved(tmp_path)) == {"sin": "remove", "warns": "unproven"}
    assert "fails: UserWarning: experimental" in notes(tmp_path)["warns"]


JOBS = {
    "pytest.ini": "[pytest]\nmarkers =\n  slow\n  slow_gradcheck\npythonpath = .\ntestpaths = .",
    ".github/workflows/ci.yml": """
        pytest:
        - run: pytest $FOLDER -m "not slow"
        - run: pytest -m slow
        - run: pytest -m slow unit/test_backends.py --all-backends
    """,
    "tox.ini": """
        [testenv]
        deps =
            pytest
        commands = pytest --cov integration -m "not slow and not integration" -k "not odd" \\
            --ignore=unit/test_ignored.py {posargs:unit}
    """,
    "unit/test_backends.py": "from kit import *\n@slow\ndef test_with_an_option(): check()",
    "Makefile": "test:\n\tpytest",
    "conftest.py": """
        import pytest

        def pytest_addoption(parser):
            parser.addoption("--all-backends", action="store_true")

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
    for name in ("test_nightly_only", "test_in_an_ignored_file", "test_odd", "test_with_an_option"):
        assert "no CI job would run" in said[name]
    assert "would run in fast mode" in said["test_asks_for_slow_mode"]
    assert "leaves test_unit.TestSteps.model changed" in said["TestSteps.test_build"]


@pytest.mark.parametrize(
    ("step", "selected", "unread"),
    [
        ("run: pytest", "a", []),
        ("run: pytest --cov-append more", "b", []),
        ("run: pytest --cov more --html=out/r.html 2>&1 | tee $SUMMARY", "a", []),
        ("run: cd more && pytest", "b", []),
        ("run: pytest\n  working-directory: more", "b", []),
        ('run: pytest . --ignore-glob="*mor*"', "a", []),
        ("run: pytest . --deselect unit/test_a.py::test_a", "b", []),
        ('run: pytest . -k "${{ matrix.k }}" $MORE', "ab", ["$MORE", "${{ matrix.k }}"]),
    ],
)
def test_what_a_ci_command_selects(tmp_path, step, selected, unread):
    files = {"unit/test_a.py": "def test_a(): pass", "more/test_b.py": "def test_b(): pass"}
    project(tmp_path, files | {"pytest.ini": "[pytest]\ntestpaths = unit", ".github/workflows/ci.yml": f"- {step}"})
    found = []

    class Reader:
        def pytest_collection_finish(self, session):
            spec, config = TargetSpec(".", str(tmp_path)), session.config
            sources = SuiteSources(Project(tmp_path, tmp_path, Overlay({})), config, spec, lift=False)
            items = {item.name[-1]: item for item in session.items}
            found.extend(read_job(command, items, sources, config) for command in commands(tmp_path))

    options = ["--collect-only", "--import-mode=importlib", "-p", "no:cacheprovider"]
    pytest.main([str(tmp_path / "unit"), str(tmp_path / "more"), *options], plugins=[Reader()])
    assert [(job.cases, job.unread) for job in found] == [(set(selected), set(unread))]


TOGETHER = {
    "pytest.ini": "[pytest]\naddopts = -m 'not slow' --doctest-modules\nmarkers = slow\npythonpath = .",
    "documented.py": """
        import torch

        class Rough(torch.autograd.Function):
            '''
            >>> torch.autograd.gradcheck(Rough.apply, torch.ones(900).double().requires_grad_(), fast_mode=True)
            True
            '''
            forward = staticmethod(lambda ctx, x: x.clone())
            backward = staticmethod(lambda ctx, g: None if g is None else torch.cat([g[:-1], g[-1:] / 2]))
    """,
    "test_fast.py": "import torch\nFAST = dict([('fast_mode', True)])\n"
    + "".join(
        f"def test_{n}(): torch.autograd.gradcheck(torch.sin, torch.ones(2).double().requires_grad_(), **FAST)\n"
        for n in range(7)
    ),
    "test_example.py": """
        import torch
        from documented import Rough

        def test_it():
            x = torch.ones(900).double().requires_grad_()
            vars(torch.autograd)["grad" + "check"](Rough.apply, x, **dict([("fast_mode", True)]))
    """,
    "test_layer.py": """
        from kit import *

        @pytest.fixture(scope="module")
        def layer():
            return torch.nn.Linear(3, 2)

        @slow
        def test_converts(layer):
            layer.double()
            check()

        @slow
        def test_needs_torchs_words():
            with pytest.raises(RuntimeError, match="numerical:tensor"):
                torch.autograd.gradcheck(lambda x: x * x.detach(), torch.ones(2).double().requires_grad_())

        @pytest.mark.skip
        def test_floats(layer):
            layer(torch.ones(3))
            check()
    """,
}


def test_the_patches_are_green_together_and_the_switch_spares_what_it_did_not_foresee(tmp_path):
    gradaudit("scan", cwd=project(tmp_path, BASE | TOGETHER), status=1)
    assert "test_floats fails" in notes(tmp_path)["test_floats"]
    git("apply", "reports/gradaudit/unskip.patch", "reports/gradaudit/switch.patch", cwd=tmp_path)
    assert "--gradaudit-except=documented.py::documented.Rough" in (tmp_path / "pytest.ini").read_text()
    assert "11 passed, 1 skipped" in run(sys.executable, "-m", "pytest", cwd=tmp_path).stdout


HELPERS = {
    "pytest.ini": "[pytest]\npythonpath = tests",
    "tests/helpers.py": """
        import torch
        EXTRA = None

        def ones(): return torch.ones(2, dtype=torch.float64, requires_grad=True)

        def wrapped(check_grad):
            if check_grad:
                torch.autograd.gradcheck(torch.sin, ones())

        def pinned():
            torch.autograd.gradcheck(torch.sin, ones(), fast_mode=True)

        def branched(check_grad):
            if check_grad:
                torch.autograd.gradcheck(torch.sin, ones())
    """,
    "tests/wrappers.py": "from helpers import *\ndef outer(**options): wrapped(**options)\ndef far(): pinned()",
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
        from wrappers import far, outer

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

        def test_pinned(): far()

        if EXTRA:
            def test_undefined(): far()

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
    unproven = dict.fromkeys(["wrapped", "branched", "pinned"], "unproven")
    assert verdicts(saved(tmp_path)) == unproven | {"Base.check": "review"}, said
    assert "test_undefined at tests/test_here.py" in said["pinned"]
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
    "runs/first/notes.txt": "mine too",
    "test_config.py": """
        import os, shutil
        from kit import *

        @slow
        def test_dies_before_it_restores():
            (HERE / "local.cfg").write_text("for the test")
            shutil.rmtree(HERE / "runs", ignore_errors=True)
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
    assert (tmp_path / "reports/gradaudit/originals/runs/first/notes.txt").read_text() == "mine too"
    assert verdicts(saved(tmp_path))["the whole file"] == "remove" and not (tmp_path / "artifacts").exists()
