"""The sentences of a report: the conclusion, what is missing, and what to run next."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from gradaudit.common.files import site_packages
from gradaudit.common.records import Cause, Outcome
from gradaudit.common.words import count, summarize
from gradaudit.scan import output
from gradaudit.scan.conclude import Conclusion
from gradaudit.scan.decide import Decision, added_seconds
from gradaudit.scan.evidence import Evidence
from gradaudit.scan.merge import missing_shards
from gradaudit.scan.records import Engine, Results, Verdict
from gradaudit.source.reasons import About

_NEAR = 2 / 3  # of the budget: a busy machine could take a case over it


class _Remedy(Enum):
    """What would give the evidence that a case lacks."""

    A_GPU = auto()
    A_WHOLE_SCAN = auto()
    ANOTHER_ENVIRONMENT = auto()


class _Gap(NamedTuple):
    why: str
    remedy: _Remedy | None = None


_REMEDIES = {
    Cause.NO_GPU: _Remedy.A_GPU,
    Cause.FILTERED: _Remedy.A_WHOLE_SCAN,
    Cause.DESELECTED: _Remedy.ANOTHER_ENVIRONMENT,
}


def note(decision: Decision, results: Results, evidence: Evidence) -> str:
    parts = [decision.note]
    if decision.narrow_to:
        held = [case for case in decision.marker.covers if case not in decision.enables]
        parts.append(f"stays on {results.target_kind.describe_held(decision.narrow_to, held)}")
    rows = (evidence.worst(case, Engine.TORCH) for case in decision.enables)
    if decision.verdict.frees and any(row and row.worst > _NEAR * results.policy.budget for row in rows):
        parts.append("near the budget")
    gaps = Counter(_gap(case, evidence).why for case in decision.missing)
    parts += [f"no evidence for {count(number, 'case')} ({why})" for why, number in gaps.most_common(3)]
    return "; ".join(filter(None, parts))


def _gap(case: str, evidence: Evidence) -> _Gap:
    row = evidence.worst(case, Engine.TORCH)
    if row is None:
        listed = evidence.cases[case]
        if evidence.rows(case, Engine.GRADAUDIT):
            return _Gap("not measured with torch's checker", _Remedy.A_WHOLE_SCAN)
        if listed.cause:
            return _Gap(listed.message, _REMEDIES.get(listed.cause))
        return _Gap("not measured", _Remedy.A_WHOLE_SCAN)
    if row.in_doubt:
        return _Gap(row.message)
    if row.outcome is Outcome.SKIPPED:
        return _Gap(f"skipped: {row.message}" if row.message else "skipped", _Remedy.ANOTHER_ENVIRONMENT)
    if row.from_log:
        return _Gap("a log's single run counts only if it passed in half the budget")
    return _Gap("stopped at a smaller budget", _Remedy.A_WHOLE_SCAN)


def headline(conclusion: Conclusion) -> Iterator[str]:
    """Sums the conclusion up. It holds no text of the user's, so it needs no quoting."""
    results, policy = conclusion.results, conclusion.results.policy
    reporting = results.target_kind.reporting
    if shards := missing_shards(results):
        yield f"Missing: shard {summarize(shards, most=8)}. What it would have measured counts as unproven."
    if not results.complete:
        yield "A scan behind these results did not finish."
    verdicts = [f"{len(found)} {verdict}" for verdict in Verdict if (found := conclusion.having(verdict))]
    measured = {row.id for row in results.cases if row.outcome is not Outcome.NOT_RUN}
    if not results.sources:
        yield f"Read {count(len(measured), 'test')} from CI logs."
        return
    edits = conclusion.edits
    freed = {case for decision in edits for case in decision.enables}
    added = added_seconds(edits, conclusion.evidence)
    if edits:
        one_thread = all(machine.threads == 1 for machine in results.environments.values())
        cost = f"adds {added:.2f} s to CI on one thread" if one_thread else f"adds {added:.2f} s to CI"
        gain = f"brings back {count(len(freed), 'case')}"
        yield f"{count(len(edits), 'marker')} can go or shrink. That {gain}, and {cost}."
        if reporting.still_fast and (fast := sum(map(conclusion.evidence.stayed_fast, freed))):
            yield reporting.still_fast.format(count=fast)
    elif not any(marker.candidate and marker.in_scope for marker in results.markers):
        yield "No time marker holds back a selected gradient check."
        if reporting.after_no_marker and not results.hints:
            yield reporting.after_no_marker
        if not measured:
            yield "To time the checks that no marker holds back, add --all."
    else:
        yield f"No marker can go at a budget of {policy.budget:g} s a case."
    if verdicts:
        yield f"Verdicts: {', '.join(verdicts)}."
    if failed := {row.id for row in results.cases if row.outcome.failed}:
        yield f"{count(len(failed), 'case')} failed. {reporting.after_failures}".rstrip()
    for job in dict.fromkeys(conclusion.emptied):
        yield f"After the patch, the job at {job} will be empty of scanned tests. With no others, pytest exits 5."
    if changed := conclusion.changed:
        yield f"Changed while the cases ran, and not put back: {summarize(changed, most=20)}."
    if edits and conclusion.root is None:
        yield "There is no patch, because the scanned sources have changed or are not on this machine."


def method(results: Results) -> Iterator[str]:
    policy = results.policy
    yield f"A case fits when three runs pass, each within {policy.budget:g} s. Times are the slowest run."
    devices = " and ".join(device for device in ("cpu", "cuda") if device in policy.ci_devices)
    yield results.target_kind.reporting.scope.format(devices=devices)
    if outside := sum(not marker.in_scope for marker in results.markers):
        yield f"The filters leave out {count(outside, 'other marker')}."
    covered = {case for marker in results.markers for case in marker.covers}
    if results.sources and any(row.from_log and row.id not in covered for row in results.cases):
        yield "Times from a log support a patch only with --log-mode, and only for cases that run in that mode."


def next_steps(conclusion: Conclusion, out: Path | None, applied: bool = False) -> Iterator[tuple[str, str]]:
    """Gives pairs of a sentence and a command. Without `out`, only what a reader of the report can use."""
    results = conclusion.results
    saved = str(out / output.RESULTS) if out else output.RESULTS
    if out and conclusion.root:
        installed = site_packages(conclusion.root)
        here = installed or Path.cwd() == conclusion.root
        git = ["git", "apply"] if here else ["git", "-C", os.path.relpath(conclusion.root), "apply"]
        folder = out if here and not installed else out.resolve()
        if conclusion.unskip and not applied:
            where = " in a checkout of the package" if installed else ""
            yield f"Apply the patch{where}:", shlex.join([*git, str(folder / output.UNSKIP)])
        if conclusion.switch:
            sentence = "Run the slow ones with gradaudit's checker, for which CI must install it and use pytest:"
            yield sentence, shlex.join([*git, str(folder / output.SWITCH)])
    wrong = (row for row in results.cases if row.cause is Cause.WRONG_GRADIENT and row.engine is Engine.TORCH)
    if out and (row := next(wrong, None)):
        options = [
            *results.target_kind.filters_for(row),
            "--all",
            "--engine",
            "gradaudit",
            "--out",
            str(out / "failure"),
        ]
        yield "For gradaudit's account of that failure, with the wrong entry if there is one:", _scan(results, *options)
    yield from hints(results) if out else ()
    open_ones = conclusion.having(Verdict.NARROW, Verdict.UNPROVEN)
    remedies = {_gap(case, conclusion.evidence).remedy for decision in open_ones for case in decision.missing}
    if _Remedy.A_GPU in remedies and applied:  # the saved results are about sources that are gone
        yield "To settle CUDA, scan again on a machine with a GPU:", _scan(results)
        yield "Or, if CI has no GPU:", _scan(results, "--ci-devices", "cpu")
    elif _Remedy.A_GPU in remedies:
        yield (
            "To settle CUDA, scan on a machine with a GPU:",
            _scan(results, "--device", "cuda", "--out", "gpu"),
        )
        yield "Then merge the two:", shlex.join(["gradaudit", "report", saved, f"gpu/{output.RESULTS}"])
        yield "Or, if CI has no GPU:", shlex.join(["gradaudit", "report", saved, "--ci-devices", "cpu"])
    if _Remedy.A_WHOLE_SCAN in remedies:
        yield "To measure the rest:", _scan(results, "--ci-devices", ",".join(results.policy.ci_devices))
    if _Remedy.ANOTHER_ENVIRONMENT in remedies:
        yield "Scan again where the skipped tests can run, and merge with `gradaudit report`:", _scan(results)


def hints(results: Results) -> Iterator[tuple[str, str]]:
    for hint in results.hints:
        marked = _scan(results, "--slow-mark", hint.slow_mark)
        yield hint.sentence, shlex.join(["gradaudit", "scan", hint.target]) if hint.target else marked


def _scan(results: Results, *options: str) -> str:
    spec, budget = results.target, results.policy.budget
    words = ["gradaudit", "scan", *spec.names, *options]
    if budget != 1:
        words += ["--budget", f"{budget:g}s"]
    words += [word for mark in spec.slow_marks for word in ("--slow-mark", mark)]
    if spec.pytest_args:
        words += ["--", *spec.pytest_args]
    return shlex.join(words)


def census(results: Results) -> Iterator[str]:
    """Counts what `list` found."""
    shown = [marker for marker in results.markers if marker.in_scope]
    for action, noun in (("fast_mode", "fast-mode pin"), ("skip", "skip")):
        about = Counter(marker.about for marker in shown if marker.action == action)
        if about:
            mixed = f" ({about[About.MIXED]} with a second reason)" if about[About.MIXED] else ""
            timed = about[About.TIME] + about[About.MIXED]
            yield f"{count(about.total(), noun)}: {timed} about time{mixed}, {about[About.OTHER]} for other reasons."
    if xfails := sum(marker.action == "xfail" for marker in shown):
        yield f"{count(xfails, 'expected failure')}."
    candidates = [marker for marker in shown if marker.candidate]
    cases = {case for marker in candidates for case in marker.covers}
    yield f"A scan would decide {count(len(candidates), 'marker')}, covering {count(len(cases), 'case')}."
