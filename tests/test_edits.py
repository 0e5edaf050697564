"""Finding and editing markers, on text alone."""

import ast
import os
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradaudit.source import patch
from gradaudit.source.checks import CheckFinder
from gradaudit.source.parsed import Source, dotted, span
from gradaudit.source.patch import Change
from gradaudit.source.reasons import About
from gradaudit.source.resolve import Resolver
from gradaudit.source.users import Users
from gradaudit.targets.interface import Order, Routing
from gradaudit.targets.kinds import KINDS
from gradaudit.targets.records import Marker
from gradaudit.targets.suite.find import Finder, with_context
from gradaudit.targets.suite.find_pins import pins
from gradaudit.targets.suite.marker import Conventions
from tests.helpers import git, project

MARKS = {"nightly": "tests that take minutes", "grad": "gradient tests", "heavy": "slow, or needs a download"}


def encode(text):
    return text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode()


def rewrite(kind, files, orders):
    return KINDS[kind].rewrite(files, orders, Routing(), needed=lambda file, name: False)


def find(text):
    conventions = Conventions(MARKS, ("large",), lambda name: name.startswith("test"), {}, lambda mark: True)
    source = Source(encode(text))
    checks = CheckFinder(Resolver(), Users(Path(os.devnull)))
    found = [*Finder(source, Resolver(), conventions).markers(), *pins(source, checks, conventions)]
    return [with_context(source, marker) for marker in found]


def order(node, verdict, held, file="t.py"):
    where = {"file": file, "line": node.lineno, "span": span(node)}
    found = Marker(**where, action="skip", subject="", reason="", about=About.TIME, covers={})
    return Order(found, verdict, held or {})


def edit_suite(text, verdict="remove", held=None):
    orders = [order(found.node, verdict, held) for found in find(text) if found.about is About.TIME]
    return rewrite("suite", {"t.py": encode(text)}, orders)["t.py"].new


def edit_database(text, verdict="remove", held=None, kind="opinfo", **others):
    nodes = Source(encode(text)).parents
    chosen = [n for n in nodes if isinstance(n, ast.Call) and dotted(n) == "DecorateInfo" and "slow" in ast.unparse(n)]
    chosen += [n for n in nodes if isinstance(n, ast.keyword) and n.arg == "gradcheck_fast_mode"]
    files = {"t.py": encode(text)} | {f"{name}.py": encode(other) for name, other in others.items()}
    changes = rewrite(kind, files, [order(node, verdict, held) for node in chosen])
    return {name: change.new for name, change in changes.items()} if others else changes["t.py"].new


@pytest.mark.parametrize(
    ("prelude", "decorator", "about"),
    [
        ("import pytest", "pytest.mark.slow", "time"),
        ("import pytest as pt", "pt.mark.slow()", "time"),
        ("from pytest import mark as m", "m.very_slow", "time"),
        ("import pytest", "pytest.mark.nightly", "time"),
        ("import pytest", "pytest.mark.large", "time"),
        ("import pytest", "pytest.mark.heavy", "mixed"),
        ("import pytest", "pytest.mark.grad", None),
        ("import pytest\nlater = pytest.mark.skip(reason='takes ages')", "later", "time"),
        ("import pytest\n# also flaky\nlater = pytest.mark.skip(reason='takes ages')", "later", "mixed"),
        ("import pytest\nWHY = 'too slow'", "pytest.mark.skip(reason=WHY)", "time"),
        ("import pytest\n# too slow", "pytest.mark.skip(reason=why())", "mixed"),
        ("import pytest", "pytest.mark.skip  # takes a long time", "time"),
        ("import pytest", "pytest.mark.skip", "other"),
        ("from unittest import skip as off", "off('too slow')", "time"),
        ("from unittest import *", "skip('too slow')", "time"),
        ("import os, pytest", "pytest.mark.skipif(not os.getenv('RUN_SLOW'), reason='opt in')", "time"),
        ("import os, unittest\nALL = os.environ.get('ALL') == '1'", "unittest.skipUnless(ALL, 'slow')", "time"),
        ("import sys, pytest", "pytest.mark.skipif(sys.version_info < (3, 11), reason='too slow')", "mixed"),
        ("import os, sys, pytest", "pytest.mark.skipif(os.getenv('CI') or sys.flags.dev, reason='slow')", "mixed"),
        ("import os, pytest", "pytest.mark.skipif(os.getenv('DEVICE') == 'x', reason='too slow')", "mixed"),
        ("import os, pytest", "pytest.mark.skipif(not os.getenv('SLOW') or os.getenv('X'), reason='slow')", "mixed"),
        ("import os, pytest", "pytest.mark.skipif(not os.getenv('RUN_SLOW'), reason='results vary')", "mixed"),
        ("import pytest", "pytest.mark.skip(reason='too slow on the GPU')", "mixed"),
        ("import sys, pytest", "pytest.mark.skipif(sys.platform == 'win32', reason='no FFT')", None),
        ("from torch.testing._internal.common_utils import slowTest", "slowTest", "time"),
        ("def slow(f): return skipif(os.name == 'nt')(f)", "slow", "mixed"),
        ("a = b\nb = a", "a", None),
    ],
)
def test_what_counts_as_a_marker(prelude, decorator, about):
    found = find(f"{prelude}\n@{decorator}\ndef test_it(): pass\n".encode())
    assert [marker.about for marker in found] == ([about] if about else [])


def test_a_shared_wrapper_is_no_test():
    (found,) = find("def check(f, x):\n    # too slow\n    return gradcheck(f, x, fast_mode=True)\n")
    assert not found.in_test and found.review


SUITE_EDITS = {
    "a comment about something else stays": (
        "import pytest\n# the kernel's gradient\n@pytest.mark.slow\n@pytest.mark.x\ndef test_a(): pass\n",
        "import pytest\n# the kernel's gradient\n@pytest.mark.x\ndef test_a(): pass\n",
    ),
    "so does one after it": (
        "import pytest\n@pytest.mark.x\n@pytest.mark.slow  # values from ref.m\ndef test_a(): pass\n",
        "import pytest\n@pytest.mark.x\n# values from ref.m\ndef test_a(): pass\n",
    ),
    "a pin's comment at the end of a shared line": (
        "import torch\ndef test_a():\n    torch.autograd.gradcheck(\n        f, fast_mode=True, s='#'  # too slow\n    )\n",
        "import torch\ndef test_a():\n    torch.autograd.gradcheck(\n        f, s='#'\n    )\n",
    ),
    "a wrapper that only held the mark": (
        "from pytest import mark, param\n@mark.parametrize('a, b', [\n    param(1, 2, marks=mark.skip),  # too slow\n])\ndef test_a(a, b): pass\n",
        "from pytest import mark\n@mark.parametrize('a, b', [\n    (1, 2),\n])\ndef test_a(a, b): pass\n",
    ),
    "a wrapper that a one-element tuple of names needs": (
        "import pytest\n@pytest.mark.parametrize(('a',), [pytest.param(1, marks=pytest.mark.slow)])\ndef test_a(a): pass\n",
        "import pytest\n@pytest.mark.parametrize(('a',), [pytest.param(1)])\ndef test_a(a): pass\n",
    ),
    "an import that only it used goes": (
        "import os\nimport pytest\nimport torch\n\n@pytest.mark.skipif(\n    os.getenv('CI'), reason='slow'\n)\ndef test_a(): pass\n",
        "import torch\n\ndef test_a(): pass\n",
    ),
    "pytestmark": (
        "import pytest\n\npytestmark = pytest.mark.slow\n\nx = pytest.a\n",
        "import pytest\n\nx = pytest.a\n",
    ),
    "pytestmark list": (
        "import pytest\npytestmark = [pytest.mark.x, pytest.mark.slow]\n",
        "import pytest\npytestmark = [pytest.mark.x]\n",
    ),
    "a class keeps a body": (
        "import pytest\nclass TestA(B):\n    pytestmark = [pytest.mark.slow]\n",
        "class TestA(B):\n    pass\n",
    ),
    "param": (
        "import pytest\nV = [pytest.param(1, marks=pytest.mark.slow, id='a'), pytest.param(2, marks=[pytest.mark.slow])]\n",
        "import pytest\nV = [pytest.param(1, id='a'), pytest.param(2)]\n",
    ),
    "skip in a body": (
        'def test_a(self):\n    """Doc."""\n    # takes ages\n    self.skipTest("slow")\n\n    check()\n',
        'def test_a(self):\n    """Doc."""\n\n    check()\n',
    ),
    "a wrapper may default to fast mode": (
        "def test_a(self):\n    self.gradcheck(f, x, fast_mode=True)  # too slow otherwise\n",
        "def test_a(self):\n    self.gradcheck(f, x, fast_mode=False)\n",
    ),
    "a pin on its own line": (
        "import torch\ndef test_a():\n    torch.autograd.gradcheck(\n        f,\n        # slow\n        fast_mode=True,\n    )\n",
        "import torch\ndef test_a():\n    torch.autograd.gradcheck(\n        f,\n    )\n",
    ),
}


@pytest.mark.parametrize("name", SUITE_EDITS)
def test_removal_from_a_suite(name):
    before, after = SUITE_EDITS[name]
    assert edit_suite(before.encode()).decode() == after


def test_narrowing_to_parameters():
    before = """
        from pytest import mark, param
        @mark.slow
        @mark.parametrize("n, m", [(1, 2), (3, 4,), param(5, 6, marks=mark.x), param(7, 8), PAIR])
        def test_a(n, m): pass
    """
    assert edit_suite(before, "narrow", {"parameter n,m": ["1", "2", "3", "4"]}) == encode("""
        import pytest
        from pytest import mark, param
        @mark.parametrize("n, m", [(1, 2), pytest.param(3, 4, marks=mark.slow,), param(5, 6, marks=[mark.x, mark.slow]), \
param(7, 8, marks=mark.slow), pytest.param(*PAIR, marks=mark.slow)])
        def test_a(n, m): pass
    """)


def test_narrowing_to_methods_takes_the_reason_along():
    before = """
        import unittest
        # too slow
        @unittest.skip
        class TestA:
            def test_quick(self): pass
            def test_big(self): pass
    """
    assert edit_suite(before, "narrow", {"method": ["test_big"]}) == encode("""
        import unittest
        class TestA:
            def test_quick(self): pass
            # too slow
            @unittest.skip
            def test_big(self): pass
    """)


def test_a_reason_in_a_comment_survives_narrowing():
    before = (
        b"import pytest\n@pytest.mark.skip  # too slow\n@pytest.mark.parametrize('n', [1, 2])\ndef test_a(n): pass\n"
    )
    assert b'[1, pytest.param(2, marks=pytest.mark.skip(reason="too slow"))]' in edit_suite(
        before, "narrow", {"parameter n": ["1"]}
    )
    before = b"import pytest\n@pytest.mark.skip  # too slow\nclass TestA:\n  def test_a(self): pass\n"
    assert b"\n  @pytest.mark.skip  # too slow\n  def" in edit_suite(before, "narrow", {"method": ["test_a"]})


@pytest.mark.parametrize(
    ("module", "stays"),
    [
        (b"import os, pytest\nslow = pytest.mark.skipif(bool(os.getenv('A')))\ndef f(): g()", False),
        (b"import deeper\nslow = 1", True),
        (b"import torch\n@torch.library.custom_op('a::b')\ndef f(): pass", True),
        (b"import torch\nlibrary = torch.library.Library('a', 'DEF')", True),
    ],
)
def test_an_import_that_does_something_stays(module, stays):
    text = b"from common import slow\n@slow\ndef test_a(): pass\n"
    files = {"t.py": text, "common.py": module, "deeper.py": b"torch.set_default_dtype(torch.double)"}
    new = rewrite("suite", files, [order(find(text)[0].node, "remove", None)])["t.py"].new
    assert (b"common" in new) == stays


@pytest.mark.parametrize(
    ("code", "about"),
    [
        ("V = [\n    # flaky\n    param(2, marks=mark.slow),\n]", ["mixed"]),
        ("V = [\n    param(\n        2,\n        marks=mark.slow,\n    ),  # segfaults\n]", ["mixed"]),
        ("V = [\n    # too slow\n    param(2, marks=mark.skip),\n]", ["time"]),
        ("V = [param(1, marks=mark.x), param(2, marks=mark.skip)]  # it takes forever", ["mixed"]),
        ("@mark.slow\nclass TestA:\n    def test_a(self):\n        'Flaky on CI.'", ["mixed"]),
        ("@mark.slow\ndef test_a():\n    'Must not fail. It raises on failure.'", ["time"]),
    ],
)
def test_reasons_around_a_mark(code, about):
    assert [found.about for found in find(f"from pytest import mark, param\n{code}\n".encode())] == about


@pytest.mark.parametrize(
    ("code", "may_run"),
    [
        ("@mark.skip\ndef test_a(): pass", True),
        ("# segfaults\n@mark.x\n@mark.skip\ndef test_a(): pass", False),
        ("@mark.skip\ndef test_a():\n    # crashes, see #12\n    pass", False),
        ("@mark.skip\ndef test_a():\n    'Needs a driver.'", False),
        ("known_segfault = mark.skip\n@known_segfault\ndef test_a(): pass", False),
    ],
)
def test_a_bare_skip_may_have_its_cause_nearby(code, may_run):
    assert [found.review for found in find(f"from pytest import mark\n{code}\n".encode())] == [may_run]


def test_switching_a_file_keeps_its_other_marks():
    before = 'import pytest\npytestmark = pytest.mark.a\npytest.skip("slow", allow_module_level=True)\n'
    assert (
        edit_suite(before.encode(), "switch") == b"import pytest\npytestmark = [pytest.mark.a, pytest.mark.gradaudit]\n"
    )


def test_switching_a_skip_in_the_body():
    before = '"""Doc."""\nimport unittest\nclass T(unittest.TestCase):\n\tdef test_a(self):\n\t\tself.skipTest("slow")\n\t\tf()\n'
    assert edit_suite(before.encode(), "switch") == (
        b'"""Doc."""\nimport unittest\n\nimport pytest\nclass T(unittest.TestCase):\n'
        b"\t@pytest.mark.gradaudit\n\tdef test_a(self):\n\t\tf()\n"
    )


def test_removal_from_torchs_style():
    before = """
        ops = [
            OpInfo('a',
                   # Runs very slowly
                   gradcheck_fast_mode=True,
                   skips=(
                       DecorateInfo(skip("too slow"),
                                    'TestBwdGradients'),
                   )),
            OpInfo('b', skips=(DecorateInfo(skip("slow")), DecorateInfo(xfail)),
                   # Runs very slowly
                   gradcheck_fast_mode=True),
        ]
    """
    assert edit_database(before, kind="torch") == encode("""
        ops = [
            OpInfo('a'),
            OpInfo('b', skips=(DecorateInfo(xfail),)),
        ]
    """)


def test_a_shared_marker_goes_from_every_file():
    home = "from v import DecorateInfo, Op\n\nSLOW = DecorateInfo('skip', 'slow')\n\nops = [Op(markers=[SLOW])]\n"
    user = "from t import SLOW as S, Op\nops = [Op(markers=[S, X]), Op(markers=(X, S))]\n"
    assert edit_database(home.encode(), user=user.encode()) == {
        "t.py": b"from v import Op\n\nops = [Op()]\n",
        "user.py": b"from t import Op\nops = [Op(markers=[X]), Op(markers=(X,))]\n",
    }


def test_a_marker_goes_from_a_helpers_star_args_only():
    helper = "def op(name, *markers): pass\n"
    assert edit_database(f"{helper}op('a', DecorateInfo('slow'), X)".encode()) == f"{helper}op('a', X)".encode()
    assert not edit_database(b"op('a', DecorateInfo('slow'), X)", kit=b"def op(name, marker, *rest): pass")


def test_switching_in_a_database():
    assert edit_database(b"m = [DecorateInfo('skip', 'slow')]", "switch") == b"m = [DecorateInfo('gradaudit', 'slow')]"


def test_narrowing_in_a_database():
    held = {"device": ["cuda"], "dtype": ["complex128"]}
    assert edit_database(b"m = [DecorateInfo('slow', devices=['cpu', 'cuda'])]", "narrow", held) == (
        b"m = [DecorateInfo('slow', devices=[\"cuda\"], dtypes=[torch.complex128])]"
    )
    assert edit_database(b"m = [DecorateInfo(\r\n\tslow,  # why\r\n)]", "narrow", held, "torch") == (
        b'm = [DecorateInfo(\r\n\tslow,  # why\r\n\tdevice_type="cuda",\r\n\tdtypes=[torch.complex128],\r\n)]'
    )


@given(
    st.lists(st.tuples(st.booleans(), st.sampled_from([" ", "", "\n  ", "  # note, ]\n", "\n\t"])), min_size=1),
    st.sampled_from(["[]", "()"]),
    st.booleans(),
)
def test_any_layout_of_a_list_loses_its_markers_and_nothing_else(items, brackets, trailing_comma):
    parts = [f"DecorateInfo('slow é', {n})" if slow else f"'kept ü{n}'" for n, (slow, _) in enumerate(items)]
    body = "".join(f"{part},{gap}" for part, (_, gap) in zip(parts, items, strict=True))
    text = f"m = {brackets[0]}{body}DecorateInfo('slow'){',' * trailing_comma}{brackets[1]}\n"
    kept = [ast.literal_eval(part) for part in parts if "kept" in part]
    value = ast.literal_eval(ast.parse(edit_database(text.encode())).body[0].value)
    assert value == (kept if brackets == "[]" else tuple(kept))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("first", "encoding"), [("", "utf-8"), ("", "utf-8-sig"), ("# coding: latin-1\n", "latin-1")])
def test_every_byte_outside_the_edit_stays_and_git_takes_the_patch(tmp_path, newline, first, encoding):
    def saved(text):
        return (first + text).replace("\n", newline).encode(encoding)

    start = "import torch \n\x0c\ndef test_é():\n\tx = 'ü'; y = 1  \n"
    before = saved(start + "\t# too slow\n\ttorch.autograd.gradcheck('ñ', fast_mode=True)")
    after = saved(start + "\ttorch.autograd.gradcheck('ñ')")
    assert edit_suite(before) == after
    name = "my tests/é.py"
    project(tmp_path, {name: before, "p.patch": patch.diff({name: Change(before, after)})})
    git("apply", "p.patch", cwd=tmp_path)
    assert (tmp_path / name).read_bytes() == after
