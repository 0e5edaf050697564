"""Runs one group of cases as an ordinary run does, under a time limit."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from gradaudit.common import clock
from gradaudit.scan.worker.alarm import within
from gradaudit.scan.worker.libraries import libraries_among, modules_since
from gradaudit.targets.interface import Target
from gradaudit.targets.records import Rehearsed
from gradaudit.workers.traces import tracing


def rehearse(
    target: Target,
    cases: Sequence[str],
    watched: Collection[str] | None,
    *,
    goes_on: bool,
    seconds: float,
    journal: Path,
) -> tuple[Rehearsed, list[str]]:
    """Also gives the libraries that the cases imported."""
    loaded, start = set(sys.modules), clock.now()
    with tracing(journal):
        rehearsed = within(seconds, lambda: target.rehearse(cases, watched, goes_on)) or Rehearsed({})
    return replace(rehearsed, seconds=clock.now() - start), libraries_among(modules_since(loaded))
