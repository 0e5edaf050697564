"""What `cover` does, from the first worker to the exit status."""

import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gradaudit.common import store
from gradaudit.common.errors import INTERRUPTED, correction
from gradaudit.common.files import require_writable, write_all
from gradaudit.common.words import summarize
from gradaudit.cover import database, journal, report
from gradaudit.cover.records import Entry, Results, Tests
from gradaudit.cover.replays import Replayer, Settled, by_backward, names_of
from gradaudit.cover.suite import WatchedLoading, run_suite
from gradaudit.render import terminal
from gradaudit.source.backwards import Backward, Backwards
from gradaudit.source.layout import project_root
from gradaudit.targets.records import TargetSpec
from gradaudit.workers.machines import environments, local_slots
from gradaudit.workers.pool import Pool, Recipe
from gradaudit.workers.process import Limits
from gradaudit.workers.slots import drain
from gradaudit.workers.traces import ORIGINALS

RECORD = "cover.json"


@dataclass(frozen=True)
class Options:
    also: tuple[str, ...]
    deliberate: Mapping[str, str]
    fail_under: float | None
    test_timeout: float
    timeout: float
    memory: int
    jobs: int | None
    out: Path
    command: str


def cover(spec: TargetSpec, options: Options) -> int:
    out = options.out
    require_writable(out)
    try:
        with Pool(out) as pool, terminal.progress() as progress:
            results, entries = _measure(spec, options, pool, progress)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    store.save(results, out / RECORD)
    files = {out / report.REPORT: report.markdown(results).encode()}
    ops = None if results.partial else database.free_place(out)  # a part must not replace a whole one
    if ops:
        files[ops] = database.source(entries, results.backwards, out).encode()
    write_all(files)
    report.show(results, out, ops, has_ops=bool(entries))
    if results.partial:
        return INTERRUPTED
    if options.fail_under is not None and results.percent < options.fail_under:
        terminal.say(f"That is less than --fail-under {options.fail_under:g}.", "bold red")
        return 1
    return 0


def _measure(
    spec: TargetSpec, options: Options, pool: Pool, progress: terminal.Progress
) -> tuple[Results, list[tuple[Backward, Entry]]]:
    progress("Collecting the tests", 0, 0)
    root = project_root(Path(spec.cwd, spec.name).resolve())
    slots = local_slots(pool, options.jobs, ())
    slots = [slot for slot in slots if slot.device == "cuda"][:1] or slots  # on which the tests may put their tensors
    with pool.checkout.turn(str(root), lambda: None, alone=True) as turn:
        (folder := turn.journal.parent / "calls").mkdir()
        loading = WatchedLoading(spec, root, options.also, folder, turn.journal)
        (environment,) = environments(slots, Recipe(loading), [slots[0].device]).values()
        problems, interrupted = list[str](), ""
        try:
            run_suite(slots[0], loading, options.test_timeout, progress, problems)
        except KeyboardInterrupt:
            interrupted = "while the tests ran. Those that are left may check more"
        outcomes = Counter(event.outcome for event in journal.events(folder) if isinstance(event, journal.Ended))
        seen = by_backward(journal.events(folder))
        backwards = Backwards(root).listed(seen)
        replayer = Replayer(loading, Limits(seconds=options.timeout, memory=options.memory), options.deliberate, seen)
        done: dict[Backward, Settled] = {}
        try:
            for result in drain(slots, replayer.settle, {slots[0].device: iter(() if interrupted else backwards)}):
                if result:
                    done[result.backward] = result
                progress("Replaying", len(done), len(backwards))
        except KeyboardInterrupt:
            interrupted = interrupted or "during the replays, after all the tests"
    if interrupted:
        problems.append(f"The run was interrupted {interrupted}.")
    if changed := pool.checkout.changed():
        names = summarize([str(path.relative_to(root)) for path in changed])
        problems.append(
            f"The tests have changed {names}. What Python code overwrote is kept in {options.out / ORIGINALS}."
        )
    known = {name for backward in backwards for name in names_of(backward)}
    for name in sorted(options.deliberate.keys() - known):
        problems.append(f"{name} is declared as deliberate, and is no backward here.{correction(name, known)}")
    settled = [done.get(backward) or replayer.unsettled(backward) for backward in sorted(backwards)]
    results = Results(
        target=spec.label,
        command=options.command,
        environment=environment,
        tests=Tests(outcomes["passed"], outcomes["failed"], outcomes["skipped"]),
        partial=bool(interrupted),
        problems=tuple(problems),
        backwards=tuple(each.row for each in settled if each.row),
    )
    return results, [(each.backward, entry) for each in settled for entry in each.entries]
