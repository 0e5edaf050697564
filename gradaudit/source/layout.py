"""Where a project starts, and which Python files it has."""

import os
from functools import cache
from glob import glob
from pathlib import Path

from gradaudit.common.files import site_packages

_PACKAGING = ("pyproject.toml", "setup.py", "setup.cfg")
CONFIGURATION = (*_PACKAGING, "tox.ini", "pytest.ini", "pytest.toml", "conftest.py")
_SIGNS_OF_A_SUITE = ("tests", "test", "test_*.py", "*_test.py")
_NOT_THE_PROJECTS = ("build", "node_modules", "site-packages", "third_party")


def nearest_with(start: Path, *names: str) -> Path | None:
    """Finds the nearest folder, from `start` upwards, that holds one of the names."""
    return next((p for p in (start, *start.parents) if any((p / name).exists() for name in names)), None)


def matches(root: Path, pattern: str) -> list[Path]:
    """Finds what a shell would. `Path.glob` refuses "." and absolute patterns."""
    return [(root / name).resolve() for name in glob(pattern, root_dir=root, recursive=True)]  # noqa: PTH207


def is_in_a_project(folder: Path) -> bool:
    return bool(nearest_with(folder, *CONFIGURATION)) or any(any(folder.glob(sign)) for sign in _SIGNS_OF_A_SUITE)


def project_root(home: Path) -> Path:
    """Finds the nearest project, of which a repository may hold several. Failing that, takes the working folder."""
    if root := nearest_with(home, *_PACKAGING, ".git"):
        return root
    if home.is_relative_to(cwd := Path.cwd().resolve()):
        return cwd
    return home if home.is_dir() else home.parent


@cache
def patch_root(folder: Path, fallback: Path) -> Path:
    """Finds where `git apply` would run: the folder of installed packages, or the repository's root."""
    if root := site_packages(folder) or nearest_with(folder, ".git"):
        return root
    return fallback if folder.is_relative_to(fallback) else import_root(folder)


def import_root(folder: Path) -> Path:
    """Finds the folder above all the packages around this one."""
    return next(p for p in (folder, *folder.parents) if not (p / "__init__.py").exists())


@cache
def python_files(root: Path) -> tuple[Path, ...]:
    """Lists them, without environments and builds. A process walks each tree once."""
    found: list[Path] = []
    for folder, folders, files in () if site_packages(root) else os.walk(root):
        environment = "pyvenv.cfg" in files or "conda-meta" in folders
        foreign = () if "__init__.py" in files else _NOT_THE_PROJECTS  # a package ships all that it holds
        folders[:] = [] if environment else sorted(f for f in folders if f[0] != "." and f not in foreign)
        paths = (Path(folder, file) for file in sorted(files) if file.endswith(".py"))
        found += (path for path in paths if os.access(path, os.R_OK))
    return tuple(found)
