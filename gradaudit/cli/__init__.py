"""The command line. It imports neither torch nor, until a command runs, the rest of gradaudit."""

import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from gradaudit.cli import bench, cover, fuzz, scan
from gradaudit.cli.config import defaults
from gradaudit.cli.options import Invocation
from gradaudit.common.errors import InputError
from gradaudit.workers import heap

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command()(scan.scan)
app.command("list")(scan.list_markers)
app.command()(scan.report)
app.command()(cover.cover)
app.command()(fuzz.fuzz)
app.command()(bench.bench)
app.command()(bench.compare)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gradaudit {version('gradaudit')}")
        raise typer.Exit


@app.callback()
def _start(
    context: typer.Context,
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Brings back the PyTorch gradient checks that were skipped for being too slow."""
    context.default_map = defaults(context)


def main() -> None:
    heap.grow()
    words = sys.argv[1:]
    cut = words.index("--") if "--" in words else len(words)
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) is signal.SIG_DFL:  # stop as Ctrl-C does, unless nohup said otherwise
            signal.signal(number, signal.default_int_handler)
    try:
        app(words[:cut], prog_name="gradaudit", obj=Invocation(tuple(words), tuple(words[cut + 1 :])))
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except MemoryError:
        print("Error: There is not enough memory for these results.", file=sys.stderr)
        sys.exit(2)
