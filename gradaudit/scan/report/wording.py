"""The sentences of a report: its conclusion and its method."""

from collections import Counter
from collections.abc import Iterator

from gradaudit.common.records import Outcome
from gradaudit.common.sites import Weakness
from gradaudit.common.words import count, duration, summarize
from gradaudit.render.table import shorten
from gradaudit.scan.conclude import Conclusion
from gradaudit.scan.decide import added_seconds
from gradaudit.scan.merge import missing_shards
from gradaudit.scan.records import Engine, Patch, Results, Verdict
from gradaudit.scan.routing import prospect
from gradaudit.source.reasons import About
from gradaudit.targets.records import Lift
from gradaudit.workers.traces import ORIGINALS


def headline(conclusion: Conclusion) -> Iterator[str]:
    """Gives what a maintainer would act on, the weightiest first. It holds no text of the user's."""
    results = conclusion.results
    if shards := missing_shards(results):
        yield f"Missing: shard {summarize(shards, most=8)}. What it would have measured counts as unproven."
    if not results.complete:
        yield "A scan behind these results did not finish."
    if not results.sources:
        measured = {row.id for row in results.measured}
        yield f"Read {count(len(measured), 'test')} from CI logs."
        return
    if failed := {row.plain for row in conclusion.failures}:
        yield f"{count(len(failed), 'case')} failed. {results.target_kind.reporting.after_failures}".rstrip()
    if results.problems:
        yield f"{count(len(results.problems), 'file')} could not be collected, so any checks there were not seen."
    if failing := sum(test.outcome.failed for test in results.tests_today):
        yield f"{count(failing, 'test')} with checks failed here with nothing changed, so those were not audited."
    yield from _findings(results)
    yield from _gains(conclusion)
    yield from _switch(conclusion)
    checked = {(b.file, b.line) for test in results.tests_today for b in test.backwards}
    if unchecked := sum((backward.file, backward.line) not in checked for backward in results.backwards):
        yield (
            f"Hand-written backwards that no check here reaches: {unchecked:,} of {len(results.backwards):,}. "
            "`gradaudit cover` names them, and checks the calls that the tests make."
        )


def asides(conclusion: Conclusion) -> Iterator[str]:
    """Gives the rest of the conclusion. It may name the user's files."""
    results = conclusion.results
    if verdicts := [f"{len(found)} {verdict}" for verdict in Verdict if (found := conclusion.having(verdict))]:
        yield f"Verdicts: {', '.join(verdicts)}."
    today = results.tests_today
    errors = Counter(test.message.partition("\n")[0] for test in today if test.outcome.failed)
    for message, number in errors.most_common(1):
        yield f"Of the tests that fail today, {number:,} with: {shorten(message, 200)}"
    if stopped := sum(test.outcome in (Outcome.TIMEOUT, Outcome.OUT_OF_MEMORY) for test in today):
        yield f"{count(stopped, 'test')} met --timeout or --memory, so not all checks were seen."
    for job in dict.fromkeys(conclusion.emptied):
        yield f"After the patch, the job at {job} will be empty of scanned tests. With no others, pytest exits 5."
    if files := conclusion.files_not_run:
        yield f"For lack of time, {count(files, 'file')} did not run with the patches. Run them, or raise --rehearsal."
    if changed := conclusion.changed:
        yield (
            f"Changed while the cases ran, and not put back: {summarize(changed, most=20)}. "
            f"What Python code overwrote is kept in the output folder, in {ORIGINALS}/."
        )
    if conclusion.root is None and any(map(conclusion.edits, Patch)):
        yield "There is no patch, because the scanned sources have changed or are not on this machine."


def _findings(results: Results) -> Iterator[str]:
    if not (sites := results.sites):
        return
    found = Counter(finding for site in sites for finding in site.findings)
    phrases = {
        Weakness.UNHEEDED: "could not fail the test",
        Weakness.VACUOUS: "would pass a gradient of zero however strict",
        Weakness.BLIND: "would pass a wrong gradient as written",
        Weakness.NEVER_RAN: "did not run in every case",
    }
    parts = [f"{found[finding]:,} {phrase}" for finding, phrase in phrases.items() if found[finding]]
    if wrong := sum(bool(site.failure) for site in sites):
        parts.insert(0, f"{wrong:,} passing on a wrong gradient")
    if fast := sum(site.mode == "fast" for site in sites):
        parts.append(f"{fast:,} in fast mode")
    summary = ", ".join(parts) or "all run in full mode, and would catch a wrong gradient"
    yield f"{count(len(sites), 'line')} with gradient checks: {summary}."


def _gains(conclusion: Conclusion) -> Iterator[str]:
    results, evidence = conclusion.results, conclusion.evidence
    threads = " on one thread" if all(machine.threads == 1 for machine in results.environments.values()) else ""
    if edits := conclusion.edits(Patch.UNSKIP):
        freed = {case for decision in edits for case in decision.enables}
        cost = f"adds {added_seconds(edits, evidence):.2f} s to CI{threads}"
        sentence = (
            f"{count(len(edits), 'marker')} can go or shrink. That brings back {count(len(freed), 'case')}, and {cost}."
        )
        fast = sum(map(evidence.stayed_fast, freed))
        yield f"{sentence} {results.target_kind.reporting.still_fast.format(count=fast) if fast else ''}".rstrip()
    if reviews := conclusion.edits(Patch.REVIEW):
        lifts = Counter(evidence.cases[case].lift for case in {case for d in reviews for case in d.enables})
        gains = [f"brings back {count(lifts[Lift.SKIPS], 'case')}"] if lifts[Lift.SKIPS] else []
        gains += [f"moves {count(lifts[Lift.FAST_MODE], 'case')} to full mode"] if lifts[Lift.FAST_MODE] else []
        cost = f"{added_seconds(reviews, evidence, Patch.REVIEW):.2f} s"
        yield (
            f"{count(len(reviews), 'marker')} can go on review: review.patch {' and '.join(gains) or 'edits them'}, "
            f"and adds at most {cost} to CI{threads}."
        )
    if edits or reviews:
        return
    if any(marker.candidate and marker.in_scope for marker in results.markers):
        yield f"No marker can go at a budget of {results.policy.budget:g} s a case."
        return
    untimed = not results.tests and not results.measured
    advice = "To time the checks, add --all." if untimed and results.cases and not results.timed_all else ""
    yield f"No marker holds back a selected gradient check. {results.looked_at} {advice}".rstrip()


def _switch(conclusion: Conclusion) -> Iterator[str]:
    results, evidence, routing = conclusion.results, conclusion.evidence, conclusion.routing
    if (change := prospect(results)).seconds_before:
        times = f"take the tests with checks from {duration(change.seconds_before)} to {duration(change.seconds_after)}"
        rest = [f"{change.loose:,} at a loosened tolerance"] if change.loose else []
        rest += [f"{change.still_fast:,} more would stay fast"] if change.still_fast else []
        strict = f"make {count(change.made_strict, 'fast check')} strict" + (f" ({'; '.join(rest)})" if rest else "")
        effects = f"{strict}, {times}," if change.made_strict or rest else times
        sentence = f"--gradaudit in addopts would {effects} and fail {count(len(change.failing), 'test')}."
        if routing.config:
            exempt = f", with {count(len(routing.exempt), 'exemption')}" if routing.exempt else ""
            sentence += f" switch.patch adds it{exempt}."
        elif routing.marked:
            sentence += f" switch.patch marks only the {count(len(routing.marked), 'test')} with something to gain."
        yield sentence
    elif switches := conclusion.having(Verdict.SWITCH):
        cases = {case for decision in switches for case in decision.marker.covers}
        rows = [row for case in sorted(cases) if (row := evidence.worst(case, Engine.GRADAUDIT))]
        before, after = sum(row.baseline or 0.0 for row in rows), sum(row.worst for row in rows)
        yield (
            f"gradaudit's checker makes the cases of {count(len(switches), 'more marker')} strict: "
            f"they take {duration(before)} today, and {duration(after)} with it."
        )


def method(results: Results) -> Iterator[str]:
    policy = results.policy
    yield f"A case fits when three runs pass, each within {policy.budget:g} s. Times are the slowest run."
    devices = " and ".join(device for device in ("cpu", "cuda") if device in policy.ci_devices)
    yield results.target_kind.reporting.scope.format(devices=devices)
    if outside := sum(not marker.in_scope for marker in results.markers):
        yield f"The filters leave out {count(outside, 'other marker')}."
    if results.sites:
        yield "Each test that may reach a checker ran once, with faults planted beside its checks."
    covered = {case for marker in results.markers for case in marker.covers}
    if results.sources and any(row.from_log and row.id not in covered for row in results.cases):
        yield "Times from a log support a patch only with --log-mode, and only for cases that run in that mode."


def census(results: Results) -> Iterator[str]:
    """Counts what `list` found."""
    shown = [marker for marker in results.markers if marker.in_scope]
    for action, noun in (("fast_mode", "fast-mode pin"), ("skip", "skip"), ("guard", "guard")):
        about = Counter(marker.about for marker in shown if marker.action == action)
        if about:
            mixed = f" ({about[About.MIXED]} with a second reason)" if about[About.MIXED] else ""
            timed = about[About.TIME] + about[About.MIXED]
            yield f"{count(about.total(), noun)}: {timed} about time{mixed}, {about[About.OTHER]} for other reasons."
    if xfails := sum(marker.action == "xfail" for marker in shown):
        yield f"{count(xfails, 'expected failure')}."
    candidates = [marker for marker in shown if marker.candidate]
    cases = {case for marker in candidates for case in marker.covers}
    if not shown:
        yield results.looked_at
    yield f"A scan would decide {count(len(candidates), 'marker')}, covering {count(len(cases), 'case')}."
