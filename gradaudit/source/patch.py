"""Turns changed files into a patch that `git apply` takes."""

import difflib
import io
from collections.abc import Iterator, Mapping
from itertools import product
from typing import NamedTuple


class Change(NamedTuple):
    old: bytes
    new: bytes


Changes = Mapping[str, Change]


def diff(changes: Changes, beside: Changes) -> bytes:
    """Writes the patch. Its context stops short of the edits of the patch `beside` it, so that both apply."""
    return b"".join(line for path in sorted(changes) for line in _diff_file(path, changes[path], beside.get(path)))


def touch(change: Change, other: Change) -> bool:
    """Whether two edits of a file have no line between them. git then applies only one."""
    return _gap(change, other) < 1


def _gap(change: Change, other: Change) -> int:
    return min(max(c - b, a - d) for (a, b), (c, d) in product(_edited_lines(change), _edited_lines(other)))


def _diff_file(path: str, change: Change, other: Change | None) -> Iterator[bytes]:
    context = min(3, _gap(change, other)) if other else 3
    old, new = (f"{side}/{path}".encode() for side in "ab")
    tab = b"\t" if " " in path else b""
    yield b"diff --git %s %s\n" % (old, new)
    for line in difflib.diff_bytes(difflib.unified_diff, *_lines(change), old + tab, new + tab, n=context):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _lines(change: Change) -> tuple[list[bytes], list[bytes]]:
    """Splits both versions as git does, at \\n alone."""
    return io.BytesIO(change.old).readlines(), io.BytesIO(change.new).readlines()


def _edited_lines(change: Change) -> list[tuple[int, int]]:
    steps = difflib.SequenceMatcher(None, *_lines(change)).get_opcodes()
    return [(start, end) for kind, start, end, _, _ in steps if kind != "equal"]
