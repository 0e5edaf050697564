"""The note beside a verdict, and what would give the evidence that it lacks."""

from collections import Counter
from enum import Enum, auto
from typing import NamedTuple

from gradaudit.common.records import Cause, Outcome
from gradaudit.common.words import count
from gradaudit.scan.decide import Decision
from gradaudit.scan.evidence import Evidence
from gradaudit.scan.records import Engine, Patch, Results, Verdict
from gradaudit.targets.records import plain_id

_NEAR = 2 / 3  # of the budget: a busy machine could take a case over it


class Remedy(Enum):
    """What would give the evidence that a case lacks."""

    A_GPU = auto()
    A_WHOLE_SCAN = auto()
    ANOTHER_ENVIRONMENT = auto()


class Gap(NamedTuple):
    why: str
    remedy: Remedy | None = None


_REMEDIES = {
    Cause.NO_GPU: Remedy.A_GPU,
    Cause.FILTERED: Remedy.A_WHOLE_SCAN,
    Cause.DESELECTED: Remedy.ANOTHER_ENVIRONMENT,
}


def note(decision: Decision, results: Results, evidence: Evidence) -> str:
    parts = [decision.note]
    if decision.narrow_to:
        held = [plain_id(case) for case in decision.marker.covers if case not in decision.enables]
        parts.append(f"stays on {results.target_kind.describe_held(decision.narrow_to, held)}")
    rows = (evidence.worst(case, Engine.TORCH) for case in decision.enables)
    if decision.verdict.patch in (Patch.UNSKIP, Patch.REVIEW) and any(
        row and row.worst > _NEAR * results.policy.budget for row in rows
    ):
        parts.append("near the budget")
    ours = (evidence.worst(case, Engine.GRADAUDIT) for case in decision.marker.covers)
    if decision.verdict is Verdict.SWITCH and any(row and row.worst > results.policy.budget for row in ours):
        parts.append("only the time that it adds to today's counts")
    gaps = Counter(gap(case, evidence).why for case in decision.missing)
    parts += [f"no evidence for {count(number, 'case')} ({why})" for why, number in gaps.most_common(3)]
    return "; ".join(filter(None, parts))


def gap(case: str, evidence: Evidence) -> Gap:
    row = evidence.worst(case, Engine.TORCH)
    if row is None:
        listed = evidence.cases[case]
        if evidence.rows(case, Engine.GRADAUDIT):
            return Gap("not measured with torch's checker", Remedy.A_WHOLE_SCAN)
        if listed.cause:
            return Gap(listed.message, _REMEDIES.get(listed.cause))
        return Gap("not measured", Remedy.A_WHOLE_SCAN)
    if row.in_doubt:
        return Gap(row.message)
    if row.outcome is Outcome.SKIPPED:
        return Gap(f"skipped: {row.message}" if row.message else "skipped", Remedy.ANOTHER_ENVIRONMENT)
    if row.from_log:
        return Gap("a log's single run counts only if it passed in half the budget")
    return Gap("stopped at a smaller budget", Remedy.A_WHOLE_SCAN)
