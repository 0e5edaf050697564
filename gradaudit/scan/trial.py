"""Tries a patch before it is offered: loads the target with the patched files, and compares."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from gradaudit.common.errors import InputError
from gradaudit.scan.decide import Decision
from gradaudit.scan.records import Verdict
from gradaudit.scan.worker.survey import states
from gradaudit.source.patch import Changes
from gradaudit.targets.interface import Kind, Target
from gradaudit.targets.records import State, TargetSpec
from gradaudit.workers.pool import LOAD_LIMITS, Recipe
from gradaudit.workers.process import WorkerLost
from gradaudit.workers.serving import Loading
from gradaudit.workers.slots import LocalSlot


def objections(
    slot: LocalSlot, kind: Kind, spec: TargetSpec, decisions: Sequence[Decision], changes: Changes
) -> dict[object, str]:
    """Finds, by marker, how the patch did something other than it promised."""
    loadings = [kind.ordinary_loading(spec, {}), kind.ordinary_loading(spec, changes)]
    try:
        with ThreadPoolExecutor() as threads:
            (before, _), (after, imported) = threads.map(lambda loading: _states(slot, loading), loadings)
    except (InputError, WorkerLost) as error:
        return {d.marker.key: f"its patch could not be tried: {error}" for d in decisions}
    found: dict[object, str] = {
        d.marker.key: "its patch could not be tried: another copy of the file was imported"
        for d in decisions
        if d.marker.file not in imported
    }
    promised = {case: d.verdict is Verdict.SWITCH for d in decisions for case in d.enables}
    idle = {case for d in decisions for case in d.idle}
    for case in sorted((before.keys() | after.keys()) - idle):
        old, new = before.get(case), after.get(case)
        expected = State("runs", old.xfail, old.ours or promised[case]) if old and case in promised else old
        if new == expected:
            continue
        what = "would still be held back" if case in promised else "would change, and was not measured to fit"
        blamed = [d for d in decisions if case in d.marker.covers]
        blamed = blamed or [d for d in decisions if d.marker.file.endswith(case.partition("::")[0])]
        for decision in blamed or decisions:
            found.setdefault(decision.marker.key, f"its patch failed a trial: {case} {what}")
    return found


def _states(slot: LocalSlot, loading: Loading[Target]) -> tuple[dict[str, State], set[str]]:
    with slot.lease(Recipe(loading)) as worker:
        return worker.call(states, LOAD_LIMITS)
