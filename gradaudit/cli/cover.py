"""The command `cover`: its options, read and checked."""

import re
from pathlib import Path
from typing import Annotated

import typer

from gradaudit.cli import options as o
from gradaudit.common.errors import InputError


def cover(
    context: typer.Context,
    target: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TESTS]...", show_default=False, help="Paths of tests. Default: the project's suite."),
    ] = None,
    also: Annotated[
        list[str] | None, o.repeatable("--also", "MODULE:NAME", "Record this function or torch.nn.Module too.")
    ] = None,
    fail_under: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="Exit with 1 if checks reach less of the backwards.")
    ] = None,
    deliberate: Annotated[
        list[str] | None,
        o.repeatable("--deliberate", "NAME=REASON", "This backward is not meant to be the derivative."),
    ] = None,
    test_timeout: Annotated[str, typer.Option(metavar="TIME", help="A test that takes longer is killed.")] = "10m",
    timeout: Annotated[str, typer.Option(metavar="TIME", help="A replayed call that takes longer is a hang.")] = "10s",
    memory: o.Memory = "4G",
    jobs: o.Jobs = None,
    out: o.Out = o.DEFAULT_OUT,
) -> None:
    """List the hand-written backwards that no check reaches; check them on the calls that the tests make."""
    from gradaudit.cover import run
    from gradaudit.targets.kinds import kind_of
    from gradaudit.targets.records import TargetSpec

    options = run.Options(
        also=tuple(dict.fromkeys(map(_importable, also or ()))),
        deliberate=dict(map(_declaration, deliberate or ())),
        fail_under=None if fail_under is None else _percentage(fail_under),
        test_timeout=o.seconds("--test-timeout", test_timeout),
        timeout=o.seconds("--timeout", timeout),
        memory=o.size("--memory", memory),
        jobs=jobs,
        out=out,
        command=context.obj.command,
    )
    cwd, paths = str(Path.cwd()), list(dict.fromkeys(target or ()))
    for path in list(paths):
        if not Path(path).exists():
            if "::" in path:
                raise InputError(f"Give the file of {path} as the path, and choose tests after --, with -k.")
            if path in context.obj.words or not kind_of(TargetSpec(path, cwd)).has_ops:
                raise InputError(f"There is no {path}. Give the paths of a pytest suite.")
            paths.remove(path)  # a database that pyproject.toml names for the other commands
    name, *more = paths or [""]
    raise typer.Exit(run.cover(TargetSpec(name, cwd, context.obj.pytest_args, more=tuple(more)), options))


def _importable(name: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name):
        raise InputError(f"--also takes module:name, such as my_package.layers:Attention, not {name!r}.")
    return name


def _declaration(text: str) -> tuple[str, str]:
    name, _, reason = (part.strip() for part in text.partition("="))
    if not (name and reason):
        raise InputError(f"A deliberate backward needs a name and a reason, such as Round=straight-through: {text!r}.")
    return name, reason


def _percentage(text: str) -> float:
    found = re.fullmatch(r"(\d{1,3}(?:\.\d*)?) ?%?", text.strip())
    if not found or float(found[1]) > 100:
        raise InputError(f"--fail-under takes a percentage from 0 to 100, not {text!r}.")
    return float(found[1])
