"""Turns changed files into a patch that `git apply` takes."""

import difflib
import io
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

_CONTEXT = 3  # lines


class Change(NamedTuple):
    old: bytes
    new: bytes
    creates: bool = False  # whether the file is new


Changes = Mapping[str, Change]


def diff(changes: Changes, beside: Sequence[Changes] = ()) -> bytes:
    """Writes the patch. Its context stops short of the edits of the patches `beside` it, so that all apply."""
    files = ((path, [other[path] for other in beside if path in other]) for path in sorted(changes))
    return b"".join(line for path, others in files for line in _diff_file(path, changes[path], others))


def clashes(patch: Changes, other: Changes) -> list[str]:
    """Finds the files in which two patches edit with no line between them. git then applies only one."""
    return [path for path in patch if path in other and _gap(patch[path], other[path]) < 1]


def _gap(change: Change, other: Change) -> int:
    pairs = product(_edited_lines(change), _edited_lines(other))
    return min((max(c - b, a - d) for (a, b), (c, d) in pairs), default=_CONTEXT)


def _diff_file(path: str, change: Change, others: Sequence[Change]) -> Iterator[bytes]:
    context = min([_CONTEXT, *(gap for other in others if (gap := _gap(change, other)) > 0)])
    old, new = (f"{side}/{path}".encode() for side in "ab")
    tab = b"\t" if " " in path else b""
    yield b"diff --git %s %s\n" % (old, new)
    if change.creates:
        yield b"new file mode 100644\n"
        old = b"/dev/null"
    for line in difflib.diff_bytes(difflib.unified_diff, *_lines(change), old + tab, new + tab, n=context):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _lines(change: Change) -> tuple[list[bytes], list[bytes]]:
    """Splits both versions as git does, at \\n alone."""
    return io.BytesIO(change.old).readlines(), io.BytesIO(change.new).readlines()


def _edited_lines(change: Change) -> list[tuple[int, int]]:
    steps = difflib.SequenceMatcher(None, *_lines(change)).get_opcodes()
    return [(start, end) for kind, start, end, _, _ in steps if kind != "equal"]
