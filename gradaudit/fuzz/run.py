"""What `fuzz` does, from the first worker to the exit status."""

import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gradaudit.common import store
from gradaudit.common.errors import INTERRUPTED, InputError
from gradaudit.common.files import write_all
from gradaudit.fuzz import report
from gradaudit.fuzz.hunt import Budget, Settings
from gradaudit.fuzz.ledger import RECORD, REPORT, REPRODUCTIONS, Ledger
from gradaudit.fuzz.records import Results
from gradaudit.fuzz.session import Session
from gradaudit.render import terminal
from gradaudit.targets.database.kind import DatabaseLoading
from gradaudit.targets.records import TargetSpec
from gradaudit.targets.selection import Selection
from gradaudit.workers.machines import environments, local_slots
from gradaudit.workers.pool import LOAD_LIMITS, Pool, Recipe
from gradaudit.workers.remote import RemoteModule
from gradaudit.workers.slots import Slot

if TYPE_CHECKING:
    from gradaudit.fuzz.worker import examples
else:
    examples = RemoteModule("gradaudit.fuzz.worker.examples")


@dataclass(frozen=True)
class Options:
    selection: Selection
    seconds: float
    examples: int | None
    seed: int | None
    timeout: float
    memory: int
    jobs: int | None
    out: Path
    command: str


def fuzz(spec: TargetSpec, options: Options) -> int:
    budget, ledger, out = Budget(options.seconds), Ledger(options.out, spec.name), options.out
    seed = secrets.randbelow(10**6) if options.seed is None else options.seed
    command = f"{options.command} --seed {seed}" if options.seed is None else options.command
    loading = DatabaseLoading(spec)
    recipe = Recipe(loading, examples.warm)
    settings = Settings(
        spec, recipe, budget, timeout=options.timeout, memory=options.memory, folder=out.absolute() / REPRODUCTIONS
    )

    def save() -> Results:
        record = Results(
            target=spec.name,
            command=command,
            seed=seed,
            seconds=round(budget.spent, 1),
            environments=tuple(machines.values()),
            findings=ledger.findings,
            tallies=tuple(session.tallies.values()),
        )
        store.save(record, out / RECORD)
        write_all({out / REPORT: report.markdown(record).encode()})
        return record

    started = False
    try:
        with Pool(out) as pool, terminal.progress() as progress:
            progress("Loading the target", 0, 0)
            slots = local_slots(pool, options.jobs, options.selection.devices)
            chosen = _chosen(pool, loading, options.selection, slots)
            machines = environments(slots, recipe, {device for _, device in chosen})
            session = Session(settings, chosen, ledger, seed, options.examples)
            save()
            started = True
            try:
                for changed in session.run(slots):
                    progress("Fuzzing", int(budget.spent * 10), int(budget.seconds * 10))
                    if changed:
                        save()
            finally:
                budget.stopped = True
                record = save()
    except KeyboardInterrupt:
        print(
            f"Interrupted. What was found so far is in {out / REPORT}" if started else "Interrupted.", file=sys.stderr
        )
        return INTERRUPTED
    report.show(record, out)
    if session.complaints:
        raise InputError(session.complaints[0])
    if report.having(record, "confirmed", known=False):
        return 1
    if not any(tally.valid for tally in record.tallies):
        why = next((f"{t.op}: {t.note}" for t in record.tallies if t.note), "--time ran out first. Raise it.")
        raise InputError(f"No example was valid, so nothing was checked. {why}")
    return 0


def _chosen(pool: Pool, loading: DatabaseLoading, selection: Selection, slots: Sequence[Slot]) -> list[tuple[str, str]]:
    """Picks the pairs of op and device to search."""
    with pool.lease(Recipe(loading)) as worker:
        claims = worker.call(examples.survey, LOAD_LIMITS)
    selection.require_ops(claims)
    devices = selection.devices or {slot.device for slot in slots}
    chosen = [(op, d) for op, claimed in claims.items() if selection.has_op(op) for d in claimed if d in devices]
    if not chosen:
        raise InputError("None of the chosen ops claims a derivative in float64 or complex128.")
    return chosen
