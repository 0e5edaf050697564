"""A scan leaves the checkout as it was, and its patch keeps the suite green."""

import fcntl
import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from tests.databases import verdicts
from tests.helpers import git, gradaudit, notes, project, run, saved

KIT = """
    import pathlib, pytest, torch

    slow = pytest.mark.slow
    HERE = pathlib.Path(__file__).parent
    CONFIG = {"precise": False}
    LAZY = torch.nn.LazyLinear(2)

    def check():
        assert torch.autograd.gradcheck(torch.sin, torch.ones(2, dtype=torch.float64, requires_grad=True))
"""
BASE = {"pytest.ini": "[pytest]\naddopts = -m 'not slow'\nmarkers = slow\npythonpath = .", "kit.py": KIT}

FILES = {
    "notes.txt": "mine",
    "moved.txt": "mine too",
    "test_files.py": """
        import os, subprocess, sys, tempfile, time
        import pytest, torch
        from kit import HERE, check, slow

        def cached(name, write):
            sys.path.append("site-packages")
            import compiler
            for part in range(4):
                if not (path := HERE / f"{name}{part}").exists():
                    time.sleep(0.4)
                    write(path)
            check()

        def atomically(path):
            os.replace(tempfile.mkstemp(dir=HERE)[1], path)

        @slow
        def test_warm_cache(): cached("python", atomically)

        @slow
        def test_native_cache(): cached("native", lambda path: torch.save(1, str(path)))

        @slow
        def test_childs_cache(): cached("child", lambda path: subprocess.run(["mkdir", "-p", path / "deep"]))

        @slow
        def test_cache_elsewhere(): cached("../elsewhere", lambda path: path.touch())

        @pytest.fixture(scope="session")
        def table():
            if not (path := HERE / "table.txt").exists():
                with path.open("w") as file:
                    for number in range(20):
                        time.sleep(0.1)
                        print(number, file=file)
            return path.read_text().split()

        @slow
        def test_half_written(table): check()

        def test_table(table): assert len(table) == 20

        @pytest.fixture(scope="session")
        def costly():
            time.sleep(5)
            yield
            time.sleep(5)

        @pytest.fixture(scope="session")
        def its_own():
            time.sleep(5)

        @slow
        def test_shares_a_fixture(costly): check()

        def test_pays(costly): pass

        @slow
        def test_pays_alone(its_own): check()

        @pytest.fixture(scope="session", params=[0, pytest.param(5, marks=slow)])
        def size(request):
            return request.param

        @pytest.fixture(scope="session")
        def built(size):
            time.sleep(size)

        def test_built(built): check()

        @pytest.mark.integration
        def test_may_be_left_out(its_own): pass

        @slow
        def test_changes_files():
            with (HERE / "notes.txt").open("a") as file:
                file.write(".")
            if (HERE / "moved.txt").exists():
                (HERE / "moved.txt").rename(HERE / "renamed.txt")
            check()

        ESCAPES = "import subprocess; print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)"

        def escape():
            with (HERE / "pids").open("a") as file:
                subprocess.run([sys.executable, "-c", ESCAPES], stdout=file)

        @slow
        def test_escaped_child():
            escape()
            time.sleep(600)
            check()

        @slow
        def test_crashes_with_a_child():
            escape()
            os.write(2, b"last words")
            os._exit(3)
            check()
    """,
    "pids": "",
    "site-packages/compiler.py": "",
}


@pytest.fixture(scope="module")
def littered(tmp_path_factory):
    folder = project(tmp_path_factory.mktemp("outer") / "checkout", BASE | FILES)
    git("add", ".", cwd=folder)
    done = gradaudit("scan", ".", "--engine", "torch", cwd=folder, status=1)
    return SimpleNamespace(folder=folder, stdout=done.stdout)


def test_no_run_profits_from_the_files_of_another(littered):
    kept = [
        "warm_cache",
        "native_cache",
        "childs_cache",
        "cache_elsewhere",
        "half_written",
        "pays_alone",
        "built[5]",
        "escaped_child",
    ]
    others = {"test_shares_a_fixture": "remove", "test_changes_files": "remove", "test_crashes_with_a_child": "broken"}
    assert verdicts(saved(littered.folder)) == {f"test_{name}": "keep" for name in kept} | others


def test_only_what_cases_made_is_removed_and_what_they_changed_is_named(littered):
    folder = littered.folder
    assert git("ls-files", "--others", "--directory", cwd=folder).split() == ["renamed.txt", "reports/"]
    assert list(folder.parent.iterdir()) == [folder] and (folder / "renamed.txt").read_text() == "mine too"
    assert "not put back: moved.txt, notes.txt, pids." in littered.stdout


def test_no_descendant_is_left_and_a_crash_keeps_its_last_words(littered):
    pids = [int(pid) for pid in (littered.folder / "pids").read_text().split()]
    alive = [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]
    assert len(pids) >= 2 and not alive
    assert "status 3. last words" in littered.stdout


FORMS = {
    "tox.ini": "[testenv]\ncommands = pytest -m 'not slow'\n[testenv:nightly]\ncommands = python -m pytest -m slow",
    "helpers.py": "import os\nRUN_SLOW = os.getenv('RUN_SLOW')",
    "seeds": "",
    "built/extension.so": "",
    "conftest.py": """
        import sys, types

        def pytest_addoption(parser):
            parser.addoption("--randomly-seed", type=int, default=70)

        sys.modules["extension"] = types.ModuleType("extension")
        sys.modules["extension"].__file__ = __file__.replace("conftest.py", "built/extension.so")
    """,
    "test_capture.py": """
        import faulthandler, subprocess, sys
        from kit import HERE, check, slow

        faulthandler.enable()

        @slow
        def test_needs_a_descriptor():
            subprocess.run(["true"], stdout=sys.stdout, stderr=sys.stderr)
            check()

        @slow
        def test_seeds(pytestconfig):
            with (HERE / "seeds").open("a") as file:
                print(pytestconfig.getoption("randomly_seed"), file=file)
            check()
    """,
    "test_string.py": """
        import pytest
        from helpers import RUN_SLOW
        from kit import check

        @pytest.mark.skipif(not RUN_SLOW, reason="slow")
        def test_condition(): check()

        @pytest.mark.skipif("not RUN_SLOW", reason="slow and flaky")
        def test_string(): pass
    """,
    "test_module.py": """
        import pytest
        from kit import check

        pytest.skip("gradchecks are too slow", allow_module_level=True)

        def test_in_module(): check()
    """,
    "test_torch.py": """
        import unittest
        from kit import check
        from torch.testing._internal.common_device_type import instantiate_device_type_tests, skipCPUIf
        from torch.testing._internal.common_utils import TestCase, parametrize, slowTest, subtest

        class TestOps(TestCase):
            @skipCPUIf(True, "too slow")
            def test_a(self, device): check()

            @parametrize("n", [2, subtest(3, decorators=[slowTest]), subtest(4, decorators=[unittest.skip("slow")])])
            def test_b(self, device, n): check()

        instantiate_device_type_tests(TestOps, globals())
    """,
}


def test_tests_run_as_under_pytest_and_every_form_is_removed(tmp_path):
    done = gradaudit("scan", ".", "--apply", cwd=project(tmp_path, BASE | FORMS))
    assert sorted(verdicts(saved(tmp_path)).values()) == ["ignored", *["remove"] * 7], notes(tmp_path)
    assert set((tmp_path / "seeds").read_text().split()) == {"70", "71", "72"}
    assert "built/extension.so" in saved(tmp_path)["sources"]
    assert "the job at tox.ini:4 (-m slow) will be empty" in done.stdout and "tox.ini:2" not in done.stdout
    assert "8 passed, 1 skipped" in run(sys.executable, "-m", "pytest", "-q", cwd=tmp_path).stdout


def test_a_second_scan_into_the_same_folder_is_refused(tmp_path):
    project(tmp_path, BASE | {"test_it.py": "from kit import *\n@slow\ndef test_it(): check()", "out/keep": ""})
    fcntl.flock(descriptor := os.open(tmp_path / "out", os.O_RDONLY), fcntl.LOCK_EX)
    done = gradaudit("scan", ".", "--out", "out", cwd=tmp_path, status=2)
    os.close(descriptor)
    assert "Another scan is writing to out" in done.stderr and os.listdir(tmp_path / "out") == ["keep"]  # noqa: PTH208
