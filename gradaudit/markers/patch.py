"""Turns changed files into a patch that `git apply` takes, or writes them in place."""

import difflib
import io
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import NamedTuple

from gradaudit.files import write_all_detached
from gradaudit.names import InputError


class Change(NamedTuple):
    old: bytes
    new: bytes


Changes = Mapping[str, Change]


def site_packages(path: Path) -> Path | None:
    """The folder of installed packages that holds `path`, if one does."""
    return next((p for p in (path, *path.parents) if p.name in ("site-packages", "dist-packages")), None)


def diff(changes: Changes, beside: Changes) -> bytes:
    """`beside` is another patch of the same files. Context stops short of its edits, so both apply."""
    return b"".join(line for path in sorted(changes) for line in _diff_file(path, changes[path], beside.get(path)))


def touch(change: Change, other: Change) -> bool:
    """Whether two edits of a file have no line between them. git then applies only one."""
    return _gap(change, other) < 1


def _gap(change: Change, other: Change) -> int:
    return min(max(c - b, a - d) for (a, b), (c, d) in product(_edited_lines(change), _edited_lines(other)))


def _diff_file(path: str, change: Change, other: Change | None) -> Iterator[bytes]:
    context = min(3, _gap(change, other)) if other else 3
    old, new = (f"{side}/{path}".encode() for side in "ab")
    tab = b"\t" * (" " in path)
    yield b"diff --git %s %s\n" % (old, new)
    for line in difflib.diff_bytes(difflib.unified_diff, *_lines(change), old + tab, new + tab, n=context):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _lines(change: Change) -> tuple[list[bytes], list[bytes]]:
    """git ends a line at \\n alone."""
    return io.BytesIO(change.old).readlines(), io.BytesIO(change.new).readlines()


def _edited_lines(change: Change) -> list[tuple[int, int]]:
    steps = difflib.SequenceMatcher(None, *_lines(change)).get_opcodes()
    return [(start, end) for kind, start, end, _, _ in steps if kind != "equal"]


def apply(root: Path, changes: Changes) -> None:
    """Change every file or none."""
    if site_packages(root):
        raise InputError(
            f"--apply never edits installed packages ({root}). Run `git apply` on the patch in a checkout."
        )
    for path, change in changes.items():
        if not (root / path).is_file() or (root / path).read_bytes() != change.old:
            raise InputError(f"{path} has changed since it was scanned, so nothing was applied. Scan again.")
    write_all_detached({(root / path).resolve(): change.new for path, change in changes.items()})
