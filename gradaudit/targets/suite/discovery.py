"""Which of a project's files are tests, or serve them. Needs no torch."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

import pytest

from gradaudit.source.layout import python_files

_DEFINES_TESTS = re.compile(rb"(?m)^[ \t]*(?:(?:async )?def test|class Test)")
_FOLDERS = re.compile(r"(?:\w+_)?tests?(?:_\w+)?|unittests?")
_HELPERS = re.compile(r"(?:\w+_)?(?:test\w*|helpers?|kit|fixtures?|conftest)(?:_\w+)?")


def is_test_file(config: pytest.Config, path: Path) -> bool:
    return any(path.match(pattern) for pattern in config.getini("python_files"))


def adopt_test_files(config: pytest.Config, paths: Iterable[str]) -> None:
    """Where no file has a name that pytest collects, has it collect those that are named like tests and define some."""
    folders = [Path(path).resolve() for path in paths] or [Path.cwd()]
    files = [file for folder in folders if folder.is_dir() for file in python_files(folder)]
    if not any(is_test_file(config, file) for file in files):
        for file in files:
            named = "test" in file.stem.lower() or _FOLDERS.fullmatch(file.parent.name)
            if named and not file.name.startswith(("_", "conftest")) and _DEFINES_TESTS.search(file.read_bytes()):
                config.addinivalue_line("python_files", file.name)


def serves_tests(path: Path, root: Path, is_test: Callable[[Path], bool]) -> bool:
    """Whether a file is a test, or there only for tests. A package's own `testing` module is part of the library."""
    if path.name == "conftest.py" or (is_test(path) and _DEFINES_TESTS.search(path.read_bytes())):
        return True
    for folder in (folder for folder in path.parents if folder != root and folder.is_relative_to(root)):
        shipped = (folder.parent / "__init__.py").exists()
        if folder.name == "testing" and not shipped:
            return True
        if _FOLDERS.fullmatch(folder.name) and (not shipped or any(map(is_test, folder.rglob("*.py")))):
            return True
    # In one flat folder with the product, only its name or its tests tell a helper.
    is_flat = not (path.parent / "__init__.py").exists() and any(map(is_test, path.parent.glob("*.py")))
    return is_flat and bool(_HELPERS.fullmatch(path.stem) or _DEFINES_TESTS.search(path.read_bytes()))
