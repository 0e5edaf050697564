"""Runs one group of cases as an ordinary run does, under a time limit."""

import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from gradaudit.common import clock
from gradaudit.scan.worker.alarm import Alarm
from gradaudit.scan.worker.libraries import libraries_among, modules_since
from gradaudit.targets.endings import OverTime
from gradaudit.targets.interface import Target
from gradaudit.targets.records import Rehearsed
from gradaudit.workers.traces import tracing


def rehearse(
    target: Target, cases: Sequence[str], watched: Collection[str], *, goes_on: bool, seconds: float, journal: Path
) -> tuple[Rehearsed, list[str]]:
    """Also gives the libraries that the cases imported."""
    loaded, alarm = set(sys.modules), Alarm()
    with tracing(journal):
        try:
            try:
                alarm.set(seconds)
                rehearsed = target.rehearse(cases, watched, goes_on)
            finally:
                alarm.armed = False
        except OverTime:
            rehearsed = Rehearsed({}, {}, {})
        clock.cancel_alarm()
    return rehearsed, libraries_among(modules_since(loaded))
