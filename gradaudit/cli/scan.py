"""The commands `scan`, `list` and `report`: their options, read and checked."""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from gradaudit.cli import options as o
from gradaudit.common.errors import InputError


def scan(
    context: typer.Context,
    target: o.TargetNames = None,
    ops: o.Ops = None,
    check: o.Checks = None,
    dtype: o.Dtypes = None,
    device: o.Devices = None,
    budget: o.Budget = "1s",
    total_budget: o.TotalBudget = None,
    ci_devices: o.CiDevices = None,
    rehearsal: o.Rehearsal = "60s",
    everything: Annotated[bool, typer.Option("--all", help="Measure every selected case, marked or not.")] = False,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Time each case under both checkers, even if no verdict needs it.")
    ] = False,
    timeout: Annotated[
        str,
        typer.Option(
            metavar="TIME", help="The limit of a test as it runs today; with --all or --exhaustive, of any run."
        ),
    ] = "60s",
    memory: o.Memory = "4G",
    engine: Annotated[
        Literal["torch", "gradaudit", "both"],
        typer.Option(help="both: torch's checker, then ours on the rest."),
    ] = "both",
    jobs: o.Jobs = None,
    slow_mark: o.SlowMarks = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Run only this part of the scan.")] = None,
    durations: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Earlier results, to balance the shards by.")
    ] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run the cases on this Ray cluster.")] = None,
    out: o.Out = o.DEFAULT_OUT,
    apply: o.Apply = False,
    chart: o.Chart = False,
    fail_on_stale: o.FailOnStale = False,
) -> None:
    """Audit the gradient checks, and time what markers hold back; write the patches and the report.

    Arguments after -- go to pytest.
    """
    from gradaudit.cli.target import target_spec
    from gradaudit.scan import run
    from gradaudit.scan.finish import Finish
    from gradaudit.scan.records import Engine, Policy
    from gradaudit.scan.session import Options
    from gradaudit.targets.selection import Selection

    policy = Policy(
        budget=o.seconds("--budget", budget or ""),
        total_budget=None if total_budget is None else o.seconds("--total-budget", total_budget),
        ci_devices=o.devices(ci_devices),
        rehearsal=o.seconds("--rehearsal", rehearsal or ""),
    )
    options = Options(
        selection=Selection(tuple(ops or ()), o.names(check), o.names(dtype), o.names(device)),
        policy=policy,
        out=out,
        engines=tuple(Engine) if engine == "both" else (Engine(engine),),
        everything=everything,
        exhaustive=exhaustive,
        timeout=o.seconds("--timeout", timeout),
        memory=o.size("--memory", memory),
        shard=None if shard is None else _shard(shard),
        durations=run.durations(durations) if durations else {},
        command=context.obj.command,
    )
    if options.thorough and options.timeout < policy.budget:
        raise InputError("--timeout must be at least --budget, or no case could be shown to be too slow.")
    spec = target_spec(target or (), context.obj, o.names(slow_mark))
    raise typer.Exit(
        run.scan(spec, options, jobs, ray, Finish(out=out, apply=apply, chart=chart, fail_on_stale=fail_on_stale))
    )


def list_markers(
    context: typer.Context, target: o.TargetNames = None, ops: o.Ops = None, slow_mark: o.SlowMarks = None
) -> None:
    """Show the markers and what they cover. Runs no case."""
    from gradaudit.cli.target import target_spec
    from gradaudit.scan import run
    from gradaudit.targets.selection import Selection

    run.list_markers(target_spec(target or (), context.obj, o.names(slow_mark)), Selection(tuple(ops or ())))


def report(
    context: typer.Context,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Results files and CI logs.")],
    budget: o.Budget = None,
    total_budget: o.TotalBudget = None,
    ci_devices: o.CiDevices = None,
    rehearsal: o.Rehearsal = None,
    log_mode: Annotated[
        Literal["full", "fast", "unpinned"] | None,
        typer.Option(help="The mode that the logs ran in; unpinned is full, with the fast-mode pins taken out."),
    ] = None,
    log_device: Annotated[
        Literal["cpu", "cuda"], typer.Option(help="The device of logged tests whose names give none.")
    ] = "cpu",
    out: o.Out = o.DEFAULT_OUT,
    apply: o.Apply = False,
    chart: o.Chart = False,
    fail_on_stale: o.FailOnStale = False,
) -> None:
    """Merge results files and CI logs, and decide again. Times no case.

    Budgets and CI devices default to those of the first results file.
    """
    from gradaudit.scan import run
    from gradaudit.scan.finish import Finish

    policy = {
        "budget": None if budget is None else o.seconds("--budget", budget),
        "total_budget": None if total_budget is None else o.seconds("--total-budget", total_budget),
        "ci_devices": o.devices(ci_devices),
        "rehearsal": None if rehearsal is None else o.seconds("--rehearsal", rehearsal),
    }
    given = {name: value for name, value in policy.items() if value}
    finish = Finish(out=out, apply=apply, chart=chart, fail_on_stale=fail_on_stale)
    raise typer.Exit(run.report(files, given, log_mode, log_device, context.obj.command, finish))


def _shard(text: str) -> tuple[int, int]:
    from gradaudit.scan.records import MAX_SHARDS

    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= MAX_SHARDS:
        raise InputError(f"--shard takes i/n with 1 <= i <= n <= {MAX_SHARDS:,}, such as 2/3, not {text!r}.")
    return int(found[1]), int(found[2])
