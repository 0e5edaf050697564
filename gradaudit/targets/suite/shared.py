"""Which tests may meet a guard or a pin that stands outside them, and through which calls."""

import ast
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import NamedTuple

import pytest

from gradaudit.source.branches import may_be_passed_over
from gradaudit.source.parsed import Function, Node, Source, dotted, first_line, keyword, span
from gradaudit.source.reasons import fault_in
from gradaudit.source.users import exports
from gradaudit.targets.records import Branch, HelperCall
from gradaudit.targets.suite.marker import (
    MACHINE,
    SuiteMarker,
    Use,
    draws_examples,
    function_of,
    is_condition,
    statement_of,
)
from gradaudit.targets.suite.obstacles import Obstacles
from gradaudit.targets.suite.reach import Reach
from gradaudit.targets.suite.sites import Sites
from gradaudit.targets.suite.sources import SuiteSources


class Callers(NamedTuple):
    """The calls that rely on a helper's default."""

    groups: dict[str, str]  # by case, the group of calls that it may make
    calls: tuple[HelperCall, ...]
    obstacle: str
    ways: list[Use]
    unfreeable: dict[str, str]  # the cases whose calls a file that was not collected may make too


class Shared:
    def __init__(
        self, sources: SuiteSources, sites: Sites, obstacles: Obstacles, tests: Mapping[str, pytest.Item]
    ) -> None:
        """`tests` are those that may check gradients."""
        self._sources, self._project, self._tests = sources, sources.project, tests
        self._sites, self._obstacles, self._conventions = sites, obstacles, sources.conventions()
        self._uses = cache(self._find_uses)
        self._cases_of: dict[Function, list[str]] = {}
        for case, item in tests.items():
            if test := sites.definition(item):
                self._cases_of.setdefault(test.node, []).append(case)
        self._defined = set(self._cases_of)

    def cases(self, path: Path, function: ast.AST | None) -> list[str]:
        """Errs towards listing a test: the run of each shows whether it does meet the marker."""
        if not isinstance(function, Function):
            is_common = not self._sources.is_test_file(path)
            return [case for case, item in self._tests.items() if is_common or item.path.resolve() == path]
        if function not in self._cases_of:

            def is_it(value: FunctionType) -> bool:
                code = value.__code__
                return code.co_firstlineno == first_line(function) and Path(code.co_filename).resolve() == path

            reach = Reach(is_it)
            self._cases_of[function] = [case for case, item in self._tests.items() if reach.from_test(item)]
        return self._cases_of[function]

    def callers(self, default: SuiteMarker) -> Callers:
        """Finds the calls in the whole project. Those that one test makes form a group, and get one mode."""
        helper, obstacle = default.scope, ""
        all_ways, unfreeable = list[Use](), dict[str, str]()
        assert isinstance(helper, Function)
        groups: list[tuple[set[str], list[tuple[str, ast.Call]]]] = []
        for path, source, use in self._uses(helper):
            call, place = source.parents[use], f"{self._project.name(path)}:{use.lineno}"
            if not isinstance(call, ast.Call) or call.func is not use:
                obstacle = f"{helper.name} is handed on at {place}, where its mode cannot be set"
            elif not self._sources.serves_tests(path):
                obstacle = f"{helper.name} is also called at {place}, outside the tests"
            elif not _chooses(helper, call, default.name):
                ways = [Use(path, source, use), *self.ways_to(Use(path, source, use))]
                cases = set(self.cases(path, function_of(source, call)))
                all_ways += ways
                if why := self.unseen_use(ways):
                    unfreeable |= dict.fromkeys(cases, why)
                joined = [group for group in groups if not cases.isdisjoint(group[0])]
                calls = [*(each for _, found in joined for each in found), (self._project.name(path), call)]
                groups = [group for group in groups if cases.isdisjoint(group[0])]
                groups.append((cases.union(*(found for found, _ in joined)), calls))
        named = {f"{calls[0][0]}:{calls[0][1].lineno}": (cases, calls) for cases, calls in groups}
        return Callers(
            {case: name for name, (cases, _) in named.items() for case in sorted(cases)},
            tuple(
                sorted(HelperCall(file, span(call), name) for name, (_, calls) in named.items() for file, call in calls)
            ),
            obstacle,
            all_ways,
            unfreeable,
        )

    def ways_to(self, start: Use) -> list[Use]:
        """Finds the uses of the function or the constant that holds the code, then theirs, out to the tests."""
        found, seen = [start], {start.node}
        for path, source, node in found:
            function = function_of(source, node)
            if self._conventions.is_test(source, function):
                continue
            for use in self._uses(function) if function else self._readers(path, source, node):
                if use.node not in seen:
                    seen.add(use.node)
                    found.append(use)
        return found[1:]

    def unseen_use(self, ways: Collection[Use]) -> str:
        """Says why one of the ways may be taken by a test that was not collected here."""
        functions = ((way, function_of(way.source, way.node)) for way in ways)
        tests = ((way, test) for way, test in functions if test and self._conventions.is_test(way.source, test))
        undefined = (
            f"{test.name} at {self._project.name(way.path)}:{test.lineno} may use it too, and was not collected"
            for way, test in tests
            if test not in self._defined
        )
        return self._obstacles.unseen_use(ways) or next(undefined, "")

    def branches(self, ways: Iterable[Use]) -> tuple[Branch, ...]:
        """Picks the ways that a test may pass without taking."""
        found = set()
        for path, source, node in ways:
            function = function_of(source, node)
            if function and may_be_passed_over(source, node, function) and (cases := self.cases(path, function)):
                found.add(Branch(self._project.name(path), span(statement_of(source, node)), tuple(cases)))
        return tuple(sorted(found))

    def doubt_in_callers(self, cases: Collection[str]) -> str:
        """Finds a test that may close a helper's guard for a cause of its own."""
        for test in filter(None, (self._sites.definition(self._tests[case]) for case in cases if case in self._tests)):
            calls = self._sources.modules.checks.calls_in(test.source, test.node)
            options = (item.value for call in calls for item in call.keywords)
            lines = test.source.lines[first_line(test.node) - 1 : test.node.end_lineno]
            conditions = (value for value in options if is_condition(value))
            on_machine = any(MACHINE.search(test.source.code(condition)) for condition in conditions)
            if on_machine or fault_in("\n".join(line.partition("#")[2] for line in lines)) or draws_examples(test.node):
                return f"{test.node.name} may need it for a fault, for another machine or for other examples"
        return ""

    def _readers(self, path: Path, source: Source, node: Node) -> Iterator[Use]:
        for name in exports(source, node):
            for file in dict.fromkeys([path, *self._project.users.of(name, path)]):
                if reader := self._sources.modules.source(file):
                    uses = (use for use in reader.mentions.get(name, ()) if isinstance(use.ctx, ast.Load))
                    yield from (Use(file, reader, use) for use in uses)

    def _find_uses(self, helper: Function) -> list[Use]:
        modules, uses = self._sources.modules, []
        for path in self._project.users.files:
            if helper.name.encode() not in path.read_bytes() or not (source := modules.source(path)):
                continue
            aliases = [name for name, found in source.imports.items() if any(a.name == helper.name for a in found)]
            for use in (use for name in {helper.name, *aliases} for use in source.mentions.get(name, ())):
                found = modules.resolver.function(source, use)
                if found[1] is helper if found else self._may_be_a_method_call(path, source, use):
                    uses.append(Use(path, source, use))
        return uses

    def _may_be_a_method_call(self, path: Path, source: Source, use: ast.Name | ast.Attribute) -> bool:
        """Whether a gradient test or a mixin calls the name on an object whose class we cannot see."""
        owner = dotted(use).partition(".")[0]
        if (
            not isinstance(use, ast.Attribute)
            or owner in source.imports
            or not isinstance(source.parents[use], ast.Call)
        ):
            return False
        return owner == "self" or bool(self.cases(path, function_of(source, use)))


def _chooses(helper: Function, call: ast.Call, parameter: str) -> bool:
    """Whether the call gives the parameter a value of its own, as far as its text shows."""
    names = [each.arg for each in (*helper.args.posonlyargs, *helper.args.args) if each.arg not in ("self", "cls")]
    return bool(keyword(call, parameter)) or parameter in names[: len(call.args)]
