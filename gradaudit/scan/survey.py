"""Asks workers what a target holds, before any case runs."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import asdict, replace

from gradaudit.common.errors import InputError
from gradaudit.scan.merge import merge
from gradaudit.scan.records import MarkerRow, Policy, Results, unmeasured
from gradaudit.scan.worker.survey import inventory
from gradaudit.targets.kinds import KINDS, kind_of
from gradaudit.targets.records import Inventory, TargetSpec
from gradaudit.workers.pool import LOAD_LIMITS, Recipe
from gradaudit.workers.slots import LocalSlot, Slot, SlotLost


def survey(slots: Sequence[Slot], spec: TargetSpec, dtypes: tuple[str, ...] = ()) -> Results:
    """Adds up what all the slots see. A case that cannot be run here has the cause.

    A target that loads only with a GPU has no cases on the CPU.
    """
    with ThreadPoolExecutor(len(slots)) as threads:
        asked = [threads.submit(slot.run, _inventory, (spec, dtypes)) for slot in slots]
    on_gpu = any(slot.device == "cuda" and not answer.exception() for slot, answer in zip(slots, asked, strict=True))
    excused = (SlotLost, InputError) if on_gpu else SlotLost
    found = [answer.result() for answer in asked if not isinstance(answer.exception(), excused)]
    return merge({f"worker {number}'s target": _as_results(spec, each) for number, each in enumerate(found, 1)})


def with_twins(results: Results, devices: Sequence[str]) -> Results:
    """Adds the cases of each CI device that the inventory left out, so that they count as missing."""
    absent = sorted(set(devices) - {row.device for row in results.cases})
    twins = {
        row.id: [
            replace(row, id=twin + row.lift.suffix, device=device)
            for device in absent
            if (twin := results.target_kind.twin(row, device))
        ]
        for row in results.cases
    }
    markers = [
        replace(m, covers=m.covers | {twin.id: values for case, values in m.covers.items() for twin in twins[case]})
        for m in results.markers
    ]
    return replace(results, markers=markers).with_measurements([row for rows in twins.values() for row in rows])


def _inventory(slot: LocalSlot, job: tuple[TargetSpec, tuple[str, ...]]) -> Inventory:
    spec, dtypes = job
    with slot.lease(Recipe(kind_of(spec).loading(spec))) as worker:
        return worker.call(inventory, LOAD_LIMITS, dtypes)


def _as_results(spec: TargetSpec, found: Inventory) -> Results:
    cases = [unmeasured(case, found.unavailable.get(case.id)) for case in found.cases]
    return Results(
        kind=found.kind,
        target=spec,
        torch=found.torch,
        root=found.root,
        sources=found.sources,
        policy=Policy(ci_devices=KINDS[found.kind].default_ci_devices(cases)),
        problems=found.problems,
        hints=found.hints,
        looked_at=found.looked_at,
        config=found.config,
        uncollected=found.uncollected,
        absences=found.absences,
        backwards=found.backwards,
        tests=list(found.tests),
        markers=[MarkerRow(**asdict(marker)) for marker in found.markers],
        cases=cases,
    )
