"""Which tests each of a suite's markers holds, and where it could move to."""

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import pytest

from gradaudit.common.records import Cause, Ending, Outcome
from gradaudit.common.words import summarize
from gradaudit.source.parsed import Source, span
from gradaudit.source.reasons import About
from gradaudit.targets.records import Marker
from gradaudit.targets.suite.edit import METHOD, PARAMETER, functions
from gradaudit.targets.suite.find import Function, SuiteMarker, qualified_name
from gradaudit.targets.suite.lift import TAG
from gradaudit.targets.suite.obstacles import Obstacles
from gradaudit.targets.suite.parameters import is_param, parameter_lists
from gradaudit.targets.suite.pytest_internals import fixture_functions
from gradaudit.targets.suite.reach import Reach
from gradaudit.targets.suite.sources import SuiteSources

_PARAMETER_SET = type(pytest.param())


def tags(item: pytest.Item) -> set[int]:
    return {mark.args[0] for mark in item.iter_markers(TAG)}


class MarkerScopes:
    def __init__(self, sources: SuiteSources, items: dict[str, pytest.Item]) -> None:
        self._sources, self._project, self._items = sources, sources.project, items
        self._obstacles = Obstacles(sources, items)
        reach = Reach()
        self.gradient_tests = {case for case, item in items.items() if _checks_gradients(reach, item)}
        self.held_elsewhere: dict[str, Ending] = {}
        self._held: dict[int, list[str]] = defaultdict(list)
        self._on = {case: tags(item) for case, item in items.items()}
        for case, numbers in self._on.items():
            for number in numbers:
                self._held[number].append(case)
        self._gradients = {n for n, cases in self._held.items() if not self.gradient_tests.isdisjoint(cases)}

    def markers(self) -> Iterator[Marker]:
        for number, (path, marker) in enumerate(self._sources.markers):
            if number in self._gradients or marker.about is not About.OTHER:
                yield self._record(number, path, marker)

    def _record(self, number: int, path: Path, marker: SuiteMarker) -> Marker:
        source = self._project.source(path)
        cases = self._held[number]
        candidate = marker.about is About.TIME and number in self._gradients
        if candidate:
            cases = [case for case in cases if not self._stays_skipped(case, marker)]
        axes = self._axes(source, path, marker, cases) if candidate else {}
        return Marker(
            file=self._project.name(path),
            line=marker.node.lineno,
            span=span(marker.node),
            action="fast_mode" if marker.form == "pin" else "skip",
            subject=self._subject(source, marker, cases),
            reason=marker.reason,
            about=marker.about,
            covers={case: tuple(values[index] for values in axes.values()) for index, case in enumerate(cases)},
            axes=tuple(axes),
            joint_axes=False,
            gradients=not self.gradient_tests.isdisjoint(cases),
            obstacle=self._obstacles.of(number) if candidate else "",
        )

    def _stays_skipped(self, case: str, marker: SuiteMarker) -> bool:
        """Whether a marker that no patch touches makes this one's removal pointless for the test."""
        for number in self._on[case]:
            path, other = self._sources.markers[number]
            if other.form == "pin" or (other.about is About.TIME and number in self._gradients):
                continue
            if other.always or (other.is_mark and other.name == marker.name and "skip" not in other.name):
                return True
            if other.about is About.TIME:  # lifted for the scan, but it will stay
                why = f"{self._project.name(path)}:{other.node.lineno} holds it too"
                self.held_elsewhere[case] = Ending(Outcome.NOT_RUN, why, Cause.HELD_ELSEWHERE)
        return False

    def _subject(self, source: Source, marker: SuiteMarker, cases: list[str]) -> str:
        if marker.form == "param" and cases:
            return summarize([self._items[case].name for case in cases], most=1)
        return qualified_name(source, marker.scope) or "the whole file"

    def _axes(self, source: Source, path: Path, marker: SuiteMarker, cases: list[str]) -> dict[str, list[str]]:
        """Finds, for each place that the marker could move to, where each case would need it."""
        items = [self._items[case] for case in cases]
        if marker.form not in ("decorator", "pytestmark"):
            return {}
        if not isinstance(marker.scope, Function):
            prefix = qualified_name(source, marker.scope)
            names = {f"{prefix}.{name}".lstrip("."): name for name, _ in functions(marker.scope)}
            return {METHOD: [names.get(_definition(item, path), "") for item in items]}
        lists = parameter_lists(source, marker.scope) if marker.is_mark else {}
        return {
            PARAMETER + names: [_parameter_index(source, item, names, written) for item in items]
            for names, written in lists.items()
        }


def _checks_gradients(reach: Reach, item: pytest.Item) -> bool:
    if not isinstance(item, pytest.Function):
        return False
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    used = [*fixture_functions(item), *filter(callable, parameters)]
    return reach.checks_gradients(item.function, item.cls) or any(map(reach.checks_gradients, used))


def _definition(item: pytest.Item, path: Path) -> str:
    """Gives the test's qualified name, if its function is written in this file."""
    function = inspect.unwrap(item.function) if isinstance(item, pytest.Function) else None
    code = getattr(function, "__code__", None)
    return getattr(function, "__qualname__", "") if code and Path(code.co_filename).resolve() == path else ""


def _parameter_index(source: Source, item: pytest.Item, names: str, written: list[ast.expr]) -> str:
    """Finds which element of the written list this test came from; empty if that cannot be told or marked."""
    keys = names.split(",")
    for mark in item.iter_markers("parametrize"):
        given = mark.args[0] if mark.args else ""
        if (given if isinstance(given, str) else ",".join(given)).replace(" ", "") != names:
            continue
        values = [item.callspec.params.get(key) for key in keys]  # type: ignore[attr-defined]
        matches = []
        for index, value in enumerate(mark.args[1]):
            is_set = isinstance(value, _PARAMETER_SET)
            own = value.values if is_set else value if len(keys) > 1 else [value]
            if all(a is b for a, b in zip(own, values, strict=False)):
                matches.append(str(index) if is_set == is_param(source, written[index]) else "")
        return matches[0] if len(matches) == 1 else ""
    return ""
