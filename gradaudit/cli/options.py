"""The options that several commands share, and how their values are read."""

import re
import shlex
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from gradaudit.common.errors import InputError, require_known
from gradaudit.ops.dtypes import DEVICES

DEFAULT_OUT = Path("reports/gradaudit")
_SECONDS = {"": 1, "s": 1, "ms": 1e-3, "m": 60, "min": 60, "h": 3600}
_BYTES = {"m": 2**20, "g": 2**30, "t": 2**40}
_LONGEST = 7 * 24 * 3600
_NUMBER = r"(\d{1,12}\.?\d*|\.\d+) ?"


class Invocation(NamedTuple):
    words: tuple[str, ...]
    pytest_args: tuple[str, ...]

    @property
    def command(self) -> str:
        return shlex.join(["gradaudit", *self.words])


def repeatable(flag: str, metavar: str, text: str) -> object:
    return typer.Option(flag, metavar=metavar, help=f"{text} Repeatable.", show_default=False)


TargetNames = Annotated[
    list[str] | None,
    typer.Argument(
        show_default=False,
        help="torch, module:name, file.py:name or the paths of a pytest suite. Default: the project's suite.",
    ),
]
DatabaseName = Annotated[
    str, typer.Argument(show_default=False, help="torch, module:name or file.py:name. Default: the built-in database.")
]
Ops = Annotated[list[str] | None, repeatable("--ops", "GLOB", "Only these ops or tests.")]
Checks = Annotated[list[str] | None, repeatable("--check", "NAME", "Only this check, such as gradgrad.")]
Dtypes = Annotated[list[str] | None, repeatable("--dtype", "NAME", "Default: float64 and complex128.")]
Devices = Annotated[list[str] | None, repeatable("--device", "NAME", "cpu or cuda. Default: those present.")]
SlowMarks = Annotated[
    list[str] | None,
    repeatable("--slow-mark", "NAME", "Another pytest mark that means slow; fast_mode for pins with no comment."),
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")]
Jobs = Annotated[int | None, typer.Option(metavar="N", min=1, max=1024, help="CPU workers. Default: one per core.")]
Memory = Annotated[str, typer.Option(metavar="SIZE", help="The memory that one case may take.")]
Budget = Annotated[str | None, typer.Option(metavar="TIME", help="The time that one case may take in CI.")]
TotalBudget = Annotated[str | None, typer.Option(metavar="TIME", help="The CI time that the patch may add.")]
Rehearsal = Annotated[
    str | None, typer.Option(metavar="TIME", help="How long the whole suite may run with a patch, to show it green.")
]
CiDevices = Annotated[
    str | None,
    typer.Option(metavar="LIST", help="Where CI runs. Default: cpu,cuda; for a suite, where it was collected."),
]
Apply = Annotated[bool, typer.Option("--apply", help="Also apply unskip.patch to your files.")]
Chart = Annotated[bool, typer.Option("--chart", help="Also draw chart.png. Needs matplotlib.")]
FailOnStale = Annotated[bool, typer.Option("--fail-on-stale", help="Exit with 1 if a marker could go or shrink.")]


def seconds(flag: str, text: str) -> float:
    found = re.fullmatch(rf"{_NUMBER}([a-z]*)", text.strip())
    if not found or found[2] not in _SECONDS or not 1e-6 <= float(found[1]) * _SECONDS[found[2]] <= _LONGEST:
        raise InputError(f"{flag} takes a time above zero and up to a week, such as 1s, 500ms or 2m, not {text!r}.")
    return round(float(found[1]) * _SECONDS[found[2]], 6)


def size(flag: str, text: str) -> int:
    found = re.fullmatch(rf"{_NUMBER}([mgt])(?:i?b)?", text.strip().lower())
    if not found or float(found[1]) * _BYTES[found[2]] < 1:
        raise InputError(f"{flag} takes a size above zero, such as 4G or 500M, not {text!r}.")
    return int(float(found[1]) * _BYTES[found[2]])


def percent(flag: str, text: str) -> float:
    found = re.fullmatch(rf"{_NUMBER}%", text.strip())
    if not found:
        raise InputError(f"{flag} takes a percentage, such as 10%, not {text!r}.")
    return float(found[1]) / 100


def names(values: list[str] | None) -> tuple[str, ...]:
    """Reads the names of a repeated option, with commas allowed too."""
    return tuple(dict.fromkeys(name.strip() for value in values or () for name in value.split(",")))


def devices(text: str | None) -> tuple[str, ...]:
    found = names(None if text is None else [text])
    require_known("device", found, DEVICES)
    return found
