"""Reads a suite's files as they are imported, and serves them with their markers tagged or lifted."""

import fnmatch
import os
import re
import shlex
from functools import cache, cached_property
from pathlib import Path
from types import CodeType

import pytest

from gradaudit.source.parsed import Source
from gradaudit.targets.project import Project
from gradaudit.targets.records import TargetSpec
from gradaudit.targets.suite import ci_jobs
from gradaudit.targets.suite.discovery import is_test_file, serves_tests
from gradaudit.targets.suite.find import Finder, with_context
from gradaudit.targets.suite.find_guards import guards
from gradaudit.targets.suite.find_pins import pins
from gradaudit.targets.suite.items import tags
from gradaudit.targets.suite.lift import Observer, tagged
from gradaudit.targets.suite.marker import Conventions, SuiteMarker
from gradaudit.targets.suite.modules import Modules
from gradaudit.targets.suite.pytest_internals import rewrite_asserts

_MAY_HOLD_MARKERS = re.compile(rb"pytest|unittest|fast_mode|check|skipTest|skipCPUIf|def test|class Test")


class SuiteSources:
    def __init__(self, project: Project, config: pytest.Config, spec: TargetSpec, *, lift: bool) -> None:
        self.project, self._config, self._spec, self._lift = project, config, spec, lift
        self.modules = Modules(project)
        self.observer = Observer(config)
        self.markers: list[tuple[Path, SuiteMarker]] = []  # a tag's number is its index here
        self.is_served = cache(self._is_served)
        self._code: dict[Path, CodeType | None] = {}

    def code(self, path: Path) -> CodeType | None:
        if path not in self._code:
            self._code[path] = self._tagged(path) if self.project.owns(path) else None
        patched = self.project.overlay.code(path)
        return self._code[path] or patched

    def markers_on(self, item: pytest.Item) -> dict[int, SuiteMarker]:
        """Finds the markers that reach a test, by number."""
        return {number: self.markers[number][1] for number in sorted(tags(item))}

    def is_test_file(self, path: Path) -> bool:
        return is_test_file(self._config, path)

    def serves_tests(self, path: Path) -> bool:
        return serves_tests(path, self.project.root, self.is_test_file)

    def _is_served(self, file: str) -> bool:
        return self.project.owns(path := Path(file).resolve()) and self.serves_tests(path)

    def is_in_a_conftest(self, string: str) -> bool:
        return any(re.search(rf"""["']{re.escape(string)}["']""", text) for text in self._conftests.values())

    def conventions(self) -> Conventions:
        lines = (str(line).partition(":") for line in self._config.getini("markers"))
        descriptions = {name.strip(): text.strip() for name, _, text in lines if "(" not in name}
        patterns = ["test", *self._config.getini("python_functions")]

        def is_test(name: str) -> bool:
            return any(name.startswith(pattern) or fnmatch.fnmatch(name, pattern) for pattern in patterns)

        def is_switched(mark: str) -> bool:
            options = (name.replace("_", "") for name in vars(self._config.option))
            return (
                self.is_in_a_conftest(mark)
                or mark in self._unwanted
                or any(re.fullmatch(f"(run|skip|with)?{mark}", name) for name in options)
            )

        return Conventions(descriptions, self._spec.slow_marks, is_test, self._deselected, is_switched)

    @cached_property
    def _conftests(self) -> dict[Path, str]:
        files = (path for path in self.project.users.files if path.name == "conftest.py")
        return {path: path.read_text("utf-8", "replace") for path in files}

    @cached_property
    def _unwanted(self) -> set[str]:
        """Names the marks that the user leaves out of this scan."""
        return ci_jobs.negated(ci_jobs.choice_in(shlex.join(self._spec.pytest_args)))

    @cached_property
    def _deselected(self) -> dict[str, str]:
        project, found = self.project, dict[str, str]()
        for path in self._conftests:
            left_out = ci_jobs.left_out_by_conftest(source) if (source := self.modules.source(path)) else ()
            found |= {mark: f"{project.name(path)}:{line}" for mark, line in left_out}
        for root in dict.fromkeys([project.root, self._config.rootpath]):
            found |= ci_jobs.left_out_by_commands(root)
        options = f"{shlex.join(self._config.getini('addopts'))} {os.environ.get('PYTEST_ADDOPTS', '')}"
        found |= dict.fromkeys(ci_jobs.negated(ci_jobs.choice_in(options)), "addopts")
        return {mark: place for mark, place in found.items() if mark not in self._unwanted}

    def _tagged(self, path: Path) -> CodeType | None:
        if not _MAY_HOLD_MARKERS.search(data := self.project.overlay.read(path)):
            return None
        serves = self.serves_tests(path)
        if not (serves or re.search(rb"pytest|unittest|def test", data)) or not (source := self.modules.source(path)):
            return None
        found = dict(enumerate(self._find(source, inside_functions=serves), len(self.markers)))
        if not found:
            return None
        self.markers += [(path, marker) for marker in found.values()]
        tree = tagged(source, found, lift=self._lift)
        rewrite_asserts(tree, source.data, str(path), self._config)
        return compile(tree, path, "exec", dont_inherit=True)

    def _find(self, source: Source, *, inside_functions: bool) -> list[SuiteMarker]:
        conventions = self.conventions()
        found = list(Finder(source, self.modules.resolver, conventions).markers())
        if inside_functions:
            found += [
                *pins(source, self.modules.checks, conventions),
                *guards(source, self.modules.checks, conventions),
            ]
        return [with_context(source, marker) for marker in found]
