"""What to run next: pairs of a sentence and a command."""

import os
import shlex
from collections.abc import Iterator
from itertools import combinations
from math import inf
from pathlib import Path

from gradaudit.common.files import site_packages
from gradaudit.common.records import Cause, Outcome
from gradaudit.common.words import count, summarize
from gradaudit.scan import output
from gradaudit.scan.conclude import Conclusion
from gradaudit.scan.decide import Decision
from gradaudit.scan.evidence import Evidence
from gradaudit.scan.records import Engine, Patch, Results, Verdict
from gradaudit.scan.report.notes import Remedy, gap
from gradaudit.source.patch import clashes

Step = tuple[str, str]

_LARGER_BUDGETS = (5, 15, 60)
_MOST_OPS = 3  # in a command that is an example


def next_steps(conclusion: Conclusion, out: Path | None, applied: bool = False) -> Iterator[Step]:
    """Without `out`, gives only what a reader of the report can use."""
    results = conclusion.results
    saved = str(out / output.RESULTS) if out else output.RESULTS
    if out and conclusion.root:
        yield from _patches(conclusion, conclusion.root, out, applied)
    switches = conclusion.having(Verdict.SWITCH)
    if switches and (job := results.target_kind.reporting.switch_job):
        ops = dict.fromkeys(conclusion.evidence.cases[case].op for d in switches for case in d.marker.covers)
        yield job[0], job[1].format(ops=shlex.quote(" or ".join(list(ops)[:_MOST_OPS])))
    yield from _larger_budgets(conclusion)
    wrong = (row for row in conclusion.failures if row.cause is Cause.WRONG_GRADIENT and row.engine is Engine.TORCH)
    if out and (row := next(wrong, None)):
        options = [*results.target_kind.filters_for(row), "--all", "--engine", "gradaudit"]
        options += ["--out", str(out / "failure")]
        yield "For gradaudit's account of that failure, with the wrong entry if there is one:", _scan(results, *options)
    yield from hints(results) if out else ()
    open_ones = conclusion.having(Verdict.NARROW, Verdict.REVIEW, Verdict.UNPROVEN)
    remedies = {gap(case, conclusion.evidence).remedy for decision in open_ones for case in decision.missing}
    if Remedy.A_GPU in remedies and applied:  # the saved results are about sources that are gone
        yield "To settle CUDA, scan again on a machine with a GPU:", _scan(results)
        yield "Or, if CI has no GPU:", _scan(results, "--ci-devices", "cpu")
    elif Remedy.A_GPU in remedies:
        yield "To settle CUDA, scan on a machine with a GPU:", _scan(results, "--device", "cuda", "--out", "gpu")
        yield "Then merge the two:", shlex.join(["gradaudit", "report", saved, f"gpu/{output.RESULTS}"])
        yield "Or, if CI has no GPU:", shlex.join(["gradaudit", "report", saved, "--ci-devices", "cpu"])
    if Remedy.A_WHOLE_SCAN in remedies:
        yield "To measure the rest:", _scan(results, "--ci-devices", ",".join(results.policy.ci_devices))
    if Remedy.ANOTHER_ENVIRONMENT in remedies:
        yield "Scan again where the skipped tests can run, and merge with `gradaudit report`:", _scan(results)


def hints(results: Results) -> Iterator[Step]:
    for hint in results.hints:
        marked = _scan(results, "--slow-mark", hint.slow_mark)
        yield hint.sentence, shlex.join(["gradaudit", "scan", hint.target]) if hint.target else marked


def _scan(results: Results, *options: str) -> str:
    spec, budget = results.target, results.policy.budget
    words = ["gradaudit", "scan", *spec.names, *options]
    if budget != 1 and "--budget" not in options:
        words += ["--budget", f"{budget:g}s"]
    words += [word for mark in spec.slow_marks for word in ("--slow-mark", mark)]
    if spec.pytest_args:
        words += ["--", *spec.pytest_args]
    return shlex.join(words)


def _patches(conclusion: Conclusion, root: Path, out: Path, applied: bool) -> Iterator[Step]:
    installed = site_packages(root)
    here = installed or Path.cwd() == root
    git = ["git", "apply"] if here else ["git", "-C", os.path.relpath(root), "apply"]
    folder = out if here and not installed else out.resolve()
    where = " in a checkout of the package" if installed else ""
    sentences = {
        Patch.UNSKIP: f"Apply the patch{where}:",
        Patch.REVIEW: f"The source does not say that time is the reason, so read this patch, then apply it{where}:",
        Patch.SWITCH: "Use gradaudit's checker, for which CI must install it and use pytest:",
    }
    patches = conclusion.patches
    for patch in (patch for patch in patches if not (applied and patch is Patch.UNSKIP)):
        earlier = (first for first, second in combinations(patches, 2) if second is patch)
        if clash := next(
            ((first, files) for first in earlier if (files := clashes(patches[first], patches[patch]))), None
        ):
            sentence = f"{patch} and {clash[0]} edit the same lines of {summarize(clash[1])}. Choose {clash[0]}, then:"
            yield sentence, _scan(conclusion.results)
        else:
            yield sentences[patch], shlex.join([*git, str(folder / patch)])


def _larger_budgets(conclusion: Conclusion) -> Iterator[Step]:
    held = (d for d in conclusion.decided if d.narrow_to or d.verdict in (Verdict.KEEP, Verdict.SWITCH))
    needs = [_budget_needed(decision, conclusion.evidence) for decision in held]
    budget, counts = conclusion.results.policy.budget, {0: 0}
    for larger in (larger for larger in _LARGER_BUDGETS if larger > budget):
        counts.setdefault(sum(budget < need <= larger for need in needs), larger)
    if gains := [(number, larger) for number, larger in counts.items() if number]:
        parts = [f"{count(gains[0][0], 'more marker')} would go at {gains[0][1]} s a case"]
        parts += [f"{number:,} at {larger} s" for number, larger in gains[1:]]
        yield (
            f"By forecast, {', '.join(parts)}. To measure that:",
            _scan(conclusion.results, "--budget", f"{gains[0][1]}s"),
        )


def _budget_needed(decision: Decision, evidence: Evidence) -> float:
    if any(map(evidence.failure, decision.marker.covers)):
        return inf
    rows = [row for case in decision.marker.covers if (row := evidence.worst(case, Engine.TORCH))]
    timed = [row for row in rows if row.outcome is not Outcome.SKIPPED]
    return max((row.worst if row.outcome.as_expected else row.forecast or inf for row in timed), default=inf)
