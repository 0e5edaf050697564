"""Runs one test of the inventory under a time limit."""

import sys
from pathlib import Path

from msgspec.structs import replace

from gradaudit.common.records import Outcome
from gradaudit.scan.worker.alarm import within
from gradaudit.scan.worker.libraries import imported_since
from gradaudit.targets.interface import Target
from gradaudit.targets.records import Watched
from gradaudit.workers.traces import tracing


def watch(
    target: Target, test: Watched, following: str | None, *, audits: bool, seconds: float, journal: Path
) -> tuple[Watched, list[str], dict[str, str]]:
    """Also gives the libraries that the test imported, and the hashes of the project's files that it did."""
    loaded = set(sys.modules)
    with tracing(journal):
        seen = within(seconds, lambda: target.watch(test, following, audits=audits))
    seen = seen or replace(test, outcome=Outcome.TIMEOUT, seconds=seconds, seconds_ours=seconds)
    return seen, *imported_since(loaded, target.project)
