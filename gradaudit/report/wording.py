"""The sentences of a report: the conclusion, what is missing, and what to run next."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from gradaudit.decide import Decision, added_seconds
from gradaudit.evidence import Evidence
from gradaudit.markers.patch import site_packages
from gradaudit.names import count, summarize
from gradaudit.results.merge import missing_shards
from gradaudit.results.model import About, Engine, Outcome, Results, Verdict
from gradaudit.scan import output
from gradaudit.scan.conclude import Conclusion
from gradaudit.scan.session import FILTERED, NO_GPU
from gradaudit.targets.load import BUILT_IN

_NEAR = 2 / 3  # of the budget: a busy machine could take a case over it
_STOPPED = "stopped at a smaller budget"
_ONLY_OURS = "not measured with torch's checker"
_NOT_MEASURED = "not measured"


def note(decision: Decision, results: Results, evidence: Evidence) -> str:
    parts = [decision.note]
    if decision.narrow_to:
        kept = (f"{axis} {summarize(values, most=3)}" for axis, values in decision.narrow_to.items())
        held = [case for case in decision.marker.covers if case not in decision.enables]
        tests = summarize([case.rpartition("::")[2] for case in held])
        parts.append(f"stays on {tests if results.kind == 'suite' else ' and '.join(kept)}")
    if decision.verdict.frees:
        rows = (evidence.worst(case, Engine.TORCH) for case in decision.enables)
        parts.append("near the budget" * any(row and row.worst > _NEAR * results.policy.budget for row in rows))
    gaps = Counter(_gap(case, evidence) for case in decision.missing)
    parts += [f"no evidence for {count(number, 'case')} ({why})" for why, number in gaps.most_common(3)]
    return "; ".join(filter(None, parts))


def _gap(case: str, evidence: Evidence) -> str:
    row = evidence.worst(case, Engine.TORCH)
    if row is None:
        return _ONLY_OURS if evidence.rows(case, Engine.GRADAUDIT) else evidence.cases[case].message or _NOT_MEASURED
    if row.in_doubt:
        return row.message
    if row.outcome is Outcome.SKIPPED:
        return f"skipped: {row.message}" if row.message else "skipped"
    if row.from_log:
        return "a log's single run counts only if it passed in half the budget"
    return _STOPPED


def headline(conclusion: Conclusion) -> Iterator[str]:
    """Holds no text of the user's, so it needs no quoting."""
    results, policy = conclusion.results, conclusion.results.policy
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
        cost = f"adds {added:.2f} s to CI" + " on one thread" * one_thread
        gain = f"brings back {count(len(freed), 'case')}"
        yield f"{count(len(edits), 'marker')} can go or shrink. That {gain}, and {cost}."
        if fast := results.kind == "suite" and sum(map(conclusion.evidence.stayed_fast, freed)):
            yield f"{fast:,} of those ask for fast mode; `pytest --gradaudit` checks them in full."
    elif not any(marker.candidate and marker.in_scope for marker in results.markers):
        yield "No time marker holds back a selected gradient check."
        if results.kind == "suite" and not results.hints:
            yield "If a mark of yours means slow, name it with --slow-mark."
        if not measured:
            yield "To time the checks that no marker holds back, add --all."
    else:
        yield f"No marker can go at a budget of {policy.budget:g} s a case."
    if verdicts:
        yield f"Verdicts: {', '.join(verdicts)}."
    if failed := {row.id for row in results.cases if row.outcome.failed}:
        upstream = " PyTorch's test files hold more skips than its wheel, so upstream may already know."
        yield f"{count(len(failed), 'case')} failed." + upstream * (results.kind == "torch")
    if edits and conclusion.root is None:
        yield "There is no patch, because the scanned sources have changed or are not on this machine."


def method(results: Results) -> Iterator[str]:
    policy = results.policy
    yield f"A case fits when three runs pass, each within {policy.budget:g} s. Times are the slowest run."
    devices = " and ".join(device for device in ("cpu", "cuda") if device in policy.ci_devices)
    if results.kind == "suite":
        yield f"The verdicts cover the tests that pytest collected here, on {devices}, and no others."
        yield "A mark counts as holding its tests back, wherever and whether CI acts on it."
    else:
        yield f"The verdicts are for a CI that runs on {devices}."
    if outside := sum(not marker.in_scope for marker in results.markers):
        yield f"The filters leave out {count(outside, 'other marker')}."
    if any(row.from_log and row.id.endswith("(log)") for row in results.cases) and results.sources:
        yield "Times from a log support a patch only with --log-mode, and only for cases that run in that mode."


def next_steps(conclusion: Conclusion, out: Path | None, applied: bool = False) -> Iterator[tuple[str, str]]:
    """Pairs of a sentence and a command. Without `out`, only what a reader of the report can use."""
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
    wrong = (row for row in results.cases if row.outcome is Outcome.FAIL and row.engine is Engine.TORCH)
    if out and (row := next((row for row in wrong if "Jacobian" in row.message), None)):
        which = ["--ops", row.op, *["--check", row.check] * bool(row.check)]
        options = [*which, "--all", "--engine", "gradaudit", "--out", str(out / "failure")]
        yield "To see which entry of a Jacobian is wrong:", _scan(results, *options)
    yield from hints(results) if out else ()
    open_ones = conclusion.having(Verdict.NARROW, Verdict.UNPROVEN)
    gaps = {_gap(case, conclusion.evidence) for decision in open_ones for case in decision.missing}
    if NO_GPU in gaps and applied:  # the saved results are about sources that are gone
        yield "To settle CUDA, scan again on a machine with a GPU:", _scan(results)
        yield "Or, if CI has no GPU:", _scan(results, "--ci-devices", "cpu")
    elif NO_GPU in gaps:
        yield (
            "To settle CUDA, scan on a machine with a GPU:",
            _scan(results, "--device", "cuda", "--out", "gpu"),
        )
        yield "Then merge the two:", shlex.join(["gradaudit", "report", saved, f"gpu/{output.RESULTS}"])
        yield "Or, if CI has no GPU:", shlex.join(["gradaudit", "report", saved, "--ci-devices", "cpu"])
    if gaps & {FILTERED, _STOPPED, _ONLY_OURS, _NOT_MEASURED}:
        yield "To measure the rest:", _scan(results, "--ci-devices", ",".join(results.policy.ci_devices))
    if any(gap.startswith(("skipped", "deselected")) for gap in gaps):
        yield "Scan again where the skipped tests can run, and merge with `gradaudit report`:", _scan(results)


def hints(results: Results) -> Iterator[tuple[str, str]]:
    for hint in results.hints:
        marked = _scan(results, "--slow-mark", hint.slow_mark)
        yield hint.sentence, shlex.join(["gradaudit", "scan", hint.target]) if hint.target else marked


def _scan(results: Results, *options: str) -> str:
    spec, budget = results.target, results.policy.budget
    words = ["gradaudit", "scan", *[spec.name] * (spec.name != BUILT_IN), *options]
    words += ["--budget", f"{budget:g}s"] * (budget != 1)
    words += [word for mark in spec.slow_marks for word in ("--slow-mark", mark)]
    return shlex.join([*words, *["--"] * bool(spec.pytest_args), *spec.pytest_args])


def census(results: Results) -> Iterator[str]:
    """What `list` found."""
    shown = [marker for marker in results.markers if marker.in_scope]
    for action, noun in (("fast_mode", "fast-mode pin"), ("skip", "skip")):
        about = Counter(marker.about for marker in shown if marker.action == action)
        if about:
            mixed = f" ({about[About.MIXED]} with a second reason)" * bool(about[About.MIXED])
            timed = about[About.TIME] + about[About.MIXED]
            yield f"{count(about.total(), noun)}: {timed} about time{mixed}, {about[About.OTHER]} for other reasons."
    if xfails := sum(marker.action == "xfail" for marker in shown):
        yield f"{count(xfails, 'expected failure')}."
    candidates = [marker for marker in shown if marker.candidate]
    cases = {case for marker in candidates for case in marker.covers}
    yield f"A scan would decide {count(len(candidates), 'marker')}, covering {count(len(cases), 'case')}."
