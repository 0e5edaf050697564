"""Opens a `results.json`, from this release or an earlier one."""

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from gradaudit.common import store
from gradaudit.common.records import Cause, Outcome
from gradaudit.scan.records import FORMAT, REVISION, Measurement, Results
from gradaudit.source.reasons import names_a_gpu
from gradaudit.targets.kinds import KINDS


def load(path: Path) -> Results:
    results = store.read(path, Results, FORMAT, _upgraded)
    try:
        problem = next(_broken_references(results), None)
    except MemoryError:
        raise store.too_large(path) from None
    if problem:
        raise store.damaged(path, problem)
    return results


def _upgraded(results: Results, revision: int) -> Results:
    cases = results.cases
    if revision < 1:
        cases = [replace(row, cause=_cause_in_revision_0(row, results.kind)) if row.message else row for row in cases]
    return replace(results, revision=REVISION, cases=cases)


def _cause_in_revision_0(row: Measurement, kind: str) -> Cause | None:
    """Reads the cause from a message, which was the only place for it. These sentences are fixed by the release."""
    if row.outcome is Outcome.NOT_RUN:
        return {
            "needs a CUDA GPU": Cause.NO_GPU,
            "left out by the filters": Cause.FILTERED,
            "belongs to another shard": Cause.OTHER_SHARD,
            "deselected by pytest's options": Cause.DESELECTED,
        }.get(row.message, Cause.HELD_ELSEWHERE)
    if row.outcome is Outcome.FAIL and ("GradcheckError" in row.message or "Jacobian" in row.message):
        return Cause.WRONG_GRADIENT
    if row.outcome is not Outcome.SKIPPED:
        return None
    if row.message.startswith("failed once, then passed in a fresh process"):
        return Cause.FLAKY
    if row.message.startswith("could break later tests"):
        return Cause.LEAKS_STATE
    if row.from_log:
        return Cause.UNCONFIRMED
    if kind == "suite" and row.device == "cpu" and names_a_gpu(row.message):
        return Cause.SKIPS_WITHOUT_GPU
    return None


def _broken_references(results: Results) -> Iterator[str]:
    if results.kind not in KINDS:
        yield f"{results.kind!r} is no kind of target"
    known = {row.id for row in results.cases}
    for marker in results.markers:
        for case, values in marker.covers.items():
            if case not in known or len(values) != len(marker.axes):
                yield f"the marker at {marker.place} covers {case}, which is not listed"
        if marker.candidate and not marker.obstacle and marker.file not in results.sources:
            yield f"{marker.file} has no hash"
    for row in results.measured:
        if row.environment not in results.environments:
            yield f"{row.id} has no environment"
