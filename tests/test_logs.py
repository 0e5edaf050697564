"""CI logs, alone and as evidence."""

import codecs
import re
import tracemalloc

import pytest

from gradaudit.common.errors import InputError
from gradaudit.scan.logs.reader import LogReader
from tests.helpers import ROOT, gradaudit
from tests.records import decisions, marker, results, row

LOGS = ROOT / "tests/data/ci"
LOG_2021 = (LOGS / "unittest-2021.log").read_bytes()
TABLE_2021 = {
    "fft.fft": ["0.562", "0.251"],
    "fft.fftn": ["0.647", "0.267"],
    "fft.hfft": ["0.521", "0.224"],
    "fft.ifft": ["0.579", "0.260"],
    "fft.ifftn": ["0.659", "0.270"],
    "fft.ihfft": ["-", "0.264"],
    "fft.irfft": ["0.521", "0.234"],
    "fft.irfftn": ["0.594", "0.238"],
    "fft.rfft": ["-", "0.234"],
    "fft.rfftn": ["-", "0.249"],
}
OPS = [*TABLE_2021, "cumprod", "floor_divide", "linalg.norm", "linalg.pinv.hermitian", "nn.functional.max_pool2d"]


def read(path, beside=None, mode=None, ops=OPS):
    beside = beside or results([], [], sources={})
    return LogReader(beside, mode, "cpu", lambda: ops).add(beside, path)


def summary(found):
    return {(r.op.rpartition("::")[2], r.dtype): (r.outcome.value, *r.seconds) for r in found.cases if r.from_log}


def written(tmp_path, content, name="ci.log"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def test_the_log_of_2021_gives_the_table_of_its_pull_request(tmp_path):
    gradaudit("report", LOGS / "unittest-2021.log", cwd=tmp_path)
    report = (tmp_path / "reports/gradaudit/report.md").read_text()
    assert "| Op | complex128 | float64 |" in report
    assert {op: times for op, *times in re.findall(r"\| (fft\S+) \| (\S+) \| (\S+) \|", report)} == TABLE_2021


@pytest.mark.parametrize(
    "content",
    [
        LOG_2021.replace(b"\n", b"\r\n"),
        codecs.BOM_UTF8 + LOG_2021,
        LOG_2021.replace(b" ", "\xa0".encode()),
        LOG_2021.replace(b"ok", b"\x1b[32mok\x1b[0m").replace(b"test_fn", b"\x1b[1mtest_fn"),
        b"{ <Run 7> \xff\n" + b"x" * 200_000 + b"\n" + LOG_2021 + b"Ran 17 tests in 6.9s\n\nFAILED (errors=1)\n",
        LOG_2021.replace(b"... ok", b"... a.py:1: UserWarning: careful\n  warn()\n Jun 22 06:23:13 ok"),
    ],
    ids=["CRLF", "BOM", "from a browser", "colours", "other lines", "warnings"],
)
def test_a_log_as_people_save_it(tmp_path, content):
    assert summary(read(written(tmp_path, content))) == summary(read(LOGS / "unittest-2021.log"))


def test_pytorchs_pytest_log():
    assert summary(read(LOGS / "pytorch-actions.log")) == {
        ("fft.fft", "complex128"): ("pass", 0.3101),
        ("fft.fft", "float64"): ("pass", 0.1322),
        ("floor_divide", "float64"): ("skipped", 0.0012),
        ("linalg.norm", "float64"): ("xfail", 0.045),
        ("linalg.pinv.hermitian", "float64"): ("fail", 3.5002),
    }


def test_slow_tests_json():
    found = {(r.check, r.op, r.device, round(r.worst)) for r in read(LOGS / "slow_tests.json").cases}
    times = {"fwgrad_bwgrad": 80, "gradgrad": 93, "inplace_gradgrad": 91}
    assert found == {(check, "cumprod", "cuda", seconds) for check, seconds in times.items()}


def suite(*names, **fields):
    nodes = [f"tests/test_layers.py::{name}" for name in names]
    rows = [row("x/cpu/", outcome="not_run", id=node, op=node, check="", mode="") for node in nodes]
    return results([marker([r], line, axes=(), **fields) for line, r in enumerate(rows)], rows, kind="suite")


def verdicts(found):
    return [d.verdict for d in decisions(found.markers, found.cases)]


@pytest.mark.parametrize("name", ["junit.xml", "pytest-durations.log"])
def test_a_suites_log_is_evidence_once_its_mode_is_given(name):
    tests = [
        "test_marked",
        "test_uneven[4]",
        "TestWithUnittest::test_second_order",
        "test_wrong_gradient",
        "test_on_gpu",
    ]
    assert verdicts(read(LOGS / name, suite(*tests), "fast")) == ["remove"] * 3 + ["broken", "unproven"]
    assert verdicts(read(LOGS / name, suite(*tests))) == ["unproven"] * 5
    for mode, verdict in {"fast": "unproven", "full": "unproven", "unpinned": "remove"}.items():
        assert verdicts(read(LOGS / name, suite("test_marked", action="fast_mode"), mode)) == [verdict]
    assert len(read(LOGS / name).cases) == 8


@pytest.mark.parametrize(
    ("log", "verdict"),
    [
        ("[gw1] [ 50%] PASSED NODE \n0.20s call     NODE\n0.20s setup    NODE", "remove"),
        ("NODE PASSED [ 50%]\n0.30s call     NODE\n0.30s teardown NODE", "unproven"),
        ("0.01s call     NODE", "unproven"),
        ("NODE PASSED\n== slowest 1 durations ==\n0.20s call     NODE", "unproven"),
        ("NODE SUBFAILED(i=1) [ 9%]\nNODE PASSED [0.1s]", "broken"),
        ("NODE SUBSKIPPED(i=1) (why) [ 9%]\nNODE PASSED [0.1s]", "unproven"),
        ("NODE PASSED [0.1s]\nERROR NODE - teardown", "broken"),
        ("NODE PASSED [0.1s]\nNODE PASSED [7.0s]", "keep"),
        ("NODE SKIPPED [0.1s] (it PASSED once)", "unproven"),
    ],
)
def test_only_a_whole_quick_pass_supports_a_patch(tmp_path, log, verdict):
    path = written(tmp_path, log.replace("NODE", "tests/test_layers.py::test_a[x y]"))
    assert verdicts(read(path, suite("test_a[x y]"), "full")) == [verdict]


@pytest.mark.parametrize("folder", ["other/", "legacy/tests/", ""])
def test_a_test_of_the_same_name_elsewhere_is_no_evidence(tmp_path, folder):
    with pytest.raises(InputError, match="names none of the cases"):
        read(written(tmp_path, f"{folder}test_layers.py::test_a PASSED [0.1s]"), suite("test_a"), "full")


def test_names_resolve_against_known_ops_or_not_at_all(tmp_path):
    names = ["nn_functional_max_pool2d", "a_b"]
    log = "".join(f"test_fn_grad_{n}_cpu_float64 (__main__.TestBwdGradientsCPU) ... ok (0.1s)\n" for n in names)
    found = read(written(tmp_path, log), ops=[*OPS, "a.b", "a_b"])
    assert [r.op for r in found.cases] == ["nn.functional.max_pool2d", "a_b (ambiguous)"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.log", "", "no line of a test log"),
        ("a.log", LOG_2021.decode().encode("utf-16"), "must be UTF-8"),
        ("a.log", "test_a (m.C) ... ok\n", "has no times"),
        ("a.xml", "<testsuite><testcase", "not well-formed"),
        ("a.json", '{"test_a (m.C)": "long"}', "damaged"),
    ],
)
def test_unrecognised_input_is_an_error(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(written(tmp_path, content, name))


def test_memory_does_not_grow_with_the_log(tmp_path):
    def peak(lines):
        others = "".join(f"test_ops.py::TestCommon::test_other_{n} PASSED [0.01s]\n" for n in range(lines))
        path = written(tmp_path, LOG_2021 + others.encode())
        tracemalloc.start()
        try:
            assert len(read(path).cases) == 17
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(20_000) < 1.5 * peak(5_000)


@pytest.mark.parametrize("name", ["pytorch-rerun.log", "junit-rerun.xml"])
def test_pytorchs_reruns_are_flaky(name):
    (found,) = read(LOGS / name, ops=["sin"]).cases
    assert (found.op, found.outcome, found.cause, found.seconds) == ("sin", "skipped", "flaky", ())


def junit(*insides):
    case = '<testcase classname="tests.test_layers" name="test_a" time="0.1">{}</testcase>'
    return f"<testsuite>{''.join(map(case.format, insides))}</testsuite>"


@pytest.mark.parametrize(
    ("log", "flaky"),
    [
        ("NODE RERUN [ 50%]\nNODE PASSED [0.1s]", True),
        ("NODE RETRY [ 50%]\nNODE PASSED [0.1s]", True),
        ("NODE RERUN [ 50%]", True),
        ("NODE RERUN [9.0s]\nNODE PASSED [0.1s]", True),
        ("NODE PASSED [0.1s]\n== rerun test summary info ==\nRERUN NODE", True),
        ("NODE printed\n('RERUN', {'yellow': True}) [0.1s] [ 50%]\nNODE PASSED [0.1s]", True),
        ("[gw0] [ 50%] RERUN NODE \n[gw0] [ 50%] PASSED NODE \n0.1s call NODE", True),
        ("[gw0] [ 50%] ('RERUN', {'yellow': True}) [0.1s] NODE\n[gw0] [ 50%] PASSED [0.1s] NODE", True),
        ("NODE FAILED [0.1s]\nRetrying single test...\nNODE PASSED [0.1s]", True),
        ("test_a (tests.test_layers) ...     test_a failed - num_retries_left: 3\nNODE PASSED [0.1s]", True),
        (junit("", ""), True),
        (junit("<failure/>", ""), True),
        *((junit(f"<{tag}/>"), True) for tag in ("rerun", "rerunFailure", "rerunError", "flakyFailure", "flakyError")),
        ("NODE RERUN [0.1s]\nNODE FAILED [0.1s]\nFAILED NODE - why", False),
        (junit("", "<failure/>"), False),
        (junit("<failure/><rerunFailure/>"), False),
    ],
)
def test_a_rerun_test_is_flaky_unless_it_fails_in_the_end(tmp_path, log, flaky):
    found = read(written(tmp_path, log.replace("NODE", "tests/test_layers.py::test_a")), suite("test_a"), "full")
    assert [r.cause == "flaky" for r in found.cases] == [flaky]
    assert verdicts(found) == ["unproven" if flaky else "broken"]


def test_a_pass_in_another_log_does_not_clear_a_rerun(tmp_path):
    found = read(written(tmp_path, junit(""), "a.xml"), suite("test_a"), "full")
    assert verdicts(found) == ["remove"]
    assert verdicts(read(written(tmp_path, junit("", ""), "b.xml"), found, "full")) == ["unproven"]


def test_the_outcome_after_a_docstring(tmp_path):
    log = (LOGS / "unittest-docstring.log").read_text()
    timed = f"{log}0.100s     {log.splitlines()[0]}\n"
    assert summary(read(written(tmp_path, timed))) == {("fft.ifft", "float64"): ("pass", 0.1)}


@pytest.mark.parametrize("prefix", ["", "2024-05-01T10:00:00.1Z "])
@pytest.mark.parametrize(
    ("lines", "verdict"),
    [
        ("Checks it. ... ok", "remove"),
        ("Checks it. ... ok (0.100s)", "remove"),
        ("A test of conv (strided) ... ok", "remove"),
        ("FAILED once, like a.py::test_b did ... ok", "remove"),
        ("Checks it. ... a warning\nok", "remove"),
        ("Checks it. ... FAIL", "broken"),
        ("Is it ... ok ... ERROR", "broken"),
        ("Checks it. ... \n  UNIT (i=1)\nChecks it. ... FAIL", "broken"),
        ("Checks it. ... skipped 'was ... ok'", "unproven"),
        ("Checks it. ... expected failure", "unproven"),
        ("test_b (tests.test_layers.T.test_b) ... ok", "unproven"),
        ("something else\nok", "unproven"),
    ],
)
def test_a_docstring_hides_no_outcome(tmp_path, prefix, lines, verdict):
    log = f"UNIT\n{lines}\n0.100s     UNIT".replace("UNIT", "test_a (tests.test_layers.T.test_a)")
    path = written(tmp_path, "".join(f"{prefix}{line}\n" for line in log.splitlines()))
    assert verdicts(read(path, suite("T::test_a"), "full")) == [verdict]
