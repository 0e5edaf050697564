"""What `scan`, `list` and `report` do, from the first worker to the exit status."""

import dataclasses
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from gradaudit.common.errors import INTERRUPTED, InputError
from gradaudit.common.words import count
from gradaudit.render import terminal
from gradaudit.scan import output, results_file
from gradaudit.scan.conclude import Conclusion, conclude
from gradaudit.scan.finish import Finish
from gradaudit.scan.logs.formats import format_of
from gradaudit.scan.logs.reader import LogMode, LogReader
from gradaudit.scan.merge import merge
from gradaudit.scan.records import Results
from gradaudit.scan.report import steps, wording
from gradaudit.scan.report.tables import marker_list
from gradaudit.scan.session import Options, Session
from gradaudit.scan.survey import survey, with_twins
from gradaudit.targets.database.aliases import BUILT_IN
from gradaudit.targets.database.kind import TORCH_OPINFOS
from gradaudit.targets.records import TargetSpec
from gradaudit.targets.selection import Selection
from gradaudit.workers.machines import local_slots
from gradaudit.workers.pool import Pool
from gradaudit.workers.slots import LocalSlot, Slot


def durations(path: Path) -> dict[str, float]:
    """Reads the seconds that an earlier scan spent on each case."""
    seconds: dict[str, float] = defaultdict(float)
    for row in results_file.load(path).measured:
        seconds[row.id] += sum(row.seconds)
    return dict(seconds)


@contextmanager
def _slots(
    pool: Pool, options: Options, jobs: int | None, ray: str | None
) -> Iterator[tuple[Sequence[Slot], Sequence[LocalSlot]]]:
    """Gives all slots, and one for each device of this machine."""
    asked = options.selection.devices
    if not asked and not options.everything and options.policy.ci_devices == ("cpu",):
        asked = ("cpu",)
    if ray is None:
        local = local_slots(pool, jobs, asked)
        yield local, _one_of_each(local)
        return
    if not find_spec("ray"):
        raise InputError("--ray needs Ray: pip install ray")
    from gradaudit.workers.cluster import cluster_slots

    with cluster_slots(ray, jobs, asked) as slots:
        yield slots, [LocalSlot(pool)]


def scan(spec: TargetSpec, options: Options, jobs: int | None, ray: str | None, finish: Finish) -> int:
    with ExitStack() as held, Pool(options.out) as pool:
        with terminal.progress() as progress:
            progress("Loading the target", 0, 0)
            with _slots(pool, options, jobs, ray) as (slots, local):
                surveyed = survey([*local, *(slots if ray else ())], spec, options.selection.dtypes)
                session = Session(surveyed, slots, options)
                held.enter_context(output.locked(options.out))
                if session.resumed:
                    print(f"Resuming an interrupted scan, with {count(session.resumed, 'result')}.", file=sys.stderr)
                try:
                    results = session.run(progress)
                except KeyboardInterrupt:
                    saved = options.out / output.RESULTS
                    print(f"Results so far are in {saved}. Run the same command to resume.", file=sys.stderr)
                    return INTERRUPTED
            progress("Trying the patch", 0, 0)
            conclusion = _conclude(results, local)
        return finish(conclusion)


def _one_of_each(slots: Sequence[LocalSlot]) -> list[LocalSlot]:
    return list({slot.device: slot for slot in slots}.values())


def _conclude(results: Results, slots: Sequence[LocalSlot]) -> Conclusion:
    conclusion = conclude(results, slots)
    return dataclasses.replace(conclusion, changed=[os.path.relpath(path) for path in slots[0].pool.checkout.changed()])


def list_markers(spec: TargetSpec, selection: Selection) -> None:
    with Pool() as pool, terminal.progress() as progress:
        progress("Loading the target", 0, 0)
        try:
            results = survey([LocalSlot(pool)], spec)
        except InputError:  # it may load only with a GPU
            if not (gpus := local_slots(pool, jobs=1, devices=())[1:]):
                raise
            results = survey(gpus[:1], spec)
    results.target_kind.validate_filters(selection)
    selection.require_cases(results.cases)
    if selection.ops:
        chosen = {row.id for row in results.cases if selection.has(row)}
        results = replace(results, markers=[m for m in results.markers if not chosen.isdisjoint(m.covers)])
    terminal.show(marker_list(results), most_rows=None)
    for line in (*(f"Could not collect {problem}" for problem in results.problems), *wording.census(results)):
        terminal.say(line)
    terminal.show_steps(steps.hints(results))


def report(
    files: Sequence[Path],
    policy: Mapping[str, object],
    log_mode: LogMode | None,
    log_device: str,
    command: str,
    finish: Finish,
) -> int:
    files = [path / output.RESULTS if path.is_dir() else path for path in files]
    saved = {str(path): results_file.load(path) for path in files if format_of(path) == "results"}
    nothing = Results(
        kind=TORCH_OPINFOS.name,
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
            reader = LogReader(results, log_mode, log_device, lambda: known or _installed_ops(LocalSlot(pool)))
            for path in files:
                if str(path) not in saved:
                    results = reader.add(results, path)
            progress("Trying the patch", 0, 0)
            on_gpu = results.sources and any(r.device == "cuda" and r.outcome.as_expected for r in results.cases)
            slots = local_slots(pool, jobs=1, devices=() if on_gpu else ("cpu",))
            conclusion = _conclude(results, _one_of_each(slots))
        with output.locked(finish.out):
            output.begin(finish.out, results)
            return finish(conclusion)


def _installed_ops(slot: LocalSlot) -> Iterable[str]:
    """Lists the names of torch's ops or, where its database cannot be loaded, of ours."""
    with suppress(InputError):
        return {row.op for row in survey([slot], TargetSpec("torch", str(Path.cwd()))).cases}
    return {row.op for row in survey([slot], TargetSpec(BUILT_IN, str(Path.cwd()))).cases}
