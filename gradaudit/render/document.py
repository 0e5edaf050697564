"""The parts that every command's markdown report is made of."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence

from gradaudit.common.records import Environment
from gradaudit.render.table import Table, printable, shorten, to_markdown

COMMENT_LIMIT = 65_536  # GitHub's, in characters


def block(commands: Sequence[str]) -> str:
    text = "\n".join(shorten(printable(command), 2000) for command in commands)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}sh\n{text}\n{fence}"


def machines(environments: Mapping[str, Environment]) -> Table:
    """Tabulates the machines. Threads are shown only where they are the same for all of a machine's cases."""
    header = ["Machine", "Hardware", "System", "Python", "torch", "gradaudit", "Threads"]
    if not any(e.threads for e in environments.values()):
        header.remove("Threads")
    rows = [
        [name, e.hardware, e.system, e.python, e.torch, e.gradaudit, str(e.threads or "")][: len(header)]
        for name, e in environments.items()
    ]
    return Table("Machines", header, rows)


def document(parts: Sequence[str | Table], most_rows: int | None = None) -> str:
    """Joins the parts that are not empty."""
    drawn = (part if isinstance(part, str) else to_markdown(part, most_rows) if part.rows else "" for part in parts)
    return "\n\n".join(filter(None, drawn)) + "\n"


def fit_comment(parts: Sequence[str | Table]) -> str:
    """Writes the document as one comment, with its longest tables cut short if need be."""
    possible = range(COMMENT_LIMIT // 10)  # no row is shorter than ten characters
    whole = document(parts, possible.stop)
    if len(whole) <= COMMENT_LIMIT:
        return whole
    most = bisect_right(possible, COMMENT_LIMIT, key=lambda rows: len(document(parts, rows))) - 1
    return document(parts, max(0, most))
