"""What the terminal shows. Piped output is plain lines: no colour, no boxes, no progress bar."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich import progress as bars
from rich import table as grids
from rich.console import Console, JustifyMethod
from rich.text import Text

from gradaudit.names import count
from gradaudit.report import wording
from gradaudit.report.table import Own, Table, printable, shorten
from gradaudit.report.tables import Tables
from gradaudit.results.model import Outcome, Verdict
from gradaudit.scan import output
from gradaudit.scan.conclude import Conclusion

_COLOURS = {
    "broken": "bold red",
    "remove": "green",
    "narrow": "green",
    "switch": "cyan",
    "unproven": "yellow",
}
_MOST_ROWS = 60


def _print(line: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding))


def say(text: str = "", style: str = "") -> None:
    if sys.stdout.isatty():
        Console().print(Text(printable(text), style), soft_wrap=True)
    else:
        _print(printable(text))


def show(table: Table, most_rows: int | None = _MOST_ROWS) -> None:
    if not table.rows:
        return
    rows = [[shorten(printable(cell)) for cell in row] for row in table.rows[:most_rows]]
    say(table.title, "bold")
    if sys.stdout.isatty():
        grid = grids.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, name in enumerate(table.header):
            longest = max(len(row[index]) for row in rows)
            justify: JustifyMethod = "right" if index >= table.numbers_from else "left"
            grid.add_column(name, justify=justify, overflow="fold", min_width=longest if longest < 11 else None)
        for row, given in zip(rows, table.rows, strict=False):
            styles = (_COLOURS.get(cell, "") if isinstance(cell, Own) else "" for cell in given)
            grid.add_row(*(Text(cell, style) for cell, style in zip(row, styles, strict=True)))
        Console().print(grid)
    else:
        lines = [list(table.header), *rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            padded = (c.rjust(widths[i]) if i >= table.numbers_from else c.ljust(widths[i]) for i, c in enumerate(line))
            _print("  ".join(padded).rstrip())
    if left := len(table.rows) - len(rows):
        say(f"and {count(left, 'more row')}")
    say()


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function of what is being done, the steps done, and the steps in all (0 if unknown)."""
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
    )
    display = bars.Progress(
        *columns,
        bars.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        disable=not (sys.stderr.isatty() and sys.stdout.isatty()),
    )
    shown: dict[str, bars.TaskID] = {}

    def update(what: str, done: int, total: int) -> None:
        if what not in shown:
            for task in shown.values():
                display.remove_task(task)
            shown.clear()
            shown[what] = display.add_task(what, total=total or None)
        display.update(shown[what], completed=done)

    with display:
        yield update


def show_conclusion(conclusion: Conclusion, out: Path, applied: bool) -> None:
    tables = Tables(conclusion.results, conclusion.evidence)
    measured = sum(row.outcome is not Outcome.NOT_RUN for row in conclusion.results.cases)
    if not conclusion.decided or (measured <= _MOST_ROWS and conclusion.results.kind != "suite"):
        for table in tables.times():
            show(table)
    _show_markers(tables.markers(conclusion.decided))
    show(tables.failures(), 20)
    show(tables.empty_passes(), 10)
    for problem in conclusion.results.problems:
        say(f"Could not collect {problem}", "yellow")
    for sentence in wording.headline(conclusion):
        say(sentence, "bold")
    if applied:
        say(f"Applied the patch to {count(len(conclusion.unskip), 'file')}.")
    say(f"The report is {out / output.REPORT}")
    if (out / output.CHART).exists():
        say(f"The chart is {out / output.CHART}")
    show_steps(wording.next_steps(conclusion, out, applied))


def show_steps(steps: Iterable[tuple[str, str]]) -> None:
    for sentence, command in steps:
        say(sentence)
        _print(f"    {printable(command)}")


def _show_markers(table: Table) -> None:
    """Narrower than in the report: no folders and no reasons, and the notes below."""
    rows = [[verdict, place.rpartition("/")[2], on, *figures] for verdict, place, on, _, *figures, _ in table.rows]
    header = [name.removeprefix("Worst, ") for name in table.header if name not in ("Reason", "Note")]
    show(Table(table.title, header, rows, numbers_from=3))
    noted = zip(rows, table.rows[:_MOST_ROWS], strict=False)
    notes = [f"{row[1]}: {whole[-1]}" for row, whole in noted if whole[-1] and row[0] != Verdict.BROKEN]
    for line in [*notes, *[""] * bool(notes)]:
        say(line)
