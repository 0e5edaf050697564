"""The command `fuzz`: its options, read and checked."""

from typing import Annotated

import typer

from gradaudit.cli import options as o


def fuzz(
    context: typer.Context,
    target: o.DatabaseName = "opinfos",
    ops: o.Ops = None,
    time: Annotated[str, typer.Option("--time", metavar="TIME", help="The budget of the whole run.")] = "60s",
    examples: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Stop sooner, after this many examples of each op.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Repeats a search. Default: a new one.")] = None,
    device: o.Devices = None,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="A call that takes longer is a hang.")] = "10s",
    memory: o.Memory = "4G",
    jobs: o.Jobs = None,
    out: o.Out = o.DEFAULT_OUT,
) -> None:
    """Search for wrong gradients, crashes and hangs; write a failing test for each."""
    from gradaudit.cli.target import database_spec
    from gradaudit.fuzz import run
    from gradaudit.targets.selection import Selection

    options = run.Options(
        Selection(tuple(ops or ()), devices=o.names(device)),
        seconds=o.seconds("--time", time),
        examples=examples,
        seed=seed,
        timeout=o.seconds("--timeout", timeout),
        memory=o.size("--memory", memory),
        jobs=jobs,
        out=out,
        command=context.obj.command,
    )
    raise typer.Exit(run.fuzz(database_spec(target, context.obj), options))
