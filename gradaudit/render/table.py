"""A table, drawn the same in markdown and in the terminal. Users' text stays text in both."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_INERT = re.compile(r"[A-Za-z0-9]+(?:(?:[._/-]|::?|, | )[A-Za-z0-9]+)*")
_LONGEST_CELL = 300


class Unquoted(str):
    """Text of ours, which needs no quoting."""


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers_from: int = 99  # the first column that is aligned to the right
    folded: bool = False
    styles: Mapping[str, str] = field(default_factory=dict)  # in a terminal, of the unquoted cells with this text


def without_column(table: Table, name: str) -> Table:
    place = table.header.index(name)
    return replace(
        table,
        header=[*table.header[:place], *table.header[place + 1 :]],
        rows=[[*row[:place], *row[place + 1 :]] for row in table.rows],
        numbers_from=table.numbers_from - 1 if place < table.numbers_from else table.numbers_from,
    )


def printable(text: str) -> str:
    """Puts text on one line, with nothing that a terminal would act on."""
    line = " ".join(text.split("\n")).strip()
    return _CONTROL.sub(lambda found: found.group().encode("unicode_escape").decode(), line)


def shorten(text: str, most: int = _LONGEST_CELL) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def quote(text: str) -> str:
    """Writes markdown that shows the text as it is: no markup, no HTML, no mention and no link."""
    if isinstance(text, Unquoted):
        return text
    line = shorten(printable(text))
    if not line or (_INERT.fullmatch(line) and "www." not in line):
        return line
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    pad = " " if "`" in line else ""
    return f"{fence}{pad}{line}{pad}{fence}"


def to_markdown(table: Table, most_rows: int | None = None) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(quote(cell).replace("|", "\\|") for cell in cells) + " |"

    rows = table.rows[:most_rows]
    rule = "|" + "".join("--:|" if i >= table.numbers_from else "---|" for i in range(len(table.header)))
    body = "\n".join([line([*map(Unquoted, table.header)]), rule, *map(line, rows)])
    if left := len(table.rows) - len(rows):
        body += f"\n\n{left:,} more rows are left out to fit a GitHub comment. The JSON results have them all."
    if table.folded:
        return f"<details><summary>{table.title}</summary>\n\n{body}\n\n</details>"
    return f"### {table.title}\n\n{body}"
