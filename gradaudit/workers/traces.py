"""Inside a worker: makes the files that a run creates tell whose they are.

Python's own file operations go into a journal. Native code and child processes inherit a umask instead, under which
the group cannot read what others can. Nobody chooses that mode.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

MADE, TOUCHED = b"+", b"~"  # before a path in the journal: the run created it, or changed what was there
ORIGINALS = "originals"  # the folder for what a run has overwritten: beside its journal, and later among the output
IMPORTS = "imports"  # the journal of what loading makes. Any case may need that, so it lasts as long as the scan
_LARGEST_ORIGINAL = 100 << 20
_GROUP_READS, _OTHERS_READ = 0o040, 0o004
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_NEW_PATH = {"os.mkdir": 0, "os.link": 1, "os.symlink": 1, "sqlite3.connect": 0}  # its place among the arguments
_IN_A_FOLDER = ("os.remove", "os.mkdir")  # their last argument is a folder's descriptor
_EVENTS = frozenset({"open", "os.rename", "os.remove", "os.truncate", *_NEW_PATH})

_open: list["_Journal"] = []


def is_signed(mode: int) -> bool:
    return mode & (_GROUP_READS | _OTHERS_READ) == _OTHERS_READ


@contextmanager
def tracing(journal: Path) -> Iterator[None]:
    _install()
    os.umask((umask := os.umask(0o077)) | _GROUP_READS)
    with journal.open("ab", buffering=0) as file:
        _open.append(_Journal(file.fileno(), journal.with_name(ORIGINALS)))
        try:
            yield
        finally:
            _open.pop()
            os.umask(umask)


@cache
def _install() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and _open:
            with suppress(TypeError, ValueError, OSError):  # a descriptor, or a path that the call will refuse
                _open[-1].note(event, arguments)

    sys.addaudithook(hook)


class _Journal:
    """Is written before each operation, so that it is whole whenever the process is killed."""

    def __init__(self, descriptor: int, originals: Path) -> None:
        self._descriptor, self._originals = descriptor, originals
        self._made: set[Path] = set()
        self._is_copying = False

    def note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._is_copying or (event == "open" and not arguments[2] & _WRITES):
            return
        path = _absolute(arguments[_NEW_PATH.get(event, 0)], arguments[-1] if event in _IN_A_FOLDER else -1)
        if event == "os.rename":
            self._rename(path, _absolute(arguments[1]))
        elif not os.path.lexists(path):
            self._write(MADE, path)
        elif path not in self._made and path.is_file():
            self._write(TOUCHED, path)
            if not (event == "open" and arguments[2] & os.O_APPEND):
                self._keep_original(path)

    def _rename(self, source: Path, target: Path) -> None:
        if source in self._made and (target in self._made or not os.path.lexists(target)):
            for path in [path for path in self._made if path.is_relative_to(source)]:
                self._write(MADE, target / path.relative_to(source))
        elif source in self._made or not is_signed(source.lstat().st_mode):
            self._made.discard(target)
            self._write(TOUCHED, target)
            self._keep_original(target)
            if source not in self._made:
                self._write(TOUCHED, source)
                self._keep_original(source)

    def _write(self, what: bytes, path: Path) -> None:
        if what == MADE:
            self._made.add(path)
        os.write(self._descriptor, what + bytes(path) + b"\0")

    def _keep_original(self, path: Path) -> None:
        """A test that means to put a file back cannot, if it is killed first."""
        copy = self._originals / path.relative_to(path.anchor)
        if path.is_file() and path.stat().st_size <= _LARGEST_ORIGINAL and not copy.exists():
            self._is_copying = True
            try:
                with suppress(OSError):
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(path, copy)
            finally:
                self._is_copying = False


def _absolute(name: Any, folder: int = -1) -> Path:
    """`folder` is the descriptor of the one that the name starts at, as `shutil.rmtree` gives it."""
    path = Path(f"/dev/fd/{folder}" if folder >= 0 else "", os.fsdecode(name)).absolute()
    return path.parent.resolve() / path.name
