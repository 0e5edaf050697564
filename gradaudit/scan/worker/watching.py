"""Runs one test of the inventory under a time limit."""

import sys
from pathlib import Path

from msgspec.structs import replace

from gradaudit.common import clock
from gradaudit.common.records import Outcome
from gradaudit.scan.worker.alarm import Alarm
from gradaudit.scan.worker.libraries import imported_since
from gradaudit.targets.endings import OverTime
from gradaudit.targets.interface import Target
from gradaudit.targets.records import Watched
from gradaudit.workers.traces import tracing


def watch(
    target: Target, test: Watched, following: str | None, *, audits: bool, seconds: float, journal: Path
) -> tuple[Watched, list[str], dict[str, str]]:
    """Also gives the libraries that the test imported, and the hashes of the project's files that it did."""
    loaded, alarm = set(sys.modules), Alarm()
    with tracing(journal):
        try:
            try:
                alarm.set(seconds)
                seen = target.watch(test, following, audits=audits)
            finally:
                alarm.armed = False
        except OverTime:
            seen = replace(test, outcome=Outcome.TIMEOUT, seconds=seconds, seconds_ours=seconds)
        clock.cancel_alarm()
    return seen, *imported_since(loaded, target.project)
