"""Opens an `if` around checks: its header goes, and its body moves left."""

import ast
import re
from collections.abc import Iterator

from gradaudit.source.parsed import Edit, Source
from gradaudit.source.reasons import About, classify
from gradaudit.source.removal import reason_comment


def opened(source: Source, guard: ast.If) -> Iterator[Edit]:
    first = guard.body[0]
    if classify(source.comment_above(guard.lineno)) is About.TIME:
        yield reason_comment(source, guard.lineno)
    if source.before(first).strip():  # the body stands on the header's line
        yield Edit(source.start(guard), source.start(first))
        return
    colon = re.compile(r"(?:[\s\\)]|#.*)*:").match(source.text, source.end(guard.test))
    assert colon
    below = next(number for number, start in enumerate(source.starts, 1) if start > colon.end())
    comment = source.comment_after(colon.end())
    if comment and classify(comment) is not About.TIME:
        yield Edit(source.start(guard), source.text.index("#", colon.end()))
    else:
        yield Edit(source.starts[guard.lineno - 1], source.starts[below - 1])
    if classify(source.comment_above(first.lineno)) is About.TIME:
        yield reason_comment(source, first.lineno)
    outer, inner = source.indent(guard.lineno), source.indent(first.lineno)
    strings = (node for node in ast.walk(guard) if isinstance(node, ast.Constant | ast.JoinedStr))
    in_strings = {number for node in strings for number in range(node.lineno + 1, (node.end_lineno or 0) + 1)}
    for number in range(below, (guard.end_lineno or 0) + 1):
        if number not in in_strings and source.lines[number - 1].startswith(inner):
            start = source.starts[number - 1]
            yield Edit(start + len(outer), start + len(inner))
