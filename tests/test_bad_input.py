"""Each mistake gets one line that names it, and exit status 2."""

import sys

import pytest

from gradaudit.common import store
from tests.databases import database
from tests.helpers import NO_GPU, gradaudit, project, run
from tests.records import marker, results, row


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    files = {
        "db.py": database("op_db = [OpInfo('sin', small)]\ntwice = op_db + [OpInfo('sin', small)]\nnumbers = [1]"),
        "raises.py": "x = 1\nraise KeyError('no such kernel')",
        "crashes.py": "import ctypes; ctypes.string_at(0)",
        "notes.txt": "nothing here",
        "empty/.keep": "",
        "bad/conftest.py": "import missing_package",
        "future.json": '{"format": 2}',
        "config/pyproject.toml": "[tool.gradaudit]\nbudgit = 1",
    }
    folder = project(tmp_path_factory.mktemp("bad"), files)
    rows = [row("a/cpu/float64")]
    store.save(results([marker(rows)], rows), folder / "good.json")
    store.save(results([marker(rows)], []), folder / "gutted.json")
    store.save(results([], rows, torch="2.11.0"), folder / "older.json")
    store.save(results([], rows, sources={"db.py": "other"}), folder / "edited.json")
    (folder / "cut.json").write_bytes((folder / "good.json").read_bytes()[:300])
    return folder


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("scan --ops fft.ftt", "Did you mean fft.fft"),
        ("scan --dtype flaot64", "Did you mean float64"),
        ("scan --check grid", "Did you mean grad"),
        ("scan --ci-devices cpu,gpu", "Unknown device 'gpu'"),
        ("scan --budget 1x", "--budget takes a time"),
        ("scan --budget 0", "--budget takes a time"),
        ("scan --memory lots", "--memory takes a size"),
        ("scan --shard 4/3", "--shard takes i/n"),
        ("scan torhc", "Did you mean torch"),
        ("scan -- -k x", "are for pytest"),
        ("scan missing.py:op_db", "There is no missing.py"),
        ("scan db.py:op_db --device cuda", "no CUDA GPU"),
        ("scan db.py:op_db --out notes.txt/out", "Cannot write to notes.txt/out"),
        ("list db.py:opdb", "Did you mean op_db"),
        ("list db.py:numbers", "must be a list of"),
        ("list db.py:twice", "Two ops are named sin"),
        ("list raises.py:op_db", "KeyError: 'no such kernel' (raises.py, line 2)"),
        ("list crashes:op_db", "Segmentation fault"),
        ("list empty", "collected no tests"),
        ("list bad", "missing_package"),
        ("list empty -- --no-such-option", "unrecognized arguments: --no-such-option"),
        ("report absent.json", "Cannot read absent.json"),
        ("report cut.json", "cut.json is damaged"),
        ("report gutted.json", "gutted.json is damaged"),
        ("report future.json", "Upgrade gradaudit"),
        ("report notes.txt", "has no line of a test log"),
        ("report good.json older.json", "different torch releases, 2.13.0 and 2.11.0"),
        ("report good.json edited.json", "db.py differs"),
    ],
)
def test_one_clear_message(folder, command, message):
    done = gradaudit(*command.split(), cwd=folder, status=2)
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert not (folder / "reports").exists()


def test_a_mistyped_setting(folder):
    assert "Did you mean budget" in gradaudit("scan", cwd=folder / "config", status=2).stderr


def test_help_imports_no_torch(tmp_path):
    done = run(sys.executable, "-X", "importtime", "-m", "gradaudit", "--help", cwd=tmp_path)
    assert "scan" in done.stdout and "typer" in done.stderr
    assert " torch" not in done.stderr


def test_when_torch_moves_its_test_modules_only_the_torch_target_stops(folder, tmp_path):
    project(tmp_path, {"sitecustomize.py": "import sys; sys.modules['torch.testing._internal.common_utils'] = None"})
    env = NO_GPU | {"PYTHONPATH": str(tmp_path)}
    assert "private test modules" in gradaudit("list", "torch", cwd=folder, env=env, status=2).stderr
    gradaudit("scan", "db.py:op_db", "--all", "--out", tmp_path, cwd=folder, env=env)


def test_a_results_file_over_the_limit(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(store.MAX_BYTES + 1)
    (line,) = gradaudit("report", "huge.json", cwd=tmp_path, status=2).stderr.splitlines()
    assert "huge.json is over 1 GB" in line


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
@pytest.mark.parametrize("spare_mb", [10, 50], ids=["while reading", "while decoding"])
def test_a_results_file_too_large_for_memory(tmp_path, spare_mb):
    store.save(results([], [row("a/cpu/float64", id=f"case {n}") for n in range(80_000)]), tmp_path / "big.json")
    code = f"""
import resource, runpy
import gradaudit.cli, gradaudit.scan.run
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + ({spare_mb} << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
runpy.run_module("gradaudit", run_name="__main__")
"""
    done = run(sys.executable, "-c", code, "report", "big.json", cwd=tmp_path)
    assert done.returncode == 2, done.stderr
    (line,) = done.stderr.splitlines()
    assert line.startswith("Error: ") and "memory" in line  # which allocation fails first varies
