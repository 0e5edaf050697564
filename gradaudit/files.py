"""Writes files whole or not at all."""

import hashlib
import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from gradaudit.launch import python_command
from gradaudit.names import InputError

DRAFT = ".gradaudit"  # ends the name of a file that is still being written


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read_unchanged(root: Path, hashes: Mapping[str, str]) -> dict[str, bytes]:
    """The files' contents; nothing at all if one is missing or has changed."""
    files = {}
    for name, sha in hashes.items():
        if not os.access(root / name, os.R_OK) or digest(data := (root / name).read_bytes()) != sha:
            return {}
        files[name] = data
    return files


def write_all(contents: Mapping[Path, bytes]) -> None:
    """Write every file beside its place first, so that a full disk is met before anything is replaced."""
    drafts = {path: path.with_name(f".{path.name}{DRAFT}") for path in contents}
    try:
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(contents[path])
            if path.exists():
                shutil.copymode(path, draft)
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        for draft in drafts.values():
            if draft.is_file():
                draft.unlink()


def write_all_detached(contents: Mapping[Path, bytes]) -> None:
    """In a process of its own, which finishes the job even if this one is killed between two files."""
    command = python_command(f"{__name__}:_write_from_stdin")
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
