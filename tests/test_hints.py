"""A suite whose marks nothing acts on: the output leads to the scan that finds more."""

import shlex

import pytest

from tests.databases import database, verdicts
from tests.helpers import gradaudit, project, saved

SUITE = {
    "pytest.ini": "[pytest]\nmarkers =\n  grad: slow tests that call gradcheck\n  unit: small tests",
    "test_it.py": """
        import pytest, torch

        x = torch.ones(2, dtype=torch.float64, requires_grad=True)

        def test_pinned():
            torch.autograd.gradcheck(torch.sin, x, fast_mode=True)

        @pytest.mark.grad
        @pytest.mark.unit
        def test_marked():
            torch.autograd.gradcheck(torch.sin, x)
    """,
    "test_ops.py": database("""
        from gradaudit import make_tests
        op_db = [OpInfo("sin", small, markers=[DecorateInfo("skip", "too slow")])]
        test_gradients = make_tests(op_db)
    """),
}


@pytest.fixture
def folder(tmp_path):
    return project(tmp_path, SUITE)


def test_hints_name_each_other_scan(folder):
    lines = gradaudit("list", "test_it.py", "test_ops.py", cwd=folder).stdout.splitlines()
    assert [shlex.split(line)[2:] for line in lines if line.startswith("    gradaudit scan")] == [
        ["test_it.py", "test_ops.py", "--slow-mark", "grad"],
        ["test_ops.py:op_db"],
    ]
    assert "A scan would decide 1 marker, covering 1 case." in lines


def test_naming_them_frees_the_tests(folder):
    gradaudit("scan", "test_it.py", "--slow-mark", "fast_mode,grad", "--budget", "10s", cwd=folder)
    assert verdicts(saved(folder)) == {"test_pinned": "remove", "test_marked": "remove"}


def test_a_mistyped_mark_is_an_error(folder):
    assert "no mark of that name" in gradaudit("list", ".", "--slow-mark", "grda", cwd=folder, status=2).stderr
