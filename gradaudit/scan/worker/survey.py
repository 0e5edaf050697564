"""Asks the loaded target what it holds."""

from typing import NamedTuple

from gradaudit.targets.interface import Target
from gradaudit.targets.records import CiJob, Inventory, State


def inventory(target: Target, dtypes: tuple[str, ...]) -> Inventory:
    return target.inventory(dtypes)


class Picture(NamedTuple):
    """What an ordinary run of the target would do."""

    states: dict[str, State]
    schedule: list[list[str]]
    settings: dict[str, str]
    jobs: dict[str, CiJob]
    imported: set[str]  # the patched files that were really loaded


def picture(target: Target) -> Picture:
    return Picture(
        target.states(), target.schedule(), target.settings(), target.jobs(), target.project.overlay.imported
    )
