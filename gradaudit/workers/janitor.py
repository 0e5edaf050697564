"""A small process that outlives its parent just long enough to kill the workers and delete their files.

A worker stuck in native code cannot notice that its parent was killed, so somebody else has to.
"""

import json
import os
import shutil
import signal
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from gradaudit.common.files import DRAFT
from gradaudit.workers.litter import remove_saved


def kill_tree(pid: int, *, childless: bool = False) -> None:
    """Kills a worker's process group, and the descendants that have left it.

    The worker goes last, since it adopts the orphans of those that are killed.
    """
    if not childless:
        with suppress(psutil.Error):
            (worker := psutil.Process(pid)).suspend()
            kill_descendants(worker)
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def kill_descendants(parent: psutil.Process, spared: Collection[int] = ()) -> None:
    """Kills them until no new one appears. The `spared` keep their own descendants too."""
    seen: set[psutil.Process] = set()
    while found := set(_descendants(parent, spared)) - seen:
        seen |= found
        for process in found:
            with suppress(psutil.Error):
                process.kill()


def _descendants(parent: psutil.Process, spared: Collection[int]) -> Iterator[psutil.Process]:
    for child in parent.children():
        if child.pid not in spared:
            yield child
            with suppress(psutil.Error):
                yield from child.children(recursive=True)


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
    remove_saved(Path(scratch))
    shutil.rmtree(scratch, ignore_errors=True)
    with suppress(OSError):
        for draft in Path(out).glob(f".*{DRAFT}") if out else ():
            draft.unlink()
