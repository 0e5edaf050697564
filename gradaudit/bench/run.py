"""What `bench` and `compare` do, from the first worker to the exit status."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gradaudit.bench import comparison, records, report
from gradaudit.bench.axes import Axes
from gradaudit.bench.records import Bench
from gradaudit.bench.session import Effort, Session
from gradaudit.bench.verdicts import alpha, can_tell, enough_processes, judge, shared_cases
from gradaudit.common import store
from gradaudit.common.errors import INTERRUPTED, InputError
from gradaudit.common.files import write_all
from gradaudit.render import terminal
from gradaudit.render.terminal import Progress
from gradaudit.targets.database.kind import DatabaseLoading
from gradaudit.targets.records import TargetSpec
from gradaudit.workers.machines import environments, local_slots
from gradaudit.workers.pool import LOAD_LIMITS, Pool, Recipe
from gradaudit.workers.remote import RemoteModule

if TYPE_CHECKING:
    from gradaudit.bench.worker import cases as worker_cases
    from gradaudit.bench.worker import points as worker_points
else:
    worker_cases = RemoteModule("gradaudit.bench.worker.cases")
    worker_points = RemoteModule("gradaudit.bench.worker.points")

RESULTS, PARTIAL, REPORT = "bench.json", "bench.partial.json", "bench.md"
_SAVE_SECONDS = 5


def bench(spec: TargetSpec, axes: Axes, effort: Effort, out: Path, command: str) -> int:
    if effort.timeout < 3 * effort.min_time:
        raise InputError("--timeout must be at least three times --min-time, or no case could finish.")
    try:
        with Pool(out) as pool, terminal.progress() as progress:
            progress("Loading the target", 0, 0)
            session, planned = _plan(pool, spec, axes, effort)
            results = _run(session, replace(planned, command=command), out / PARTIAL, progress)
    except KeyboardInterrupt as stop:
        print("Interrupted.", *stop.args, file=sys.stderr)
        return INTERRUPTED
    _publish(results, out)
    report.show(results)
    terminal.say(f"The report is {out / REPORT}")
    return int(any(row.outcome.failed for row in results.cases))


def compare(before_path: Path, after_path: Path, min_change: float) -> int:
    before, after = (records.load(path / RESULTS if path.is_dir() else path) for path in (before_path, after_path))
    changes = judge(before, after, min_change)
    regressed = any(change.verdict.regression for change in changes)
    shared = shared_cases(before, after)
    enough = [can_tell(c.before, c.after, alpha(shared)) for c in changes if c.before and c.after and c.ratio]
    if enough and not any(enough) and not regressed:
        raise InputError(
            "These runs have too few samples for any change to be significant. "
            f"Run both to the end, with --processes {enough_processes(shared)} or more."
        )
    print(comparison.markdown(before, after, changes, min_change), end="")
    return int(regressed)


def _plan(pool: Pool, spec: TargetSpec, axes: Axes, effort: Effort) -> tuple[Session, Bench]:
    loading = DatabaseLoading(spec, fast_job=True)  # torch's slow-gradcheck job shrinks samples
    slots = local_slots(pool, 1, axes.selection.devices)
    by_device = {slot.device: slot for slot in reversed(slots)}
    recipe = Recipe(loading, worker_cases.warm)
    with by_device["cpu"].lease(recipe) as worker:
        points = worker.call(worker_points.list_points, LOAD_LIMITS, axes.selection, axes.tag)
    cases = axes.cases(points, sorted(by_device))
    found = environments(slots, recipe, {row.device for row in cases})
    machines = {device: replace(machine, threads=None) for device, machine in found.items()}
    planned = Bench(kind="bench", target=spec.name, environments=machines, cases=cases)
    return Session(cases, points, by_device, recipe, axes.tag, effort), planned


def _run(session: Session, planned: Bench, partial: Path, progress: Progress) -> Bench:
    """Runs the cases, and saves as it goes: beside the last complete run and not over it."""
    saved = time.monotonic()

    def so_far() -> Bench:
        return replace(planned, cases=list(session.rows.values()), findings=session.findings)

    def step(what: str, done: int, total: int) -> None:
        nonlocal saved
        progress(what, done, total)
        if time.monotonic() - saved > _SAVE_SECONDS:
            store.save(so_far(), partial)
            saved = time.monotonic()

    try:
        store.save(planned, partial)  # a folder that cannot be written is met before the work
        session.run(step)
    except KeyboardInterrupt:
        store.save(so_far(), partial)
        raise KeyboardInterrupt(f"The samples so far are in {partial}.") from None
    results = replace(so_far(), complete=True)
    store.save(results, partial)
    return results


def _publish(results: Bench, out: Path) -> None:
    try:
        store.set_aside(out / RESULTS)
        (out / PARTIAL).replace(out / RESULTS)
    except OSError as error:
        raise InputError(f"Cannot write {out / RESULTS}: {error.strerror}. The results are in {PARTIAL}.") from error
    write_all({out / REPORT: report.markdown(results).encode(errors="replace")})
