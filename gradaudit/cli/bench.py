"""The commands `bench` and `compare`: their options, read and checked."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from gradaudit.cli import options as o


def bench(
    context: typer.Context,
    target: o.DatabaseName = "opinfos",
    ops: o.Ops = None,
    tag: Annotated[Literal["short", "long"], typer.Option(help="Which grids to run.")] = "short",
    mode: Annotated[
        list[str] | None,
        o.repeatable("--mode", "NAME", "plain, no_grad, inference_mode, train or backward. Default: all."),
    ] = None,
    device: o.Devices = None,
    dtype: Annotated[list[str] | None, o.repeatable("--dtype", "NAME", "Default: float32, or else complex64.")] = None,
    autocast: Annotated[
        list[str] | None, o.repeatable("--autocast", "NAME", "off (the default), bfloat16 or float16.")
    ] = None,
    threads: Annotated[list[str] | None, o.repeatable("--threads", "N", "CPU threads. Default: 1.")] = None,
    backend: Annotated[
        list[str] | None, o.repeatable("--backend", "NAME", "auto (the default), native, mkldnn, nnpack or cudnn.")
    ] = None,
    processes: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=100, help="Fresh processes for each case. Default: 10; on CUDA, 5 or more."
        ),
    ] = None,
    min_time: Annotated[str, typer.Option(metavar="TIME", help="How long each process times each case.")] = "20ms",
    timeout: Annotated[str, typer.Option(metavar="TIME", help="The limit of one case in one process.")] = "60s",
    memory: o.Memory = "4G",
    out: o.Out = o.DEFAULT_OUT,
) -> None:
    """Time each op with gradients off and on; write bench.json and bench.md."""
    from gradaudit.bench import run
    from gradaudit.bench.axes import Axes
    from gradaudit.bench.session import Effort
    from gradaudit.cli.target import database_spec
    from gradaudit.targets.selection import Selection

    axes = Axes.parse(
        Selection(tuple(ops or ()), (), o.names(dtype), o.names(device)),
        tag,
        modes=o.names(mode),
        autocasts=o.names(autocast),
        threads=o.names(threads),
        backends=o.names(backend),
    )
    effort = Effort(
        processes, o.seconds("--min-time", min_time), o.seconds("--timeout", timeout), o.size("--memory", memory)
    )
    raise typer.Exit(run.bench(database_spec(target, context.obj), axes, effort, out, context.obj.command))


def compare(
    before: Annotated[Path, typer.Argument(metavar="BEFORE.json", help="The baseline: a bench.json.")],
    after: Annotated[Path, typer.Argument(metavar="AFTER.json", help="The bench.json to judge.")],
    min_change: Annotated[str, typer.Option(metavar="PERCENT", help="The smallest change that counts.")] = "15%",
) -> None:
    """Print a before-and-after table in markdown. Exit with 1 on a regression."""
    from gradaudit.bench import run

    raise typer.Exit(run.compare(before, after, o.percent("--min-change", min_change)))
