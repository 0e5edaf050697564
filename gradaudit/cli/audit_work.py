"""What `scan`, `list` and `report` do, from the first worker to the exit status."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from gradaudit.cli.setup import INTERRUPTED, local_slots
from gradaudit.files import write_all
from gradaudit.markers import patch
from gradaudit.names import InputError, count
from gradaudit.report import markdown, terminal, wording
from gradaudit.report.tables import marker_list
from gradaudit.results import store
from gradaudit.results.logs.formats import kind_of
from gradaudit.results.logs.reader import LogMode, LogReader
from gradaudit.results.merge import merge
from gradaudit.results.model import Outcome, Results, TargetSpec
from gradaudit.run.pool import Pool
from gradaudit.run.slots import Seat, Slot
from gradaudit.scan import output
from gradaudit.scan.conclude import Conclusion, conclude
from gradaudit.scan.session import Options, Scan
from gradaudit.scan.survey import survey, with_twins
from gradaudit.selection import Selection
from gradaudit.targets import load


@dataclass(frozen=True)
class Finish:
    """What to do with a conclusion."""

    out: Path
    apply: bool
    chart: bool
    fail_on_stale: bool

    def __post_init__(self) -> None:
        if self.chart and not find_spec("matplotlib"):
            raise InputError("--chart needs matplotlib: pip install matplotlib")

    def __call__(self, conclusion: Conclusion) -> int:
        notes = (wording.note(d, conclusion.results, conclusion.evidence) for d in conclusion.decisions)
        judged = {d.marker.key: (d.verdict, note) for d, note in zip(conclusion.decisions, notes, strict=True)}
        markers = [replace(m, verdict=judged[m.key][0], note=judged[m.key][1]) for m in conclusion.results.markers]
        store.save(replace(conclusion.results, markers=markers), self.out / output.RESULTS)
        files = {
            output.REPORT: markdown.render(conclusion).encode(),
            output.UNSKIP: patch.diff(conclusion.unskip, beside=conclusion.switch),
            output.SWITCH: patch.diff(conclusion.switch, beside=conclusion.unskip),
        }
        if self.chart:
            from gradaudit.report.chart import draw

            files[output.CHART] = draw(conclusion)
        write_all({self.out / name: data for name, data in files.items() if data})
        stale = conclusion.edits
        applied = False
        try:
            if self.apply and stale:
                if conclusion.root is None:
                    raise InputError("The scanned sources have changed or are not here, so nothing was applied.")
                cwd = Path.cwd()
                if not cwd.is_relative_to(conclusion.root) and str(cwd) != conclusion.results.target.cwd:
                    raise InputError(f"The scanned sources are in {conclusion.root}. Run --apply there.")
                patch.apply(conclusion.root, conclusion.unskip)
                applied = True
        finally:
            terminal.show_conclusion(conclusion, self.out, applied)
        failed = any(row.outcome.failed for row in conclusion.results.cases)
        return int(failed or (self.fail_on_stale and bool(stale)))


def durations(path: Path) -> dict[str, float]:
    seconds: dict[str, float] = Counter()  # type: ignore[assignment]
    for row in store.load(path).cases:
        if row.outcome is not Outcome.NOT_RUN:
            seconds[row.id] += sum(row.seconds)
    return dict(seconds)


@contextmanager
def _slots(
    pool: Pool, spec: TargetSpec, options: Options, jobs: int | None, ray: str | None
) -> Iterator[tuple[Sequence[Slot], Sequence[Slot]]]:
    """All slots, and those to survey: one of each kind."""
    asked = options.selection.devices
    if not asked and not options.everything and options.policy.ci_devices == ("cpu",):
        asked = ("cpu",)
    if ray is None:
        seats = local_slots(pool, spec, jobs, asked)
        yield seats, list({seat.device: seat for seat in seats}.values())
        return
    if not find_spec("ray"):
        raise InputError("--ray needs Ray: pip install ray")
    from gradaudit.run.cluster import cluster_slots

    with cluster_slots(ray, jobs, asked) as slots:
        yield slots, [Seat(pool), *slots]


def scan(spec: TargetSpec, options: Options, jobs: int | None, ray: str | None, finish: Finish) -> int:
    with Pool(options.out) as pool:
        with terminal.progress() as progress:
            progress("Loading the target", 0, 0)
            with _slots(pool, spec, options, jobs, ray) as (slots, kinds):
                run = Scan(survey(kinds, spec, options.selection.dtypes), slots, options)
                if run.resumed:
                    print(f"Resuming an interrupted scan, with {count(run.resumed, 'result')}.", file=sys.stderr)
                try:
                    results = run.run(progress)
                except KeyboardInterrupt:
                    saved = options.out / output.RESULTS
                    print(f"Results so far are in {saved}. Run the same command to resume.", file=sys.stderr)
                    return INTERRUPTED
            progress("Trying the patch", 0, 0)
            conclusion = conclude(results, Seat(pool))
        return finish(conclusion)


def list_markers(spec: TargetSpec, selection: Selection) -> None:
    with Pool() as pool, terminal.progress() as progress:
        progress("Loading the target", 0, 0)
        results = survey([Seat(pool)], spec)
    selection.require_cases(results.cases)
    if selection.ops:
        chosen = {row.id for row in results.cases if selection.has(row)}
        results = replace(results, markers=[m for m in results.markers if not chosen.isdisjoint(m.covers)])
    terminal.show(marker_list(results), most_rows=None)
    for line in (*(f"Could not collect {problem}" for problem in results.problems), *wording.census(results)):
        terminal.say(line)
    terminal.show_steps(wording.hints(results))


def report(
    files: Sequence[Path],
    policy: Mapping[str, object],
    log_mode: LogMode | None,
    log_device: str,
    command: str,
    finish: Finish,
) -> int:
    files = [path / output.RESULTS if path.is_dir() else path for path in files]
    saved = {str(path): store.load(path) for path in files if kind_of(path) == "results"}
    nothing = Results(
        kind="torch",
        target=TargetSpec("CI logs", ""),
        torch="",
        root="",
        sources={},
        complete=True,
        markers=[],
        cases=[],
    )
    results = merge(saved) if saved else nothing
    results = replace(results, policy=replace(results.policy, **policy), commands=(*results.commands, command))
    results = with_twins(results, results.policy.ci_devices)
    with Pool(finish.out) as pool:
        with terminal.progress() as progress:
            progress("Reading", 0, 0)
            known = {row.op for row in results.cases}
            reader = LogReader(results, log_mode, log_device, lambda: known or _installed_ops(Seat(pool)))
            for path in files:
                if str(path) not in saved:
                    results = reader.add(results, path)
            progress("Trying the patch", 0, 0)
            conclusion = conclude(results, Seat(pool))
        output.begin(finish.out, results)
        return finish(conclusion)


def _installed_ops(seat: Seat) -> Iterable[str]:
    """The names of torch's ops or, where its database cannot be loaded, of ours."""
    with suppress(InputError):
        return {row.op for row in survey([seat], TargetSpec("torch", str(Path.cwd()))).cases}
    return {row.op for row in survey([seat], TargetSpec(load.BUILT_IN, str(Path.cwd()))).cases}
