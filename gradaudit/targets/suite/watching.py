"""Runs one test with an auditor around its checks."""

from collections.abc import Callable
from functools import partial

import pytest
from msgspec.structs import replace

from gradaudit.check.audit.auditor import Auditor, Flipper
from gradaudit.check.intercept import intercept
from gradaudit.common import clock
from gradaudit.common.records import Ending, Outcome, storable
from gradaudit.common.sites import Place, Site, Weakness, with_finding
from gradaudit.targets.records import Watched
from gradaudit.targets.suite.sites import Sites

_MOST_FLIPS = 8  # each is a run of the test


def watch(test: Watched, item: pytest.Item, sites: Sites, run: Callable[[], Ending], *, audits: bool) -> Watched:
    auditor = Auditor(partial(sites.locate, item), sites.known)
    with intercept(ours=False, around=auditor if audits else None) as counts:
        start = clock.now()
        ending = run()
        elsewhere = clock.now() - start - auditor.spent
    found = dict(auditor.sites)
    if ending.outcome.ran_well:
        expects_failure = item.get_closest_marker("xfail") is not None
        doubted = [place for place in found if auditor.losses[place] or expects_failure]
        for place in filter(partial(_is_unheeded, auditor, run), doubted[:_MOST_FLIPS]):
            found[place] = with_finding(found[place], Weakness.UNHEEDED)
    reached: list[Site] = list(found.values())
    checks = counts.full + counts.fast
    # A check that we did not see, as a call of our own checker, may stand at any site.
    is_complete = ending.outcome is not Outcome.TIMEOUT and sum(site.runs for site in reached) >= checks
    return replace(
        test,
        outcome=ending.outcome,
        message=storable(ending.message),
        seconds=round(elsewhere + sum(site.seconds for site in reached), 6),
        seconds_ours=round(elsewhere + sum(site.seconds_ours for site in reached), 6),
        checks=checks,
        fast_checks=sum(site.runs for site in reached if site.mode == "fast") if audits else counts.fast,
        settled=audits and auditor.settled and ending.outcome is not Outcome.TIMEOUT,
        sites=tuple(sites.completed(item, reached, ended=is_complete, failed=ending.outcome.failed)),
    )


def _is_unheeded(auditor: Auditor, run: Callable[[], Ending], place: Place) -> bool:
    """Runs the test again with the other verdict at one site, to see whether that fails it."""
    flipper = Flipper(auditor, place)
    with intercept(ours=False, around=flipper):
        outcome = run().outcome
    return flipper.reached and not outcome.failed and outcome is not Outcome.TIMEOUT
