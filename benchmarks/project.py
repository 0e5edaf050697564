"""Times every command on the project in the current folder, and runs its tests before and after the patches.

    python benchmarks/project.py OUT_FOLDER TEST_FILE...

The files are those with gradient checks. `scan` and `list` get no target; the others get these files.
"""

import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

PATCHES = ("unskip.patch", "review.patch", "switch.patch")
USUAL_LIMIT, LIMITS = 90, {"scan": 300, "patched": 150}  # seconds


def timed(name, *command, out):
    """Runs a module, and keeps its output under this name."""
    start = time.perf_counter()
    with (out / f"{name}.log").open("w") as log:
        process = subprocess.Popen([sys.executable, "-m", *map(str, command)], stdout=log, stderr=log)
        try:
            status = process.wait(LIMITS.get(name, USUAL_LIMIT))
        except subprocess.TimeoutExpired:
            process.terminate() if command[0] == "gradaudit" else process.send_signal(signal.SIGINT)
            process.wait()
            status = "stopped"
    print(f"| {name} | {time.perf_counter() - start:.1f} | {status} |", flush=True)


def tests_that(name, *arguments, out):
    """Runs pytest, and gives the tests that passed and those that failed."""
    timed(name, "pytest", "-p", "no:cacheprovider", f"--junitxml={out / name}.xml", *arguments, out=out)
    passed, failed = set(), set()
    for case in ElementTree.parse(out / f"{name}.xml").iter("testcase"):
        if case.find("skipped") is None:
            went_wrong = case.find("failure") is not None or case.find("error") is not None
            (failed if went_wrong else passed).add(f"{case.get('classname')}::{case.get('name')}")
    return passed, failed


def main(out, *files):
    out = Path(out).resolve()
    out.mkdir(parents=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a shell's background job would pass on as ignored
    print("| Command | Seconds | Exit status |\n|---|--:|--:|")
    passed, failed = tests_that("pytest", *files, out=out)
    _, failed_with_ours = tests_that("pytest --gradaudit", "--gradaudit", *files, out=out)
    timed("list", "gradaudit", "list", out=out)
    timed("scan", "gradaudit", "scan", "--out", out / "scan", out=out)
    timed("report", "gradaudit", "report", out / "scan", "--out", out / "report", out=out)
    timed("cover", "gradaudit", "cover", *files, "--out", out / "cover", out=out)
    database = f"{out / 'cover/recorded_ops.py'}:op_db"
    timed("fuzz", "gradaudit", "fuzz", database, "--examples", "10", "--seed", "0", "--out", out / "fuzz", out=out)

    applied = []
    try:
        for patch in (out / "scan" / name for name in PATCHES):
            if patch.exists():
                subprocess.run(["git", "apply", patch], check=True)
                applied.append(patch)
        passed_after, failed_after = tests_that("patched", *files, out=out) if applied else (passed, failed)
    finally:
        for patch in reversed(applied):
            subprocess.run(["git", "apply", "--reverse", patch], check=True)
    print(f"\nToday {len(passed)} tests pass and {len(failed)} fail.")
    print(f"Newly failing with --gradaudit: {sorted(failed_with_ours - failed)}")
    print(f"With {[patch.name for patch in applied]}, {len(passed_after - passed)} more pass.")
    print(f"Newly failing with them: {sorted(failed_after - failed)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
