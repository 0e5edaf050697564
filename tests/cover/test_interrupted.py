"""A run that is stopped, at a place where it waits for that."""

import json
import subprocess
import sys

import pytest

from tests.helpers import NO_GPU, project, wait_for

FILES = {
    "pyproject.toml": "",
    "test_ops.py": """
        import os, threading
        import torch

        def stand(place):
            if os.environ["PLACE"] == place:
                with open(os.environ["SIGN"], "w") as sign:
                    sign.write("here")
                threading.Event().wait()

        class First(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: 2 * x)
            backward = staticmethod(lambda ctx, g: 2 * g)

        class Second(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: 2 * x)
            backward = staticmethod(lambda ctx, g: stand("replays"))

        def test_checks():
            torch.autograd.gradcheck(First.apply, torch.randn(3).double().requires_grad_())

        def test_calls():
            open("litter.txt", "w").close()
            Second.apply(torch.randn(3))
            stand("tests")
    """,
}


@pytest.mark.parametrize(
    ("place", "first", "passed"),
    [("tests", "not_replayed", 1), ("replays", "agrees", 2)],
)
def test_an_interrupted_run_reports_what_it_has(tmp_path, place, first, passed):
    (folder := tmp_path / "project").mkdir()
    (sign := tmp_path / "sign").touch()
    command = [sys.executable, "-m", "gradaudit", "cover", "--jobs", "1", "--timeout", "10m", "--out", "out"]
    env = {**NO_GPU, "PLACE": place, "SIGN": str(sign)}
    with subprocess.Popen(command, cwd=project(folder, FILES), env=env) as process:
        try:
            wait_for(sign.read_text)
        finally:
            process.terminate()
    record = json.loads((folder / "out/cover.json").read_text())
    rows = [(row["name"], row["checked"], row["replay"]) for row in record["backwards"]]
    assert rows == [("First", True, first), ("Second", False, "not_replayed")]
    assert process.returncode == 130 and record["partial"] and record["tests"]["passed"] == passed
    assert "Partial" in (folder / "out/cover.md").read_text()
    assert not (folder / "out/recorded_ops.py").exists() and not (folder / "litter.txt").exists()
