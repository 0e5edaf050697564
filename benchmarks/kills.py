"""Kills `scan` and `cover` at random moments, a third of them as they write, and looks for anything left behind."""

import json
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

MARK = '@pytest.mark.skip(reason="too slow")\n'
TEST = f"""import pathlib, subprocess, torch
import pytest

class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, g: 2 * g)

def test_untidy():
    pathlib.Path("cache.txt").write_text("litter")
    subprocess.Popen(["sleep", "60"], start_new_session=True)
    Double.apply(torch.ones(3, requires_grad=True))

{MARK}def test_it():
    assert torch.autograd.gradcheck(torch.sin, torch.ones(3, dtype=torch.float64, requires_grad=True))
"""
PATCHED = TEST.replace(MARK, "").replace("import pytest\n", "")
FILES = 8
# Each command's arguments, and the first file that it writes once its work is done.
COMMANDS = {"scan": (["--apply", "--budget", "30s"], "unskip.patch"), "cover": ([], "cover.json")}


def strays(token):
    found = psutil.process_iter(["environ", "status"])
    return [p for p in found if (p.info["environ"] or {}).get("KILLS") == token and p.info["status"] != "zombie"]


def state_of(out):
    """Reads the results, which must be whole if they are there."""
    if (out / "results.json").exists():
        return "complete" if results_file.load(out / "results.json").complete else "partial"
    if (out / "cover.json").exists():
        assert len(json.loads((out / "cover.json").read_text())["backwards"]) == FILES
        return "complete"
    return "no results yet"


def one_run(command, delay, how, *, from_writing=False):
    """Sends the signal `delay` seconds after the start, or after the command has begun to write."""
    options, first_written = COMMANDS[command]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "suite")
        folder.mkdir()
        sources = [folder / f"test_{number}.py" for number in range(FILES)]
        for source in sources:
            source.write_text(TEST)
        process = psutil.Popen(
            [sys.executable, "-m", "gradaudit", command, ".", *options, "--out", "out"],
            cwd=folder,
            env=os.environ | {"KILLS": name, "TMPDIR": name},
            start_new_session=True,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        while from_writing and process.poll() is None and not (folder / "out" / first_written).exists():
            time.sleep(0.001)
        if psutil.wait_procs([process], timeout=delay)[1]:
            os.killpg(process.pid, how)
        process.wait()
        psutil.wait_procs(strays(name), timeout=5)

        assert not strays(name)
        assert not [*folder.rglob("*.gradaudit"), *Path(name).glob("gradaudit-*")]
        assert set(folder.iterdir()) - {folder / "out"} == set(sources)
        (text,) = {source.read_text() for source in sources}  # all edited, or none
        assert text in (TEST, PATCHED)
        return state_of(folder / "out"), "untouched" if text == TEST else "applied"


def main(runs=50):
    random.seed(0)
    print("| Command | Results | Sources | Runs |\n|---|---|---|--:|")
    for command in COMMANDS:
        start = time.perf_counter()
        assert one_run(command, None, signal.SIGKILL)[0] == "complete"
        whole = time.perf_counter() - start
        seen = Counter()
        for number in range(runs):
            from_writing = number % 3 == 0
            delay = random.uniform(0, 0.05 if from_writing else whole)
            how = random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
            seen[one_run(command, delay, how, from_writing=from_writing)] += 1
        for (results, sources), number in sorted(seen.items()):
            print(f"| `{command}` | {results} | {sources} | {number} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
