"""Asks workers what a target holds, before any case runs."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from gradaudit.results.merge import merge
from gradaudit.results.model import Policy, Results, TargetSpec, suite_case_id, unmeasured
from gradaudit.run.pool import LOAD_LIMITS
from gradaudit.run.slots import Seat, Slot, SlotLost
from gradaudit.targets.inventory import Inventory
from gradaudit.targets.load import Loading


def count_gpus(seat: Seat, spec: TargetSpec) -> int:
    with seat.lease(Loading(spec).recipe, warm=False) as worker:
        return int(worker.call("gradaudit.targets.timing:count_gpus", os.environ.get("CUDA_VISIBLE_DEVICES")))


def survey(slots: Sequence[Slot], spec: TargetSpec, dtypes: tuple[str, ...] = ()) -> Results:
    """What all the slots see, added up. A case that cannot be run here says why in its message."""
    with ThreadPoolExecutor(len(slots)) as threads:
        asked = [threads.submit(slot.run, _inventory, (spec, dtypes)) for slot in slots]
    found = [answer.result() for answer in asked if not isinstance(answer.exception(), SlotLost)]
    return merge({f"worker {number}'s target": _as_results(spec, each) for number, each in enumerate(found, 1)})


def with_twins(results: Results, devices: Sequence[str]) -> Results:
    """A suite's cases once more for each CI device that did not collect it, so that they count as missing."""
    absent = set(devices) - {row.device for row in results.cases} if results.kind == "suite" else set()
    rows = {row.id: row for row in results.cases}

    def twins(case: str) -> list[str]:
        return [case, *(suite_case_id(rows[case].op, device) for device in absent)]

    cases = [replace(row, id=suite_case_id(row.op, d), device=d) for row in results.cases for d in absent]
    markers = [
        replace(m, covers={twin: values for case, values in m.covers.items() for twin in twins(case)})
        for m in results.markers
    ]
    return replace(results, markers=markers).with_measurements(cases)


def _inventory(seat: Seat, job: tuple[TargetSpec, tuple[str, ...]]) -> Inventory:
    spec, dtypes = job
    with seat.lease(Loading(spec).recipe, warm=False) as worker:
        inventory: Inventory = worker.call("gradaudit.targets.load:inventory", dtypes, limits=LOAD_LIMITS)
    return inventory


def _as_results(spec: TargetSpec, inventory: Inventory) -> Results:
    cases = [unmeasured(case, inventory.unavailable.get(case.id, "")) for case in inventory.cases]
    collected = tuple(sorted({case.device for case in cases})) or ("cpu",)
    return Results(
        kind=inventory.kind,
        target=spec,
        torch=inventory.torch,
        root=inventory.root,
        sources=inventory.sources,
        policy=Policy(ci_devices=collected) if inventory.kind == "suite" else Policy(),
        problems=inventory.problems,
        hints=inventory.hints,
        markers=inventory.markers,
        cases=cases,
    )
