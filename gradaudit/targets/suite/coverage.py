"""Which tests each of a suite's markers holds, where it could move to, and what forbids editing it."""

import ast
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import ModuleType

import pytest

from gradaudit.markers.branches import branch_of, branches_using
from gradaudit.markers.removal import removable
from gradaudit.markers.source import Source, span
from gradaudit.markers.suite.edit import METHOD, PARAMETER, functions, is_param, parameter_lists
from gradaudit.markers.suite.find import Found, Function, function_of
from gradaudit.markers.suite.lift import TAG, dormant
from gradaudit.markers.users import exports
from gradaudit.names import summarize
from gradaudit.results.model import About, Marker
from gradaudit.targets.suite.pytest_internals import fixture_functions
from gradaudit.targets.suite.reach import Reach
from gradaudit.targets.suite.sources import SuiteSources

_PARAMETER_SET = type(pytest.param())


def tags(item: pytest.Item) -> set[int]:
    return {mark.args[0] for mark in item.iter_markers(TAG)}


class Coverage:
    def __init__(self, sources: SuiteSources, items: dict[str, pytest.Item]) -> None:
        self._sources, self._project, self._items = sources, sources.project, items
        reach = Reach()
        self.gradient_tests = {case for case, item in items.items() if _checks_gradients(reach, item)}
        self.pinned_elsewhere: dict[str, str] = {}
        self._held: dict[int, list[str]] = defaultdict(list)
        self._on = {case: tags(item) for case, item in items.items()}
        for case, numbers in self._on.items():
            for number in numbers:
                self._held[number].append(case)
        self._gradients = {n for n, cases in self._held.items() if not self.gradient_tests.isdisjoint(cases)}

    def markers(self) -> Iterator[Marker]:
        for number, (path, found) in enumerate(self._sources.found):
            if number in self._gradients or found.about is not About.OTHER:
                yield self._marker(number, path, found)

    def _marker(self, number: int, path: Path, found: Found) -> Marker:
        source = self._project.source(path)
        cases = self._held[number]
        candidate = found.about is About.TIME and number in self._gradients
        if candidate:
            cases = [case for case in cases if not self._stays_skipped(case, found)]
        axes = self._axes(source, path, found, cases) if candidate else {}
        return Marker(
            file=self._project.name(path),
            line=found.node.lineno,
            span=span(found.node),
            action="fast_mode" if found.form == "pin" else "skip",
            subject=self._subject(source, found, cases),
            reason=found.reason,
            about=found.about,
            covers={case: tuple(values[index] for values in axes.values()) for index, case in enumerate(cases)},
            axes=tuple(axes),
            joint_axes=False,
            gradients=not self.gradient_tests.isdisjoint(cases),
            obstacle=self._obstacle(source, path, found, number) if candidate else "",
        )

    def _stays_skipped(self, case: str, found: Found) -> bool:
        """Whether a marker that no patch touches makes this one's removal pointless for the test."""
        for number in self._on[case]:
            path, other = self._sources.found[number]
            if other.form == "pin" or (other.about is About.TIME and number in self._gradients):
                continue
            if other.always or (other.is_mark and other.name == found.name and "skip" not in other.name):
                return True
            if other.about is About.TIME:  # lifted for the scan, but it will stay
                self.pinned_elsewhere[case] = f"{self._project.name(path)}:{other.node.lineno} holds it too"
        return False

    def _subject(self, source: Source, found: Found, cases: list[str]) -> str:
        if found.form == "param" and cases:
            return summarize([self._items[case].name for case in cases], most=1)
        return _qualified(source, found.scope) or "the whole file"

    def _axes(self, source: Source, path: Path, found: Found, cases: list[str]) -> dict[str, list[str]]:
        """For each place that the marker could move to, where each case would need it."""
        items = [self._items[case] for case in cases]
        if found.form not in ("decorator", "pytestmark"):
            return {}
        if not isinstance(found.scope, Function):
            prefix = _qualified(source, found.scope)
            names = {f"{prefix}.{name}".lstrip("."): name for name, _ in functions(found.scope)}
            return {METHOD: [names.get(_definition(item, path), "") for item in items]}
        lists = parameter_lists(source, found.scope) if found.is_mark else {}
        return {
            PARAMETER + names: [_parameter_index(source, item, names, written) for item in items]
            for names, written in lists.items()
        }

    def _obstacle(self, source: Source, path: Path, found: Found, number: int) -> str:
        if number in dormant:
            return "does not skip here; scan in the environment that it is meant for"
        if not removable(source, found.node):
            return "is written in a way that cannot be edited safely"
        if path not in self._seen:
            return "its own file was not collected; scan a path that includes it"
        if user := self._unseen_user(source, path, found):
            return f"{user} may use it too, and was not collected; scan a path that includes it"
        if place := next(self._unrun(source, path, found), None):
            return f"the code at {place} did not run here, and may need it"
        # Unlike a mark, these act whenever the function is called.
        if not found.is_mark and isinstance(found.scope, Function) and self._is_referred_to(found.scope.name):
            return f"other code uses {found.scope.name}, and would change too"
        return ""

    def _unseen_user(self, source: Source, path: Path, found: Found) -> str | None:
        if found.form == "param" and not self._sources.is_test_file(path):
            # It may end up in a fixture, which tests get without any import.
            within = path.parent if path.name == "conftest.py" else self._project.root
            files = (file for file in self._project.users.files if file.is_relative_to(within))
            unseen = (file for file in files if self._sources.is_test_file(file) and file not in self._seen)
            if file := next(unseen, None):
                return self._project.name(file)
        users = (self._project.unseen_user(*name, self._seen) for name in self._carriers(source, path, found))
        return next(filter(None, users), None)

    def _unrun(self, source: Source, path: Path, found: Found) -> Iterator[str]:
        """Where tests under the marker may be defined on another machine, as after `if has_extension:`."""
        inside = () if isinstance(found.scope, Function) or found.form == "param" else ast.walk(found.scope)
        tests = (n for n in inside if isinstance(n, Function | ast.ClassDef) and n.name.lower().startswith("test"))
        branches = [(path, source, branch_of(source, test)) for test in tests]
        for name, _ in self._carriers(source, path, found):
            for file in self._mentions.get(name, ()):
                user = self._project.source(file)
                branches += [(file, user, branch) for branch in branches_using(user, [name])]
        for file, user, branch in branches:
            if branch and not function_of(user, branch) and (file, getattr(branch, "name", "")) not in self._defined:
                yield f"{self._project.name(file)}:{branch.lineno}"

    def _carriers(self, source: Source, path: Path, found: Found) -> list[tuple[str, Path]]:
        """The names that carry the marker, subclasses included, each with its file."""
        names = [(name, path) for name in exports(source, found.node)]
        namespace = vars(self._modules[path]) if path in self._modules else {}
        classes = [cls for name, _ in names if inspect.isclass(cls := namespace.get(name))]
        for cls in classes:
            classes += type.__subclasses__(cls)
            if home := getattr(sys.modules.get(cls.__module__), "__file__", None):
                names.append((cls.__name__, Path(home).resolve()))
        return names

    def _is_referred_to(self, name: str) -> bool:
        return any(name in self._project.source(path).mentions for path in self._mentions.get(name, ()))

    @cached_property
    def _defined(self) -> set[tuple[Path, str]]:
        """The classes and functions that gave tests, by file and name."""
        places = {(item.path, item.nodeid.partition("[")[0]) for item in self._items.values()}
        resolved = {path: path.resolve() for path in {path for path, _ in places}}
        return {(resolved[path], name) for path, node in places for name in node.split("::")[1:]}

    @cached_property
    def _modules(self) -> dict[Path, ModuleType]:
        return self._project.modules()

    @cached_property
    def _seen(self) -> set[Path]:
        """The files whose tests, if they have any, were collected."""
        collected = {path.resolve() for path in {item.path for item in self._items.values()}}
        return collected | {path for path in self._modules if not self._sources.is_test_file(path)}

    @cached_property
    def _mentions(self) -> dict[str, list[Path]]:
        """By word, the loaded files that have it anywhere but after `def`."""
        found = defaultdict(list)
        for path in self._modules:
            for word in set(re.findall(r"(?<!def )\b\w+", path.read_text("utf-8", "replace"))):
                found[word].append(path)
        return found


def _checks_gradients(reach: Reach, item: pytest.Item) -> bool:
    if not isinstance(item, pytest.Function):
        return False
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    used = [*fixture_functions(item), *filter(callable, parameters)]
    return reach.checks_gradients(item.function, item.cls) or any(map(reach.checks_gradients, used))


def _qualified(source: Source, scope: ast.AST) -> str:
    return ".".join(reversed([node.name for node in (scope, *source.ancestors(scope)) if hasattr(node, "name")]))


def _definition(item: pytest.Item, path: Path) -> str:
    """The test's qualified name, if its function is written in this file."""
    function = inspect.unwrap(item.function) if isinstance(item, pytest.Function) else None
    code = getattr(function, "__code__", None)
    return getattr(function, "__qualname__", "") if code and Path(code.co_filename).resolve() == path else ""


def _parameter_index(source: Source, item: pytest.Item, names: str, written: list[ast.expr]) -> str:
    """Which element of the written list this test came from; empty if that cannot be told or marked."""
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
