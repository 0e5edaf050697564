"""Which of a suite's tests `switch.patch` sends to our checker, and what sending all of them would do."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gradaudit.common.records import Outcome
from gradaudit.scan.decide import Decision
from gradaudit.scan.records import Patch, Results
from gradaudit.source.reasons import names_a_gpu
from gradaudit.targets.interface import Routing
from gradaudit.targets.records import Lift, Watched, plain_id


@dataclass(frozen=True)
class Prospect:
    """What `--gradaudit` would do to the tests that check gradients today."""

    made_strict: int  # checks
    loose: int  # of those, the ones that keep a tolerance above torch's default
    still_fast: int
    seconds_before: float
    seconds_after: float
    failing: list[Watched]


def prospect(results: Results) -> Prospect:
    today = [test for test in results.tests_today if test.outcome.as_expected and test.checks]
    fast = [site for test in today for site in test.sites if site.mode == "fast"]
    return Prospect(
        made_strict=sum(map(_made_strict, today)),
        loose=sum(site.runs - site.weak for site in fast if site.tightest),
        still_fast=sum(site.weak for site in fast),
        seconds_before=sum(test.seconds for test in today),
        seconds_after=sum(test.seconds_ours for test in today),
        failing=[test for test in today if not test.settled and test.sites],
    )


def gains(test: Watched, budget: float) -> bool:
    """Whether our checker makes it strict, or saves a budget's time."""
    runs = test.lift is Lift.NOTHING and test.outcome is Outcome.PASS
    return runs and (_made_strict(test) > 0 or test.seconds - test.seconds_ours > budget)


def route(
    results: Results, decisions: Sequence[Decision], vetoed: Collection[str], closed_files: Collection[str]
) -> tuple[Routing, list[Watched]]:
    """Chooses the way with the fewer edits, if the other patches leave anything to gain. Also gives the tests sent."""
    budget = results.policy.budget
    enabled = [(d, plain_id(case)) for d in decisions for case in d.enables]
    proven = {case for d, case in enabled if d.verdict.patch is Patch.SWITCH and d.marker.action != "fast_mode"}
    mended = {case for d, case in enabled if d.marker.action == "fast_mode" and _edits_the_pin(d)}
    ran = [test for test in results.tests if test.outcome.as_expected or test.outcome is Outcome.TIMEOUT]
    unsafe = [t for t in ran if t.id in vetoed or not (t.id in proven or _is_safe(t, budget))]
    if any(test.fast_checks for test in results.tests):  # what passes in full mode passes our checker
        unsafe += (test for test in results.tests if _may_pass_elsewhere(test, results.policy.ci_devices))
    exempt, unmarkable = sorted({test.name for test in unsafe}), set(map(_function, unsafe))
    sent = [test for test in ran if test.lift is Lift.NOTHING and test.checks and test.name not in exempt]
    gaining = [test for test in sent if gains(test, budget)]
    is_whole = results.config and all(test.outcome is not Outcome.NOT_RUN for test in results.tests)
    others = (case.removesuffix(" (cuda)").partition("[")[0] for case in set(vetoed) - {test.id for test in ran})
    exempt = [*results.uncollected, *sorted({*exempt, *others})]
    if is_whole and 1 + len(exempt) < len({test.name for test in gaining}) and {t.id for t in gaining} - mended:
        return Routing(config=results.config, exempt=tuple(exempt)), sent
    needing = (test for test in gaining if test.id not in mended and test.file and test.file not in closed_files)
    marked = sorted(set(map(_function, needing)) - unmarkable)
    return Routing(marked=tuple(marked)), [test for test in sent if _function(test) in marked]


def _may_pass_elsewhere(test: Watched, ci_devices: Collection[str]) -> bool:
    """Whether it failed here, or was skipped for a reason that another job of the CI may not have."""
    if test.outcome is Outcome.SKIPPED:
        return bool(test.message) and ("cuda" in ci_devices or not names_a_gpu(test.message))
    return test.outcome.failed or test.outcome is Outcome.OUT_OF_MEMORY


def _edits_the_pin(decision: Decision) -> bool:
    return decision.verdict.patch is not Patch.SWITCH or not decision.marker.review


def _made_strict(test: Watched) -> int:
    return sum(site.runs - site.weak for site in test.sites if site.mode == "fast")


def _is_safe(test: Watched, budget: float) -> bool:
    return test.settled and test.seconds_ours - test.seconds <= budget


def _function(test: Watched) -> tuple[str, int]:
    return test.file, test.line
