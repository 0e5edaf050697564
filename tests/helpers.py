"""Runs the real command line in a folder of the test's own."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
GRADAUDIT = [sys.executable, "-m", "gradaudit"]
NO_GPU = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
FAKE_CLOCK = NO_GPU | {"PYTHONPATH": str(ROOT / "tests/fake_clock")}


def run(*command, cwd, env=NO_GPU):
    return subprocess.run(list(map(str, command)), cwd=cwd, env=env, text=True, capture_output=True, timeout=400)


def gradaudit(*args, cwd, status=0, env=None):
    """Runs as on a machine with no GPU, and a scan by the fake clock, unless `env` says otherwise."""
    env = env or (FAKE_CLOCK if args[0] == "scan" else NO_GPU)
    done = run(*GRADAUDIT, *args, cwd=cwd, env=env)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def git(*args, cwd):
    done = run("git", *args, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


def project(folder, files):
    """A git repository with these files. Text is dedented; bytes are written as they are."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode())
    git("init", "-q", cwd=folder)
    return folder


def saved(folder, out="reports/gradaudit"):
    return json.loads((folder / out / "results.json").read_text())


def notes(folder):
    return {marker["subject"]: marker["note"] for marker in saved(folder)["markers"]}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
