"""Kills scans at random moments, a third of them during --apply, and looks for anything left behind."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from gradaudit.scan import results_file

TEST = """import pytest, torch

@pytest.mark.skip(reason="too slow")
def test_it():
    assert torch.autograd.gradcheck(torch.sin, torch.ones(3, dtype=torch.float64, requires_grad=True))
"""
FILES = 8


def strays(token):
    found = psutil.process_iter(["environ", "status"])
    return [p for p in found if (p.info["environ"] or {}).get("KILLS") == token and p.info["status"] != "zombie"]


def one_run(wait, how):
    """`wait` returns when it is time for the signal."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "suite")
        folder.mkdir()
        sources = [folder / f"test_{number}.py" for number in range(FILES)]
        for source in sources:
            source.write_text(TEST)
        command = [sys.executable, "-m", "gradaudit", "scan", ".", "--apply", "--budget", "30s", "--out", "out"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        env = os.environ | {"KILLS": name, "TMPDIR": name}
        process = psutil.Popen(command, cwd=folder, env=env, start_new_session=True, **quiet)
        wait(process, folder)
        if process.poll() is None:
            os.killpg(process.pid, how)
        process.wait()
        psutil.wait_procs(strays(name), timeout=5)

        assert not strays(name)
        assert not [*folder.rglob("*.gradaudit"), *Path(name).glob("gradaudit-*")]
        (text,) = {source.read_text() for source in sources}  # all edited, or none
        assert text == TEST or ("pytest" not in text and text.endswith(TEST.partition("def")[2]))
        saved = folder / "out/results.json"
        state = (
            "no results yet" if not saved.exists() else "complete" if results_file.load(saved).complete else "partial"
        )
        return state, "untouched" if text == TEST else "applied"


def until_applying(process, folder):
    while process.poll() is None and not (folder / "out/unskip.patch").exists():
        time.sleep(0.001)
    time.sleep(random.uniform(0, 0.05))


def main(runs=50):
    random.seed(0)
    start = time.perf_counter()
    one_run(lambda process, _: process.wait(), signal.SIGKILL)
    whole = time.perf_counter() - start
    seen = Counter()
    for number in range(runs):
        wait = until_applying if number % 3 == 0 else lambda *_: time.sleep(random.uniform(0, whole))
        seen[one_run(wait, random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))] += 1
    print("| Results | Sources | Scans |\n|---|---|--:|")
    for (results, sources), number in sorted(seen.items()):
        print(f"| {results} | {sources} | {number} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
