"""Reads a suite's files as they are imported, and serves them with their markers tagged or lifted."""

import fnmatch
import re
import sys
from pathlib import Path
from types import CodeType

import pytest

from gradaudit.source.parsed import Source
from gradaudit.source.resolve import Resolver
from gradaudit.targets.imports import Overlay
from gradaudit.targets.project import Project
from gradaudit.targets.suite.find import Conventions, Finder, SuiteMarker
from gradaudit.targets.suite.lift import Observer, tagged
from gradaudit.targets.suite.pytest_internals import rewrite_asserts

_MAY_HOLD_MARKERS = re.compile(rb"pytest|unittest|fast_mode|skipTest|skipCPUIf|def test|class Test")


class SuiteSources:
    def __init__(
        self,
        project: Project,
        overlay: Overlay,
        config: pytest.Config,
        slow_marks: tuple[str, ...],
        lift: bool,
    ) -> None:
        self.project, self._overlay, self._config = project, overlay, config
        self._slow_marks, self._lift = slow_marks, lift
        self.observer = Observer(config)
        self.markers: list[tuple[Path, SuiteMarker]] = []  # a tag's number is its index here
        self._code: dict[Path, CodeType | None] = {}
        self._paths: dict[Source, Path] = {}
        self._modules: dict[tuple[Path, str, int], Source | None] = {}

    def code(self, path: Path) -> CodeType | None:
        if path not in self._code:
            self._code[path] = self._tagged(path) if self.project.owns(path) else None
        patched = self._overlay.code(path)
        return self._code[path] or patched

    def is_test_file(self, path: Path) -> bool:
        return any(path.match(pattern) for pattern in self._config.getini("python_files"))

    def _tagged(self, path: Path) -> CodeType | None:
        if not _MAY_HOLD_MARKERS.search(self._overlay.read(path)) or not (source := self._source(path)):
            return None
        finder = Finder(source, Resolver(self._module), self.conventions())
        found = dict(enumerate(finder.markers(), len(self.markers)))
        if not found:
            return None
        self.markers += [(path, marker) for marker in found.values()]
        tree = tagged(source, found, lift=self._lift)
        rewrite_asserts(tree, source.data, str(path), self._config)
        return compile(tree, path, "exec", dont_inherit=True)

    def _source(self, path: Path) -> Source | None:
        try:
            source = self.project.source(path)
        except (SyntaxError, ValueError):  # the import that follows reports it
            return None
        self._paths[source] = path
        return source

    def conventions(self) -> Conventions:
        lines = (str(line).partition(":") for line in self._config.getini("markers"))
        descriptions = {name.strip(): text.strip() for name, _, text in lines if "(" not in name}
        patterns = ["test", *self._config.getini("python_functions")]

        def is_test(name: str) -> bool:
            return any(name.startswith(pattern) or fnmatch.fnmatch(name, pattern) for pattern in patterns)

        return Conventions(descriptions, self._slow_marks, is_test)

    def _module(self, importer: Source, name: str, level: int) -> Source | None:
        folder = self._paths[importer].parent
        key = folder, name, level
        if key not in self._modules:
            bases = [[folder, *folder.parents][level - 1]] if level else [*map(Path, sys.path), folder, *folder.parents]
            stems = [base.joinpath(*name.split(".")) for base in bases if self.project.owns(base.absolute())]
            files = (file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")))
            file = next((file.resolve() for file in files if file.is_file()), None)
            self._modules[key] = self._source(file) if file and name.partition(".")[0] != "torch" else None
        return self._modules[key]
