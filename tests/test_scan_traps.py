"""Markers that look removable, and are not."""

import sys

import pytest

from tests.databases import database, verdicts
from tests.helpers import ROOT, git, gradaudit, project, run, saved

KIT = """
    import time, pytest, torch

    slow = pytest.mark.skip(reason="too slow")

    def x(size=2):
        return torch.ones(size, dtype=torch.float64, requires_grad=True)

    def check(size=2, seconds=0):
        assert torch.autograd.gradcheck(lambda t: time.sleep(seconds) or t.sin(), x(size))
"""
SUITE = {
    "pytest.ini": "[pytest]\npythonpath = tests tests/unit\nfilterwarnings = error::pytest.PytestWarning",
    "tests/kit.py": KIT,
    "tests/lazy.py": "",
    "runs": "",
    "errors": "",
    "tests/unit/test_adjacent.py": """
        import pytest
        from kit import check

        @pytest.mark.parametrize("sizes", [
            pytest.param((2, 0), id="near", marks=pytest.mark.skip(reason="too slow")),
            pytest.param((5000, 0.005), id="far", marks=pytest.mark.skip(reason="too slow")),
        ])
        def test_pair(sizes): check(*sizes)
    """,
    "tests/conftest.py": """
        import pytest

        @pytest.fixture(params=[pytest.param(2, marks=pytest.mark.skip(reason="too slow"))])
        def size(request):
            return request.param
    """,
    "tests/base.py": """
        from kit import check, slow

        class Base:
            @slow
            def test_base(self): check()
    """,
    "tests/other/test_uncollected.py": "from base import slow\nfrom test_starred import *\ndef test_big(size): pass",
    "tests/unit/test_starred.py": "from kit import check, slow\n@slow\ndef test_starred(): check()",
    "tests/unit/test_traps.py": """
        import functools, os, pathlib, time
        import pytest, torch
        from base import Base
        from kit import check, slow, x

        class TestChild(Base): pass

        def test_fixture(size): check(size)

        def test_unreached():
            check()
            if os.environ.get("ONLY_IN_CI"):
                torch.autograd.gradcheck(torch.sin, x(9999), fast_mode=True)  # too slow

        class TestAliased:
            def test_pinned(self, n=2):
                torch.autograd.gradcheck(torch.sin, x(n), fast_mode=True)  # too slow

            test_large = functools.partialmethod(test_pinned, n=9999)

        @slow
        def test_flaky():
            check()
            with open("runs", "a") as file:
                file.write(".")
            assert os.path.getsize("runs") % 2

        @slow
        def test_runs_once_per_process(seen=[]):
            check()
            if seen:
                raise KeyError("already registered")
            seen.append(1)

        @slow
        @pytest.mark.timeout(0.01)
        def test_own_timeout(): check(seconds=0.01)

        @slow
        def test_errors_once():
            check()
            with open("errors", "a") as file:
                file.write(".")
            if os.path.getsize("errors") == 2:
                raise ArithmeticError

        @slow
        def test_leaves_a_setting():
            torch.set_default_dtype(torch.float64)
            check()

        @pytest.mark.skipif(os.environ.get("IN_ANOTHER_JOB") == "1", reason="too slow")
        def test_skips_elsewhere(): check()

        @pytest.mark.skipif(os.environ.get("IN_ANOTHER_JOB") != "1", reason="too slow")
        def test_skips_here(): check()

        @pytest.mark.skipif("not config.getoption('--runslow', False)", reason="too slow")
        def test_string(): check()

        @pytest.mark.skipif("config.getoption('--runslow', False)", reason="too slow")
        def test_false_string(): check()

        def test_gate():
            if not os.environ.get("RUN_SLOW"):
                pytest.skip("too slow")
            check()

        def test_open_gate():
            if os.environ.get("SKIP_SLOW"):
                pytest.skip("too slow")
            check()

        @slow
        def test_confesses():
            "Fails now and then on CI."
            check()

        @slow
        class TestPartly:
            def test_small(self): check()

            if os.environ.get("HAS_EXTENSION"):
                def test_shared(self): check(9999)

        class Shared:
            @slow
            def test_shared(self): check()

        class TestAlways(Shared): pass

        if os.environ.get("HAS_EXTENSION"):
            class TestSometimes(Shared): pass

        class Optional:
            @slow
            def test_optional(self): check()

        class TestPresent(Optional): pass

        class TestAbsent(Optional):
            if not os.environ.get("HAS_EXTENSION"):
                pytestmark = pytest.mark.skip(reason="needs the extension")

        @slow
        def test_lazy():
            import lazy
            check()

        @pytest.mark.skip(reason="too slow")
        def test_main(): check()

        if __name__ == "__main__":
            test_main()

        @pytest.mark.skip(reason="too slow")
        def test_message():
            with pytest.raises(RuntimeError, match="slow mode"):
                torch.autograd.gradcheck(lambda t: t + t.detach(), x(), **{"fast" + "_mode": True})
    """,
    "tests/unit/test_both.py": """
        import pytest
        import unittest
        from kit import check

        @pytest.mark.skip(reason="too slow")
        def test_quick(): check()

        @unittest.skip("too slow")
        def test_switched(): check(5000, 0.005)
    """,
}


@pytest.fixture(scope="module")
def scanned(tmp_path_factory):
    folder = project(tmp_path_factory.mktemp("traps"), SUITE)
    gradaudit("scan", "tests/unit", "--budget", "10s", cwd=folder, status=1)
    return folder


def test_verdicts_in_a_suite(scanned):
    assert verdicts(saved(scanned)) == {
        "Base.test_base": "remove",
        "test_fixture[2]": "unproven",
        "test_starred": "unproven",
        "test_unreached": "unproven",
        "TestAliased.test_pinned": "unproven",
        "test_flaky": "unproven",
        "test_runs_once_per_process": "remove",
        "test_own_timeout": "broken",
        "test_message": "remove",
        "test_errors_once": "unproven",
        "test_leaves_a_setting": "unproven",
        "test_skips_elsewhere": "unproven",
        "test_skips_here": "remove",
        "test_string": "remove",
        "test_false_string": "unproven",
        "test_main": "remove",
        "test_gate": "remove",
        "test_open_gate": "ignored",
        "test_confesses": "ignored",
        "TestPartly": "unproven",
        "Shared.test_shared": "unproven",
        "Optional.test_optional": "unproven",
        "TestAbsent": "ignored",
        "test_lazy": "remove",
        "test_pair[near]": "remove",
        "test_pair[far]": "switch",
        "test_quick": "remove",
        "test_switched": "switch",
    }


def test_a_file_that_only_a_test_body_imports_is_watched_too(scanned):
    (scanned / "tests/lazy.py").write_text("changed = True")
    done = gradaudit("report", "reports/gradaudit/results.json", "--apply", "--out", "again", cwd=scanned, status=2)
    (scanned / "tests/lazy.py").write_text("")
    assert "have changed" in done.stderr


def test_files_of_the_user_in_the_output_folder_are_set_aside(tmp_path):
    project(tmp_path, {"report.md": "mine", "chart.png": "mine too"})
    gradaudit("report", ROOT / "tests/data/results-format-1.json", "--out", ".", cwd=tmp_path, status=1)
    assert sorted(file.read_text() for file in tmp_path.glob("earlier/*")) == ["mine", "mine too"]


def test_no_switch_patch_where_its_mark_would_do_nothing(tmp_path):
    tests = """
        import time, torch, unittest

        class Test(unittest.TestCase):
            @unittest.skip("too slow")
            def test_it(self):
                x = torch.ones(5000, dtype=torch.float64, requires_grad=True)
                torch.autograd.gradcheck(lambda t: time.sleep(0.005) or t.sin(), x)
    """
    gradaudit("scan", ".", "--budget", "10s", cwd=project(tmp_path, {"test_it.py": tests}))
    assert verdicts(saved(tmp_path)) == {"Test.test_it": "switch"}
    assert not (tmp_path / "reports/gradaudit/switch.patch").exists()


@pytest.mark.parametrize(("engine", "switches"), [("torch", False), ("both", True)])
def test_no_switch_patch_unless_our_checker_is_asked_for(tmp_path, engine, switches):
    library = "import torch\ndef check(f, x): return torch.autograd.gradcheck(f, x, fast_mode=True)"
    tests = """
        import pytest, torch, library

        def test_it():
            assert library.check(torch.sin, torch.ones(2, dtype=torch.float64, requires_grad=True))
    """
    project(tmp_path, {"library/__init__.py": library, "tests/test_it.py": tests})
    gradaudit("scan", "tests", "--engine", engine, cwd=tmp_path)
    assert (tmp_path / "reports/gradaudit/switch.patch").exists() is switches


def test_both_patches_together_leave_every_needed_import(scanned):
    for name in ("switch", "unskip"):
        git("apply", f"reports/gradaudit/{name}.patch", cwd=scanned)
    done = run(sys.executable, "-m", "pytest", "-q", "tests/unit/test_both.py", "tests/other", cwd=scanned)
    assert "2 passed, 2 skipped" in done.stdout


@pytest.mark.parametrize("engine", ["torch", "gradaudit"])
def test_a_failure_before_a_slow_teardown_is_not_taken_for_slowness(tmp_path, engine):
    tests = """
        import time, unittest, pytest, torch
        from kit import slow, x

        @pytest.fixture
        def lingers():
            yield
            time.sleep(600)

        def wrong(**options):
            return torch.autograd.gradcheck(lambda t: t + t.detach(), x(), **options)

        @slow
        def test_raises(lingers): wrong()

        @slow
        def test_asserts(lingers): assert wrong(raise_exception=False)

        class TestUnit(unittest.TestCase):
            def tearDown(self): time.sleep(600)

            @slow
            def test_asserts(self): self.assertTrue(wrong(raise_exception=False))

        @slow
        def test_fails_when_interrupted():
            try:
                time.sleep(600)
                wrong()
            except BaseException:
                assert False
    """
    project(tmp_path, {"kit.py": KIT, "test_it.py": tests})
    gradaudit("scan", ".", "--engine", engine, cwd=tmp_path, status=1)
    found = {case["op"].partition("::")[2]: (case["outcome"], case["cause"]) for case in saved(tmp_path)["cases"]}
    assert found == {
        "test_raises": ("fail", "wrong_gradient"),
        "test_asserts": ("fail", None),
        # Before 3.11, unittest keeps a failure to itself until after tearDown.
        "TestUnit::test_asserts": ("fail" if sys.version_info >= (3, 11) else "timeout", None),
        "test_fails_when_interrupted": ("timeout", None),
    }


def test_tests_stay_apart_when_the_suite_starts_a_thread(tmp_path):
    tests = """
        import threading, time
        from kit import check, slow

        threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        leaked = []

        @slow
        def test_leaks():
            check()
            leaked.append(1)

        @slow
        def test_needs_the_leak():
            check()
            assert leaked
    """
    project(tmp_path, {"kit.py": KIT, "test_it.py": tests})
    gradaudit("scan", ".", "--jobs", "1", "--budget", "10s", cwd=tmp_path, status=1)
    assert verdicts(saved(tmp_path)) == {"test_leaks": "remove", "test_needs_the_leak": "broken"}


def test_the_allocators_thread_costs_no_collection_and_apply_leaves_another_checkout_alone(tmp_path, tmp_path_factory):
    tests = """
        import pathlib, threading, time
        from kit import check, slow

        thread = threading.Thread(target=time.sleep, args=[600], daemon=True)
        thread.start()
        pathlib.Path(f"/proc/self/task/{thread.native_id}/comm").write_text("jemalloc_bg_thd")
        with open("collections", "a") as file:
            file.write(".")

        @slow
        class TestMany:
            test_a = test_b = test_c = test_d = test_e = lambda self: check()
    """
    gradaudit("scan", ".", "--budget", "10s", cwd=project(tmp_path, {"kit.py": KIT, "test_it.py": tests}))
    assert verdicts(saved(tmp_path)) == {"TestMany": "remove"}
    assert (tmp_path / "collections").read_text() == "..."  # to measure, and before and after the patch
    results, elsewhere = tmp_path / "reports/gradaudit/results.json", tmp_path_factory.mktemp("elsewhere")
    assert "Run --apply there" in gradaudit("report", results, "--apply", cwd=elsewhere, status=2).stderr


def test_verdicts_in_a_database(tmp_path):
    source = database("""
        LISTED = [DecorateInfo("skip", "too slow")]
        INNER = [DecorateInfo("skip", "too slow")]
        OUTER = [*INNER]
        SOMETIMES = DecorateInfo("skip", "too slow")
        CHOSEN = DecorateInfo("skip", "too slow")
        ABSENT = [] if os.environ.get("HAS_EXTENSION") else [DecorateInfo("skip", "no extension", checks=["grad"])]
        TWIN = DecorateInfo("skip", "too slow")

        def made():
            return [DecorateInfo("skip", "too slow")]

        big_db = [OpInfo("exp", large, markers=[TWIN])]
        op_db = [
            OpInfo("sin", small, markers=LISTED),
            OpInfo("cos", small, markers=made()),
            OpInfo("tan", small, markers=INNER),
            OpInfo("exp", small, markers=[TWIN]),
            OpInfo("tanh", small, markers=[DecorateInfo("skip", "too slow")]),
            OpInfo("asinh", small, markers=[CHOSEN]),
            OpInfo("erf", large, markers=[CHOSEN] if os.environ.get("HAS_EXTENSION") else []),
            *[OpInfo(n, small, markers=[DecorateInfo("skip", "too slow")]) for n in ("neg", "x") if hasattr(torch, n)],
            OpInfo("sinh", small, markers=[SOMETIMES]),
            OpInfo("cosh", small, markers=[DecorateInfo("skip", "too slow"), *ABSENT]),
        ]
        if os.environ.get("HAS_EXTENSION"):
            op_db.append(OpInfo("atan", large, markers=[SOMETIMES]))
    """)
    project(tmp_path, {"db.py": source, "big.py": "from db import LISTED, OUTER, made, op_db"})
    gradaudit("scan", "db.py:op_db", "--ci-devices", "cpu", "--budget", "10s", cwd=tmp_path)
    unproven = dict.fromkeys(["sin", "cos", "tan", "exp", "sinh", "asinh", "neg"], "unproven")
    assert verdicts(saved(tmp_path)) == unproven | {"tanh": "remove", "cosh": "narrow"}
