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


def together(patches: Sequence[Changes]) -> Changes:
    """Gives the files as they are once all the patches, which do not clash, have been applied."""
    merged = {}
    for path in {path for patch in patches for path in patch}:
        changes = [patch[path] for patch in patches if path in patch]
        lines = _lines(changes[0])[0]
        for start, end, new in sorted((edit for change in changes for edit in _edits(change)), reverse=True):
            lines[start:end] = new
        merged[path] = changes[0]._replace(new=b"".join(lines))
    return dict(sorted(merged.items()))


def _gap(change: Change, other: Change) -> int:
    pairs = product(_edits(change), _edits(other))
    return min((max(c - b, a - d) for (a, b, _), (c, d, _) in pairs), default=_CONTEXT)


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


def _edits(change: Change) -> list[tuple[int, int, list[bytes]]]:
    """Lists the ranges of old lines that change, each with the lines that take its place."""
    old, new = _lines(change)
    steps = difflib.SequenceMatcher(None, old, new).get_opcodes()
    return [(start, end, new[first:last]) for kind, start, end, first, last in steps if kind != "equal"]
