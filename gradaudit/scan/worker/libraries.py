"""Finds the libraries that a run has imported. CI pays for those once, whichever case comes first."""

import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType

from gradaudit.common.files import site_packages
from gradaudit.targets.project import Project


def modules_since(loaded: Collection[str]) -> dict[str, ModuleType]:
    return {name: module for name, module in sys.modules.copy().items() if name not in loaded}


def libraries_among(modules: Mapping[str, ModuleType]) -> list[str]:
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in modules.items()}
    return [name for name, file in files.items() if isinstance(file, str) and site_packages(Path(file))]


def imported_since(loaded: Collection[str], project: Project) -> tuple[list[str], dict[str, str]]:
    """Gives the new libraries, and the hashes of the project's own new files."""
    new = modules_since(loaded)
    libraries = libraries_among(new)
    own = set(project.modules({name: new[name] for name in new.keys() - libraries}))
    return libraries, project.hashes(own | project.extensions() if new else own)
