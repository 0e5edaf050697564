"""Opens an `if` around checks: its header goes, and its body moves left."""

import ast
import re
from collections.abc import Iterator

from gradaudit.source.parsed import Edit, Source
from gradaudit.source.reasons import mentions_time


def time_comment(source: Source, line: int) -> Edit:
    """Deletes the comment above a line if it speaks of time. A guard with any other cause is never opened."""
    if not mentions_time(source.comment_above(line)):
        return Edit(0, 0)
    return Edit(source.starts[source.comment_lines(line).start - 1], source.starts[line - 1])


def opened(source: Source, guard: ast.If) -> Iterator[Edit]:
    first = guard.body[0]
    if source.before(first).strip():  # the body stands on the header's line
        yield Edit(source.start(guard), source.start(first))
        return
    colon = re.compile(r"(?:[\s\\)]|#.*)*:").match(source.text, source.end(guard.test))
    assert colon
    below = next(number for number, start in enumerate(source.starts, 1) if start > colon.end())
    comment = source.comment_after(colon.end())
    if comment and not mentions_time(comment):
        yield Edit(source.start(guard), source.text.index("#", colon.end()))
    else:
        yield Edit(source.starts[guard.lineno - 1], source.starts[below - 1])
    yield time_comment(source, first.lineno)
    outer, inner = source.indent(guard.lineno), source.indent(first.lineno)
    strings = (node for node in ast.walk(guard) if isinstance(node, ast.Constant | ast.JoinedStr))
    in_strings = {number for node in strings for number in range(node.lineno + 1, (node.end_lineno or 0) + 1)}
    for number in range(below, (guard.end_lineno or 0) + 1):
        if number not in in_strings and source.lines[number - 1].startswith(inner):
            start = source.starts[number - 1]
            yield Edit(start + len(outer), start + len(inner))
