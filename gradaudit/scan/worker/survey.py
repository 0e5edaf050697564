"""Asks the loaded target what it holds."""

from gradaudit.targets.interface import Target
from gradaudit.targets.records import Inventory, State


def inventory(target: Target, dtypes: tuple[str, ...]) -> Inventory:
    return target.inventory(dtypes)


def states(target: Target) -> tuple[dict[str, State], set[str]]:
    """Tells what an ordinary run does with each case, and which patched files were really imported."""
    return target.states(), target.project.overlay.imported
