"""Which tests each of a suite's markers holds, and where it could move to."""

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import pytest

from gradaudit.common.records import Cause, Ending, Outcome
from gradaudit.common.words import summarize
from gradaudit.source.parsed import Function, Source, span
from gradaudit.source.reasons import About
from gradaudit.targets.records import Marker
from gradaudit.targets.suite.edit import CALL, METHOD, PARAMETER, functions
from gradaudit.targets.suite.items import parameters, tags
from gradaudit.targets.suite.marker import SuiteMarker, Use, qualified_name
from gradaudit.targets.suite.obstacles import Obstacles
from gradaudit.targets.suite.parameters import is_param, parameter_lists
from gradaudit.targets.suite.reach import Reach
from gradaudit.targets.suite.shared import Callers, Shared
from gradaudit.targets.suite.sites import Sites, WrittenTest
from gradaudit.targets.suite.sources import SuiteSources

_PARAMETER_SET = type(pytest.param())


class MarkerScopes:
    def __init__(self, sources: SuiteSources, sites: Sites, items: Mapping[str, pytest.Item]) -> None:
        self._sources, self._project, self._items = sources, sources.project, items
        self._obstacles = Obstacles(sources, items)
        reach = Reach()
        self.gradient_tests = {case: item for case, item in items.items() if reach.from_test(item)}
        self.held_elsewhere: dict[str, Ending] = {}
        self._held: dict[int, list[str]] = defaultdict(list)
        self._on = {case: tags(item) for case, item in items.items()}
        for case, numbers in self._on.items():
            for number in numbers:
                self._held[number].append(case)
        self._callers: dict[int, Callers] = {}
        shared = self._shared = Shared(sources, sites, self._obstacles, self.gradient_tests)
        for number, (path, marker) in enumerate(sources.markers):
            if marker.is_default:
                self._callers[number] = shared.callers(marker)
                self._held[number] = list(self._callers[number].groups)
            elif not marker.in_test and not marker.skips:
                self._held[number] = shared.cases(path, marker.scope)
        self._gradients = {n for n, cases in self._held.items() if not self.gradient_tests.keys().isdisjoint(cases)}

    def markers(self) -> Iterator[Marker]:
        for number, (path, marker) in enumerate(self._sources.markers):
            if number in self._gradients or (marker.about is not About.OTHER and not marker.inert):
                yield self._record(number, path, marker)

    def has_unseen_heirs(self, test: WrittenTest) -> bool:
        return bool(self._obstacles.unseen_use([Use(*test)]))

    def _record(self, number: int, path: Path, marker: SuiteMarker) -> Marker:
        source = self._project.source(path)
        cases, callers = self._held[number], self._callers.get(number)
        axes, obstacle, ways = {}, "", list[Use]()
        if marker.lift and number in self._gradients:
            cases = [case for case in cases if not self._stays_skipped(case, marker)]
            axes = {CALL: [callers.groups[c] for c in cases]} if callers else self._axes(source, path, marker, cases)
            if not (marker.in_test or marker.skips):
                ways = callers.ways if callers else self._shared.ways_to(Use(path, source, marker.node))
            own = callers.obstacle if callers else self._obstacles.of(number) or self._shared.unseen_use(ways)
            obstacle = marker.obstacle or own
            if marker.form == "guard" and not marker.in_test:
                obstacle = obstacle or self._shared.doubt_in_callers(cases)
        return Marker(
            file=self._project.name(path),
            line=marker.node.lineno,
            span=span(marker.node),
            action="fast_mode" if marker.form == "pin" else "guard" if marker.form == "guard" else "skip",
            subject=self._subject(source, marker, cases),
            reason=marker.reason,
            about=marker.about,
            covers={case: tuple(values[index] for values in axes.values()) for index, case in enumerate(cases)},
            axes=tuple(axes),
            joint_axes=False,
            gradients=not self.gradient_tests.keys().isdisjoint(cases),
            obstacle=obstacle,
            review=marker.review,
            inert=marker.inert,
            gated=marker.is_gated,
            shared=not marker.in_test,
            calls=callers.calls if callers else (),
            unfreeable=callers.unfreeable if callers else {},
            branches=self._shared.branches(ways),
        )

    def _stays_skipped(self, case: str, marker: SuiteMarker) -> bool:
        """Whether a marker that the same patch leaves makes this one's removal pointless for the test."""
        assert marker.lift
        for number in self._on[case]:
            path, other = self._sources.markers[number]
            is_decided = other.lift and number in self._gradients
            if not other.skips or other.inert or (is_decided and other.lift and other.lift <= marker.lift):
                continue
            if other.always or (other.is_mark and other.name == marker.name and "skip" not in other.name):
                return True
            if not is_decided and (other.deselected or (other.lift and not other.is_gated)):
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
        values = [parameters(item).get(key) for key in keys]
        matches = []
        for index, value in enumerate(mark.args[1]):
            is_set = isinstance(value, _PARAMETER_SET)
            own = value.values if is_set else value if len(keys) > 1 else [value]
            if all(a is b for a, b in zip(own, values, strict=False)):
                matches.append(str(index) if is_set == is_param(source, written[index]) else "")
        return matches[0] if len(matches) == 1 else ""
    return ""
