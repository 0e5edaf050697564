"""What `fuzz` does, from the first worker to the exit status."""

import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gradaudit.cli.setup import INTERRUPTED, environments, local_slots
from gradaudit.files import write_all
from gradaudit.fuzz import report
from gradaudit.fuzz.hunt import Budget, Terms
from gradaudit.fuzz.ledger import RECORD, REPORT, REPRODUCTIONS, Ledger
from gradaudit.fuzz.model import Record
from gradaudit.fuzz.session import Session
from gradaudit.names import InputError
from gradaudit.report import terminal
from gradaudit.results import store
from gradaudit.results.model import TargetSpec
from gradaudit.run.pool import LOAD_LIMITS, Pool, Recipe
from gradaudit.run.slots import Seat, Slot
from gradaudit.selection import Selection
from gradaudit.targets.load import Loading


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
    command = options.command + f" --seed {seed}" * (options.seed is None)
    recipe = replace(Loading(spec).recipe, warm="gradaudit.fuzz.work:warm")
    terms = Terms(spec, recipe, budget, options.timeout, options.memory, out.absolute() / REPRODUCTIONS)

    def save() -> Record:
        record = Record(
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
            slots = local_slots(pool, spec, options.jobs, options.selection.devices)
            chosen = _chosen(Seat(pool), recipe, options.selection, slots)
            machines = environments(slots, recipe, {device for _, device in chosen})
            session = Session(terms, chosen, ledger, seed, options.examples)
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
        print("Interrupted." + f" What was found so far is in {out / REPORT}" * started, file=sys.stderr)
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


def _chosen(seat: Seat, recipe: Recipe, selection: Selection, slots: Sequence[Slot]) -> list[tuple[str, str]]:
    """Pairs of op and device."""
    with seat.lease(recipe, warm=False) as worker:
        claims: dict[str, list[str]] = worker.call("gradaudit.fuzz.work:survey", limits=LOAD_LIMITS)
    selection.require_ops(claims)
    devices = selection.devices or {slot.device for slot in slots}
    chosen = [(op, d) for op, claimed in claims.items() if selection.has_op(op) for d in claimed if d in devices]
    if not chosen:
        raise InputError("None of the chosen ops claims a derivative in float64 or complex128.")
    return chosen
