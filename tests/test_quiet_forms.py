"""Guards, pins, CI commands and `addopts`, on text alone."""

import ast
import re
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradaudit.source.checks import CheckFinder
from gradaudit.source.imports import added_import
from gradaudit.source.parsed import Source, span
from gradaudit.source.patch import Change
from gradaudit.source.reasons import is_slow_name, may_be_time
from gradaudit.source.resolve import Resolver
from gradaudit.source.users import Users
from gradaudit.targets.interface import Order, Routing
from gradaudit.targets.records import Marker
from gradaudit.targets.suite import ci_jobs
from gradaudit.targets.suite.addopts import added_options, with_options
from gradaudit.targets.suite.discovery import serves_tests
from gradaudit.targets.suite.find import with_context
from gradaudit.targets.suite.find_guards import guards
from gradaudit.targets.suite.find_pins import pins
from gradaudit.targets.suite.kind import SUITE
from gradaudit.targets.suite.marker import Conventions
from tests.helpers import project

CONVENTIONS = Conventions({}, (), lambda name: name.startswith("test"), {}, lambda mark: False)


def lifted(text, folder):
    """Gives the file without the guards and pins that a scan may lift."""
    (folder / "t.py").write_bytes(data := text.encode())
    source = Source(data)
    checks = CheckFinder(Resolver(), Users(folder))
    found = [with_context(source, each) for find in (guards, pins) for each in find(source, checks, CONVENTIONS)]
    orders = []
    for each in (each for each in found if each.lift and not each.obstacle):
        where = {"file": "t.py", "line": each.node.lineno, "span": span(each.node), "about": each.about}
        action = "guard" if each.form == "guard" else "fast_mode"
        orders.append(Order(Marker(**where, action=action, subject="", reason="", covers={}), "remove", {}))
    changes = SUITE.rewrite({"t.py": data}, orders, Routing(), lambda file, name: False)
    return changes["t.py"].new.decode() if changes else text


def in_a_test(body):
    return "def test_it(n):\n" + textwrap.indent(body, "    ") + "\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("if n: gradcheck(f, x)", "gradcheck(f, x)"),
        ("if (\n    n\n):  # all inputs\n    gradcheck(\n        f, x)", "# all inputs\ngradcheck(\n    f, x)"),
        ("# too slow\nif n:\n    y = g(x)\n    assert gradcheck(f, y)", "y = g(x)\nassert gradcheck(f, y)"),
        ("if n:\n    if m:\n        gradcheck(f, x, fast_mode=True)", "gradcheck(f, x, fast_mode=False)"),
        ("# crashes for the others\nwanted = n < 3\nif wanted:\n    gradcheck(f, x)", None),
        ("# only some, to save time\nwanted = n < 3\nif wanted:\n    gradcheck(f, x)", "gradcheck(f, x)"),
        ("f(x)\nif n > 3:\n    return\nok = gradcheck(f, x)\nassert ok", "f(x)\nok = gradcheck(f, x)\nassert ok"),
        ("f(x)\nreturn\nself.assertTrue(gradcheck(f, x))", "f(x)\nself.assertTrue(gradcheck(f, x))"),
        ("check(f, **{'fast_mode': True})", "check(f, **{'fast_mode': False})"),
        ("if n:\n    gradcheck(f, x)\n    assert f(x) == 1", None),
        ("if n:\n    save(x)\n    gradcheck(f, x)", None),
        ("if n:\n    x = x.double()\n    gradcheck(f, x)\nassert f(x) == 1", None),
        ("if n:\n    gradcheck(f, x)\nelse:\n    gradcheck(g, x)", None),
        ("if n:\n    return\ngradcheck(f, x)\nassert_close(f(x), 1)", None),
        ("if n:  # the solver has no backward\n    gradcheck(f, x)", None),
        ("if device == 'cpu':\n    gradcheck(f, x)", None),
        ("gradcheck(f, x, fast_mode=n > 3)", None),
        ("for g in (gradcheck, h):\n    if n:\n        g(f, x)", "for g in (gradcheck, h):\n    g(f, x)"),
        (
            "for m in n:\n    if m:\n        print(m)\n        continue\n    gradcheck(m)",
            "for m in n:\n    gradcheck(m)",
        ),
        ("ok = forward_matches(x)\nif ok:\n    gradcheck(f, x)", None),
        ("if n:\n    size = path.write_text(x)\n    gradcheck(f, x)", None),
        ("if os.name == 'nt' or n > 4:\n    return\ngradcheck(f, x)", None),
        ("if ON_THE_FARM or n > 4:\n    return\ngradcheck(f, x)", None),
        ("if n in KNOWN_SEGFAULTS:\n    return\ngradcheck(f, x)", None),
        ("return\n# it hangs here\ngradcheck(f, x)", None),
        ("if n:\n    global m\n    gradcheck(f, x)", None),
        ("off = n > 5 or sys.platform == 'win32'\nf(off)\nif not off:\n    gradcheck(f, x)", None),
        ("gradcheck(Net(fast_mode=True), x)", None),
        ("for o in [{'fast_mode': True}, {'fast_mode': False}]:\n    gradcheck(f, x, **o)", None),
    ],
)
def test_what_is_lifted_in_a_test(tmp_path, before, after):
    assert lifted(in_a_test(before), tmp_path) == in_a_test(after or before)


def test_a_choice_among_checks_is_no_guard(tmp_path):
    text = in_a_test("if n == 1:\n    gradcheck(f, x)\nif n == 2:\n    gradgradcheck(f, x)")
    assert lifted(text, tmp_path) == text


@pytest.mark.parametrize(
    "text",
    [
        '"""Tests."""\n+import pytest\nimport torch\n',
        "import os\nfrom unittest import mock\n\n+import pytest\nimport torch\n",
        "import os\n\nimport numpy\n+import pytest\n\nfrom . import kit\n",
        "from __future__ import annotations\n+\n+import pytest\n",
        "+import pytest\n@slow\n",
    ],
)
def test_pytest_is_imported_where_isort_would_have_it(text):
    source = Source(re.sub(r"(?m)^\+.*\n", "", text := text + "def test_it(): pass\n").encode())
    assert source.edited([added_import(source, "pytest")]).decode() == text.replace("+", "")


def test_a_helper_counts_as_a_check_only_if_it_does_nothing_else(tmp_path):
    helpers = "def pure(f):\n    assert gradcheck(f, x)\ndef more(f):\n    pure(f)\n    assert f(x)\n"
    text = helpers + in_a_test("if n:\n    pure(f)\nif n:\n    more(f)")
    assert lifted(text, tmp_path) == helpers + in_a_test("pure(f)\nif n:\n    more(f)")


@given(st.sampled_from(["\t", "  ", "    "]), st.sampled_from(["\n", "\r\n"]), st.integers(1, 3), st.integers(0, 5))
def test_opening_guards_changes_no_statement(tmp_path_factory, step, newline, depth, margin):
    body = f'y = """a{newline}{step * margin}b"""{newline}{newline}{step * (depth + 1)}gradcheck(f,{newline}y){newline}'
    headers = "".join(f"{step * level}if n > {level}:{newline}" for level in range(1, depth + 1))
    before = ast.parse(text := f"def test_it(n):{newline}{headers}{step * (depth + 1)}{body}")
    kept = [ast.dump(node) for node in ast.walk(before) if isinstance(node, ast.Assign | ast.Expr)]
    assert list(map(ast.dump, ast.parse(lifted(text, tmp_path_factory.getbasetemp())).body[0].body)) == kept


@pytest.mark.parametrize(
    ("files", "marks"),
    [
        ({"tox.ini": "[testenv]\ncommands =\n  pytest -vv {posargs: \\\n    -m 'not large' \\\n    test}"}, {"large"}),
        ({"noxfile.py": 'session.run(\n    "pytest",\n    "-m",\n    "not big",\n)'}, {"big"}),
        ({".github/workflows/a.yml": 'run: python -m pytest -m "unit and not (a or b)"'}, {"a", "b"}),
        ({".github/workflows/a.yml": "run: >\n  pytest tests\n  -m 'not a'"}, {"a"}),
        ({".github/workflows/a.yml": "run: python -m pytest -m slow  # -m 'not b'"}, set()),
        ({".gitlab-ci.yml": b"\xef\xbb\xbfscript:\r\n  - pytest -m 'not a'\r\n"}, {"a"}),
        ({"Makefile": "test:\n\tpip install pytest\n\tpytest -m 'not a'"}, {"a"}),
        ({"tox.ini": "commands =\n  pytest -m 'not serial'\n  pytest -m serial"}, set()),
        ({"Makefile": "test:\n\tpytest\nquick:\n\tpytest -m 'not a'"}, set()),
    ],
)
def test_the_marks_that_ci_leaves_out(tmp_path, files, marks):
    assert set(ci_jobs.left_out_by_commands(project(tmp_path, files))) == marks


def test_a_job_that_leaves_checks_out_by_name_is_named(tmp_path):
    project(tmp_path, {"tox.ini": "commands = pytest -k 'not gradgrad' --ignore test_upgrade.py"})
    assert [(a.place, a.why[-8:]) for a in ci_jobs.checks_left_out(tmp_path)] == [("tox.ini:1", "gradgrad")]


def test_only_files_of_tests_may_be_edited(tmp_path):
    files = ["solver.py", "helpers.py", "tests/common.py", "pkg/__init__.py", "pkg/test_utils.py", "pkg/testing/a.py"]
    project(tmp_path, dict.fromkeys(files, "") | {"test_a.py": "def test_a(): pass"})
    served = [name for name in files if serves_tests(tmp_path / name, tmp_path, lambda path: path.match("test_*.py"))]
    assert served == ["helpers.py", "tests/common.py"]


def test_what_a_package_vendors_is_the_projects(tmp_path):
    project(tmp_path, dict.fromkeys(["lib/__init__.py", "lib/third_party/op.py", "third_party/other/op.py"], ""))
    assert Users(tmp_path).files == (tmp_path / "lib/__init__.py", tmp_path / "lib/third_party/op.py")


def test_the_marks_that_a_conftest_leaves_out():
    conftest = """
        def pytest_configure(config):
            config.addinivalue_line("markers", "grad: gradient tests")

        def pytest_runtest_setup(item):
            if item.get_closest_marker("double"):
                torch.set_default_dtype(torch.float64)
            if "cluster" in item.keywords and not shutil.which("sbatch"):
                pytest.skip("needs a cluster")
            if "big" in item.keywords and not item.config.getoption("--big"):
                pytest.skip("opt in")
    """
    assert dict(ci_jobs.left_out_by_conftest(Source(textwrap.dedent(conftest).encode()))) == {"big": 10}


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("pytest.ini", "", "[pytest]\naddopts = --x\n"),
        ("tox.ini", "[pytest]\r\naddopts =\r\n  -q\r\n", "[pytest]\r\naddopts = --x\r\n  -q\r\n"),
        (
            "setup.cfg",
            "[tool:pytest]\na = 1\n[b]\naddopts = -q",
            "[tool:pytest]\naddopts = --x\na = 1\n[b]\naddopts = -q",
        ),
        ("pyproject.toml", "[a]", '[a]\n\n[tool.pytest.ini_options]\naddopts = "--x"\n'),
        (
            "pyproject.toml",
            "[tool.pytest.ini_options]\naddopts = '-q'",
            "[tool.pytest.ini_options]\naddopts = '--x -q'",
        ),
        (
            "pyproject.toml",
            '[tool.pytest]\naddopts = [\n  "-q",\n]',
            '[tool.pytest]\naddopts = [\n  "--x",\n  "-q",\n]',
        ),
    ],
)
def test_adding_to_addopts(name, before, after):
    assert with_options(name, before.encode(), ["--x"]) == after.encode()


@pytest.mark.parametrize("name", ["pytest.ini", "setup.cfg", "pyproject.toml", "pytest.toml"])
def test_several_options_in_a_new_file(name):
    options = ["--x", "--y=a.py::b"]
    assert added_options(name, Change(b"", with_options(name, b"", options))) == options


def test_several_options_get_a_line_each():
    new = with_options("pyproject.toml", b'[tool.pytest.ini_options]\naddopts = "-q"  # short', ["--x", "--y"])
    assert new.endswith(b'addopts = """\n    --x\n    --y\n    -q\n"""  # short')


def test_a_configuration_that_cannot_be_extended_is_refused():
    with pytest.raises(SyntaxError):
        with_options("pyproject.toml", b'[tool]\npytest.ini_options.addopts = "-q"\n', ["--x"])


def test_reasons_that_leave_room_for_time():
    unclear = ["", "Skipped!", "TODO", "slow since the solver iterates", "the adjoint takes a while"]
    other = [
        "needs the licensed data set",
        "slow and flaky",
        "too slow on the GPU",
        "slow, and empties the home folder",
    ]
    assert all(map(may_be_time, unclear)) and not any(map(may_be_time, other))
    assert is_slow_name("slow_gradient") and not is_slow_name("slow_conv3d")
