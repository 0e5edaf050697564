"""Applies a patch in place."""

import pickle
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from gradaudit.common.errors import InputError
from gradaudit.common.files import site_packages, write_all
from gradaudit.source.patch import Changes
from gradaudit.workers.launch import python_command


def apply_patch(root: Path, changes: Changes) -> None:
    """Changes every file or none."""
    if site_packages(root):
        raise InputError(
            f"--apply never edits installed packages ({root}). Run `git apply` on the patch in a checkout."
        )
    for path, change in changes.items():
        if not (root / path).is_file() or (root / path).read_bytes() != change.old:
            raise InputError(f"{path} has changed since it was scanned, so nothing was applied. Scan again.")
    _write_detached({(root / path).resolve(): change.new for path, change in changes.items()})


def _write_detached(contents: Mapping[Path, bytes]) -> None:
    """Writes in a process of its own, which finishes the job even if this one is killed between two files."""
    command = python_command(_write_from_stdin)
    writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    problem = writer.communicate(pickle.dumps(contents))[0].decode()
    if problem or writer.returncode:
        raise InputError(problem or "The process that writes the files was stopped.")


def _write_from_stdin(_: str) -> None:
    try:
        write_all(pickle.load(sys.stdin.buffer))
    except InputError as error:
        sys.stdout.buffer.write(str(error).encode())
    except (EOFError, pickle.UnpicklingError):  # the parent was killed before it had said everything
        pass
