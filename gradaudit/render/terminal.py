"""What the terminal shows. Piped output is plain lines: no colour, no boxes, no progress bar."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich import box
from rich import progress as bars
from rich import table as grids
from rich.console import Console, JustifyMethod
from rich.text import Text

from gradaudit.common.words import count
from gradaudit.render.table import Table, Unquoted, printable, shorten

MOST_ROWS = 60
QUIET_SECONDS = 30.0

Progress = Callable[[str, int, int], None]  # what is being done, the steps done, and the steps in all (0 if unknown)


def _print(line: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding))


def say(text: str = "", style: str = "") -> None:
    if sys.stdout.isatty():
        Console().print(Text(printable(text), style), soft_wrap=True)
    else:
        _print(printable(text))


def show(table: Table, most_rows: int | None = MOST_ROWS) -> None:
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
            styles = (table.styles.get(cell, "") if isinstance(cell, Unquoted) else "" for cell in given)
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
def _signs_of_life() -> Iterator[Progress]:
    latest, ended = [""], threading.Event()

    def update(what: str, done: int, total: int) -> None:
        latest[0] = f"{what}: {done:,} of {total:,}" if total else what

    def tell() -> None:
        while not ended.wait(QUIET_SECONDS):
            print(printable(latest[0]), file=sys.stderr, flush=True)

    threading.Thread(target=tell, daemon=True).start()
    try:
        yield update
    finally:
        ended.set()


@contextmanager
def progress() -> Iterator[Progress]:
    """Shows a progress bar for as long as the block runs or, where the output is piped, a line now and then."""
    if not (sys.stderr.isatty() and sys.stdout.isatty()):
        with _signs_of_life() as tell:
            yield tell
        return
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


def show_steps(steps: Iterable[tuple[str, str]]) -> None:
    for sentence, command in steps:
        say(sentence)
        _print(f"    {printable(command)}")
