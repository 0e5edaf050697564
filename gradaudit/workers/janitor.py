"""A small process that outlives its parent just long enough to kill the workers and delete their files.

A worker stuck in native code cannot notice that its parent was killed, so somebody else has to.
"""

import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from gradaudit.common.files import DRAFT


def kill_tree(pid: int, *, childless: bool = False) -> None:
    """Kills a worker's process group, and the descendants that have left it."""
    descendants = []
    with suppress(psutil.Error):
        descendants = [] if childless else psutil.Process(pid).children(recursive=True)
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()


def main(folders: str) -> None:
    """Reads a pid per line, negative once it is gone, until the parent's end of the pipe closes."""
    alive = set()
    for line in sys.stdin:
        pid = int(line)
        if pid > 0:
            alive.add(pid)
        else:
            alive.discard(-pid)
    for pid in alive:
        kill_tree(pid)
    scratch, out = json.loads(folders)
    shutil.rmtree(scratch, ignore_errors=True)
    with suppress(OSError):
        for draft in Path(out).glob(f".*{DRAFT}") if out else ():
            draft.unlink()
