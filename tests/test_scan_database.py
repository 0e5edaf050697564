"""Scans of a user's database, through the real command line."""

import json
import os
import shutil
import sys
from types import SimpleNamespace

import pytest

from tests.databases import database, outcomes, verdicts
from tests.helpers import FAKE_CLOCK, ROOT, git, gradaudit, project, run, saved

PLANTED = database("""
    def op(name, function=torch.sin, samples=small, **more):
        return OpInfo(name, samples, op=function, checks=["grad"], **more)

    def by_dtype(make):
        yield SampleInput(make(2000 if make.dtype.is_complex else 2))

    def lucky(x):
        return x.sin() if torch.initial_seed() == 0 else Wrong.apply(x)

    SHARED = DecorateInfo("skip", "too slow")
    COMPUTED = DecorateInfo("skip", "too slow")
    ELSEWHERE = DecorateInfo("skip", "too slow")
    others = [op("outsider", markers=[SHARED])]

    op_db = [
        op("quick", markers=[DecorateInfo("skip", "takes ages")]),
        op("pinned", markers=[DecorateInfo("fast_mode", "full mode is slow")]),
        op("uneven", plodding, by_dtype, dtypes=[torch.float64, torch.complex128], markers=[
            DecorateInfo("skip", "too slow"),
        ]),
        op("large", plodding, large, markers=[DecorateInfo("skip", "too slow")]),
        op("wrong", Wrong.apply, markers=[DecorateInfo("skip", "too slow")]),
        op("lucky", lucky, markers=[DecorateInfo("skip", "too slow")]),
        op("known", Wrong.apply, markers=[DecorateInfo("xfail", "wrong"), DecorateInfo("skip", "too slow")]),
        op("flaky", lambda x: os._exit(1), markers=[DecorateInfo("skip", "too slow, and flaky")]),
        op("insider", markers=[SHARED]),
        op("computed", markers=[COMPUTED if sys.argv else SHARED]),
        op("imported", markers=[ELSEWHERE]),
    ]
""")
SCAN = ["scan", "db.py:op_db", "--ci-devices", "cpu", "--budget", "2s"]
FILES = {
    "db.py": PLANTED,
    "unloaded.py": "from db import ELSEWHERE",
    "test_db.py": "from db import op_db\nfrom gradaudit import make_tests\ntest_it = make_tests(op_db)",
}
EXPECTED = {
    "quick": "remove",
    "pinned": "remove",
    "uneven": "narrow",
    "large": "switch",
    "wrong": "broken",
    "lucky": "broken",
    "known": "remove",
    "flaky": "ignored",
    "insider": "unproven",
    "computed": "unproven",
    "imported": "unproven",
}


@pytest.fixture(scope="module")
def scanned(tmp_path_factory):
    folder = project(tmp_path_factory.mktemp("db"), FILES)
    done = gradaudit(*SCAN, cwd=folder, status=1)
    return SimpleNamespace(folder=folder, results=saved(folder), stdout=done.stdout)


@pytest.fixture
def copy(scanned, tmp_path):
    return shutil.copytree(scanned.folder, tmp_path / "copy")


def test_verdicts(scanned):
    assert verdicts(scanned.results) == EXPECTED
    assert (scanned.folder / "db.py").read_bytes() == PLANTED


def test_only_what_a_verdict_needs_is_run(scanned):
    assert "flaky" not in outcomes(scanned.results)
    assert outcomes(scanned.results, "gradaudit") == {"large": "pass", "uneven": "pass"}


def test_the_results_file_has_the_contracts_fields(scanned):
    results = scanned.results
    (quick,) = (case for case in results["cases"] if case["id"] == "grad-quick-cpu-float64")
    assert results["format"] == 1
    assert [quick[key] for key in ("op", "check", "device", "dtype", "engine", "outcome")] == [
        *("quick", "grad", "cpu", "float64", "torch", "pass")
    ]
    assert len(quick["seconds"]) == 3
    assert results["environments"][quick["environment"]]["threads"] == 1


def test_after_apply_exactly_the_promised_tests_run(copy):
    gradaudit("report", "reports/gradaudit/results.json", "--apply", cwd=copy, status=1)
    lines = run(sys.executable, "-m", "pytest", "-v", "-k", "cpu", cwd=copy).stdout.splitlines()
    ran = {line.split("[")[1].split("]")[0]: line.split()[1] for line in lines if "::" in line and "SKIP" not in line}
    assert ran == {
        "grad-quick-cpu-float64": "PASSED",
        "grad-pinned-cpu-float64": "PASSED",
        "grad-uneven-cpu-float64": "PASSED",
        "grad-known-cpu-float64": "XFAIL",
    }


def test_another_budget_decides_again_and_leaves_no_old_patch(copy):
    gradaudit("report", "reports/gradaudit/results.json", "--budget", "0.001ms", cwd=copy, status=1)
    assert verdicts(saved(copy))["quick"] == "keep"
    assert sorted(path.name for path in (copy / "reports/gradaudit").iterdir()) == ["report.md", "results.json"]


def test_changed_sources_get_no_patch(tmp_path, scanned):
    results = scanned.results | {"root": str(tmp_path)}
    project(tmp_path, {"db.py": PLANTED + b"# edited\n", "old.json": json.dumps(results)})
    done = gradaudit("report", "old.json", "--apply", cwd=tmp_path, status=2)
    assert "changed" in done.stderr
    assert not (tmp_path / "reports/gradaudit/unskip.patch").exists()


def test_other_results_in_the_folder_are_set_aside(copy, scanned):
    for log in ("junit.xml", "pytest-durations.log"):
        gradaudit("report", ROOT / "tests/data/ci" / log, cwd=copy, status=1)
    assert json.loads((copy / "reports/gradaudit/earlier/results-1.json").read_text()) == scanned.results


def test_three_shards_give_the_verdicts_of_one_run(copy, scanned):
    for index in (1, 2, 3):
        earlier = ["--durations", "reports/gradaudit/results.json"]
        run(
            sys.executable,
            "-m",
            "gradaudit",
            *SCAN,
            "--shard",
            f"{index}/3",
            *earlier,
            "--out",
            index,
            cwd=copy,
            env=FAKE_CLOCK,
        )
    shards = [f"{index}/results.json" for index in (1, 2, 3)]
    assert all(outcomes(saved(copy, str(index))) for index in (1, 2, 3))
    whole = gradaudit("report", *shards, "--out", "all", cwd=copy, status=1)
    assert verdicts(saved(copy, "all")) == EXPECTED and "Missing" not in whole.stdout
    assert (copy / "all/unskip.patch").read_bytes() == (scanned.folder / "reports/gradaudit/unskip.patch").read_bytes()
    assert "Missing: shard 2/3" in run(sys.executable, "-m", "gradaudit", "report", *shards[::2], cwd=copy).stdout


def test_a_filter_never_shrinks_what_a_marker_covers(tmp_path):
    source = database("""
        SLOW = DecorateInfo("skip", "too slow", checks=["grad"])
        op_db = [OpInfo("sin", small, markers=[SLOW]), OpInfo("cos", small, markers=[SLOW])]
    """)
    config = '[tool.gradaudit]\ntarget = "db.py:op_db"\nci-devices = ["cpu"]\nops = ["cos"]\nbudget = 30'
    config += '\n[tool.gradaudit.scan]\nops = ["sin"]\n[tool.gradaudit.fuzz]\ntarget = "other.py:op_db"'
    project(tmp_path, {"db.py": source, "pyproject.toml": config})
    done = gradaudit("scan", "--fail-on-stale", cwd=tmp_path)
    assert verdicts(saved(tmp_path)) == {"sin, cos": "unproven"}
    assert "left out by the filters" in done.stdout
    gradaudit("scan", "--ops", "*", "--fail-on-stale", cwd=tmp_path, status=1)
    git("apply", "reports/gradaudit/unskip.patch", cwd=tmp_path)


def test_exhaustive_times_each_held_case_under_both_checkers(tmp_path):
    source = database("""
        op_db = [OpInfo("sin", small, markers=[DecorateInfo("skip", "too slow")]), OpInfo("cos", small)]
    """)
    gradaudit("scan", "db.py:op_db", "--exhaustive", "--budget", "0.001ms", cwd=project(tmp_path, {"db.py": source}))
    timed = {(c["op"], c["check"], c["engine"]) for c in saved(tmp_path)["cases"] if c["outcome"] == "pass"}
    assert timed == {("sin", check, engine) for check in ("grad", "gradgrad") for engine in ("torch", "gradaudit")}


def test_a_patch_that_would_do_more_than_it_promises_is_withheld(tmp_path):
    source = database("""
        held = [DecorateInfo("skip", "too slow")]
        op_db = [
            OpInfo("sin", small, markers=held),
            OpInfo("cos", small, markers=[DecorateInfo("skip", "wrong", active_if=bool(held))]),
        ]
    """)
    done = gradaudit(*SCAN, cwd=project(tmp_path, {"db.py": source}))
    assert "failed a trial: grad-cos-cpu-float64 would change" in done.stdout
    assert not (tmp_path / "reports/gradaudit/unskip.patch").exists()


def test_low_precisions_run_with_our_checker(tmp_path):
    source = database(
        'op_db = [OpInfo("sin", small), OpInfo("wrong", small, op=Wrong.apply), OpInfo("fft.fft", small)]'
    )
    options = ["--all", "--dtype", "bfloat16", "--check", "grad"]
    gradaudit(*SCAN, *options, cwd=project(tmp_path, {"db.py": source}), status=1)
    assert outcomes(saved(tmp_path)) == {}
    assert outcomes(saved(tmp_path), "gradaudit") == {"sin": "pass", "wrong": "fail", "fft.fft": "skipped"}


@pytest.mark.cuda
def test_a_spoilt_gpu_costs_one_case(tmp_path):
    source = database("""
        def asserts(x):
            return x[torch.tensor([99], device=x.device)]

        def too_large(x):
            return x + torch.empty(1 << 45, device=x.device).sum()

        functions = [torch.sin, asserts, torch.cos, too_large, torch.exp]
        op_db = [OpInfo(f.__name__, small, op=f, checks=["grad"]) for f in functions]
    """)
    project(tmp_path, {"db.py": source})
    gradaudit(
        "scan", "db.py:op_db", "--all", "--device", "cuda", "--budget", "20s", cwd=tmp_path, status=1, env=os.environ
    )
    assert outcomes(saved(tmp_path)) == {
        "sin": "pass",
        "asserts": "error",
        "cos": "pass",
        "too_large": "out_of_memory",
        "exp": "pass",
    }
