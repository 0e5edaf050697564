"""The lines in a test from which it reaches a checker: as written, and as a run shows them."""

import ast
import inspect
import re
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from gradaudit.common.sites import Place, Site, Weakness
from gradaudit.source.checks import CHECKER
from gradaudit.source.parsed import Function, Source, first_line
from gradaudit.targets.records import Absence
from gradaudit.targets.suite.items import without_parameters
from gradaudit.targets.suite.marker import qualified_name
from gradaudit.targets.suite.modules import Modules

_COMMENTED_OUT = re.compile(
    rf"\s*#[#\s]*(?:assert |\w+ = |self\.assert\w+\()?[\w.]*?(?:{CHECKER.pattern})\((?!\)|[^()]*\) +\w)"
)
_RENAMED = re.compile(r"\s*def (?:_+|x|no_?|not_|skip_?|disabled?_)test")
_resolved = cache(lambda file: Path(file).resolve())


class WrittenTest(NamedTuple):
    path: Path
    source: Source
    node: Function


class Sites:
    def __init__(self, modules: Modules) -> None:
        self._modules, self._project = modules, modules.project
        self.known: dict[Place, Site] = {}  # what this process has seen of each so far
        self._functions: dict[Path, dict[int, Function]] = {}
        self._calls: dict[Function, list[ast.Call]] = {}

    def definition(self, item: pytest.Item) -> WrittenTest | None:
        """Finds the test's function, if it is written in the project."""
        function = inspect.unwrap(item.function) if isinstance(item, pytest.Function) else None
        if str(getattr(function, "__module__", "")).startswith("gradaudit."):  # made by `make_tests`
            return None
        inner = getattr(getattr(function, "hypothesis", None), "inner_test", function)
        for code in (
            getattr(each, "__code__", None) for each in _with_closure(inspect.unwrap(inner) if inner else None)
        ):
            path = _resolved(code.co_filename) if code else None
            if code and path and self._project.owns(path) and (source := self._modules.source(path)):
                if path not in self._functions:
                    self._functions[path] = {first_line(n): n for n in source.parents if isinstance(n, Function)}
                if node := self._functions[path].get(code.co_firstlineno):
                    return WrittenTest(path, source, node)
        return None

    def written(self, item: pytest.Item) -> list[Place]:
        """Lists the sites that it should reach. A second try after an error is none of them."""
        if not (test := self.definition(item)):
            return []
        around = test.source.ancestors
        calls = (
            call for call in self._calls_of(test) if not any(isinstance(p, ast.ExceptHandler) for p in around(call))
        )
        return sorted({(self._project.name(test.path), call.lineno) for call in calls})

    def locate(self, item: pytest.Item, frames: list[FrameType]) -> tuple[Place, list[FrameType]]:
        """Given the frames from a check outwards, gives its site, and the frames up to the test's own."""
        test, project = self.definition(item), self._project
        files = [_resolved(frame.f_code.co_filename) for frame in frames]
        own = [index for index, file in enumerate(files) if project.owns(file) and file.suffix == ".py"]
        inside = [index for index in own if test and _is_within(frames[index], test)]
        if not (test and inside):  # as in a fixture
            if not own:
                return (item.location[0], (item.location[1] or 0) + 1), []
            return (project.name(files[own[-1]]), frames[own[-1]].f_lineno), frames[: own[-1] + 1]
        line = frames[inside[0]].f_lineno
        starts = [call.lineno for call in self._calls_of(test) if call.lineno <= line <= (call.end_lineno or 0)]
        return (project.name(test.path), max(starts, default=line)), frames[: inside[-1] + 1]

    def completed(
        self, item: pytest.Item, reached: Collection[Site], *, ended: bool = True, failed: bool = False
    ) -> list[Site]:
        """Adds the sites that a test did not reach before it ended, and its name to all."""
        places = {(site.file, site.line) for site in reached}
        missed = [place for place in self.written(item) if place not in places and ended]
        blank = Site(file="", line=0, missed=1, findings=(Weakness.NEVER_RAN,))
        blank = replace(blank, missed_for="a_failure" if failed else "another_check" if reached else "")
        sites = [*reached, *(replace(blank, file=file, line=line) for file, line in missed)]
        return [replace(site, test=without_parameters(item)) for site in sites]

    def absences(self, items: Collection[pytest.Item], checking: Collection[pytest.Item]) -> Iterator[Absence]:
        """Finds checks that are commented out, and tests that are named for a check and make none."""
        named = (item for item in items if re.search("grad_?check", item.name.partition("[")[0]))
        empty = {test for item in named if item not in checking and (test := self.definition(item))}
        for path in sorted({item.path.resolve() for item in items}):
            if not self._project.owns(path) or path.suffix != ".py":
                continue
            lines = path.read_text("utf-8", "replace").split("\n")
            commented = [number for number, line in enumerate(lines, 1) if _COMMENTED_OUT.match(line)]
            found = dict.fromkeys(commented, "the check is commented out")
            if any(map(_RENAMED.match, lines)) and (file := self._modules.source(path)):
                for node in (
                    n for n in file.parents if isinstance(n, Function) and _RENAMED.match(lines[n.lineno - 1])
                ):
                    if not self._is_called(node.name) and any(self._modules.checks.calls_in(file, node)):
                        found[node.lineno] = f"{node.name} has a name that is not collected"
            for _, source, node in (test for test in empty if test.path == path):
                if not any(node.lineno <= number <= (node.end_lineno or 0) for number in commented):
                    found[node.lineno] = f"{qualified_name(source, node)} calls no gradient checker"
            yield from (Absence(f"{self._project.name(path)}:{line}", found[line]) for line in sorted(found))

    def _is_called(self, name: str) -> bool:
        use = re.compile(rf"(?<!def )\b{re.escape(name)}\b".encode())
        return any(use.search(path.read_bytes()) for path in self._project.users.files)

    def _calls_of(self, test: WrittenTest) -> list[ast.Call]:
        if test.node not in self._calls:
            self._calls[test.node] = list(self._modules.checks.calls_in(test.source, test.node))
        return self._calls[test.node]


def _with_closure(function: object) -> list[object]:
    """Puts first any test that a decorator holds without `functools.wraps`."""
    held = inspect.getclosurevars(function).nonlocals.values() if inspect.isfunction(function) else ()
    tests = [value for value in held if inspect.isfunction(value) and value.__name__.startswith("test")]
    return [*(inspect.unwrap(test) for test in tests if test is not function), function]


def _is_within(frame: FrameType, test: WrittenTest) -> bool:
    in_lines = first_line(test.node) <= frame.f_lineno <= (test.node.end_lineno or 0)
    return in_lines and _resolved(frame.f_code.co_filename) == test.path
