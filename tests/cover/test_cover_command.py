"""The real command, once on the quiet suite and once on a rough one."""

import json
import runpy
import shutil
import sys

import pytest
from torch.autograd.gradcheck import GradcheckError

from gradaudit.cover import database
from gradaudit.ops.checking import check_op, our_samples
from tests.cover.rough import FILES
from tests.helpers import FAKE_CLOCK, ROOT, gradaudit, project


def covered(folder, *args, status=0):
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    done = gradaudit("cover", "--jobs", "1", "--out", "out", *args, cwd=folder, status=status, env=FAKE_CLOCK)
    after = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.parent.name != "out"}
    record = json.loads((folder / "out/cover.json").read_text())
    return folder, done.stdout, record, {row["name"]: row for row in record["backwards"]}, before == after


@pytest.fixture(scope="module")
def quiet(tmp_path_factory):
    folder = shutil.copytree(ROOT / "tests/data/quiet_suite", tmp_path_factory.mktemp("cover") / "quiet")
    return covered(folder, "--fail-under", "21", status=1)


@pytest.fixture(scope="module")
def rough(tmp_path_factory):
    folder = project(tmp_path_factory.mktemp("rough"), FILES)
    return covered(folder, "--timeout", "3s", "--also", "ops:leaky", "--also", "ops:Layer")


def test_the_quiet_suite_gets_its_answers(quiet):
    _, shown, record, rows, _ = quiet
    assert {name: (row["file"], row["line"], row["checked"], row["replay"]) for name, row in rows.items()} == {
        "Cube": ("layers.py", 4, True, "agrees"),
        "Swish": ("layers.py", 15, False, "differs"),
        "Round": ("layers.py", 29, False, "surrogate"),
        "Unused": ("layers.py", 39, False, "not_called"),
        "twice": ("layers.py", 54, False, "agrees"),
    }
    assert (rows["Cube"]["inputs"], rows["Cube"]["derivatives"]) == (["x"], [["rev"]])
    assert record["format"] == 1 and record["tests"] == {"passed": 11, "failed": 0, "skipped": 2}
    assert "1 of 5 backwards (20%)" in shown


@pytest.fixture
def load(monkeypatch):
    """Runs a database in this process, and leaves no trace of its project."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield lambda folder: runpy.run_path(str(folder / "out" / database.FILE))
    for name in ("ops", "layers"):
        sys.modules.pop(name, None)


def test_the_databases_tests_fail_only_the_wrong_gradient_and_skip_the_surrogate(quiet, load):
    test = load(quiet[0])["test_gradients"]
    cases = {case.values[0].name: case for case in test.pytestmark[0].args[1] if "cpu" in case.values}
    assert list(cases) == ["Cube", "Swish", "Round", "twice"] and cases["Round"].marks[0].name == "skip"
    test(*cases["Cube"].values)
    test(*cases["twice"].values)
    with pytest.raises(GradcheckError):
        test(*cases["Swish"].values)


def test_an_edited_database_is_never_replaced(quiet, tmp_path):
    file = tmp_path / database.FILE
    text = (quiet[0] / "out" / database.FILE).read_text()
    file.write_text(text)
    assert database.free_place(tmp_path) == file
    for edited in (text.replace("1.5", "2.5"), text + "# mine\n", ""):
        file.write_text(edited)
        assert database.free_place(tmp_path).name == "recorded_ops_2.py"


def test_a_crash_or_a_hang_costs_its_own_row(rough):
    rows = rough[3]
    assert {name: row["replay"] for name, row in rows.items()} == {
        "Crashes": "inconclusive",
        "Hangs": "inconclusive",
        "Damped": "surrogate",
        "Named": "agrees",
        "Unreached": "agrees",
        "Scaled": "differs",
        "LogDet": "agrees",
        "leaky": "differs",
        "Layer": "agrees",
        "Heir": "not_called",
    }
    assert "crashed" in rows["Crashes"]["note"] and "hung" in rows["Hangs"]["note"]


def test_only_what_a_check_differentiates_is_checked(rough):
    rows = rough[3]
    assert [name for name, row in rows.items() if row["checked"]] == ["Scaled"]
    assert (rows["Scaled"]["inputs"], rows["Scaled"]["unchecked_inputs"]) == (["x"], ["weight"])
    assert rows["Scaled"]["derivatives"] == [["rev"], ["rev", "rev"]]


def test_thousands_of_calls_leave_few_and_a_late_flag_is_among_them(rough):
    calls = rough[3]["Scaled"]["calls"]
    assert len(calls) <= 32 and calls[0]["test"].endswith("test_rare_flag")


def test_the_suite_goes_on_after_a_test_ends_it_and_the_checkout_stays_as_it_was(rough, quiet):
    _, _, record, _, unchanged = rough
    assert record["tests"] == {"passed": 4, "failed": 1, "skipped": 0} and unchanged and quiet[4]
    uncollected, lost, slip = record["problems"]
    assert "test_broken.py" in uncollected and "nowhere" in uncollected
    assert "test_dies" in lost and "test_ends_the_session" in lost and "Did you mean Damped" in slip


def test_a_deliberate_backward_is_not_counted_and_its_reason_stays_text(rough):
    assert "1 of 9 backwards" in rough[1]
    assert "`Deliberate: tames the *gradient*`" in (rough[0] / "out/cover.md").read_text()


def test_the_database_keeps_text_structure_and_faults_at_small_sizes(rough, load):
    ops = {op.name: op for op in load(rough[0])["op_db"]}
    (call,) = our_samples(ops["Named"], "cpu", "float64", 0)
    assert call.args[1] == 'a" + str(1 / 0) + "\n\0 | <b>' and call.args[0].numel() < 50
    for name in ("Named", "LogDet", "Layer"):
        check_op(ops[name], "grad", "cpu", "float64", fast=False)
    for name in ("Scaled", "leaky"):
        with pytest.raises(GradcheckError):
            check_op(ops[name], "grad", "cpu", "float64", fast=False)
    assert [marker.reason for marker in ops["Damped"].markers] == ["tames the *gradient*"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--fail-under", "101"], "from 0 to 100"),
        (["--also", "ops.leaky"], "takes module:name"),
        (["--deliberate", "Round"], "a name and a reason"),
        (["nowhere"], "There is no nowhere"),
        (["--out", "file/out"], "Cannot write"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, arguments, message):
    (tmp_path / "file").touch()
    assert message in gradaudit("cover", *arguments, cwd=tmp_path, status=2).stderr
