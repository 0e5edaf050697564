"""What forbids editing a suite's marker, whatever is measured."""

import ast
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from types import ModuleType

import pytest

from gradaudit.source.branches import branch_of, branches_using
from gradaudit.source.parsed import Function, Node, Source
from gradaudit.source.removal import removable
from gradaudit.source.users import exports, top_statement
from gradaudit.targets.suite.items import without_parameters
from gradaudit.targets.suite.marker import SuiteMarker, Use, function_of, is_fixture, qualified_name
from gradaudit.targets.suite.sources import SuiteSources

_UNSEEN = "{} may use it too, and was not collected; scan a path that includes it"


class Obstacles:
    def __init__(self, sources: SuiteSources, items: Mapping[str, pytest.Item]) -> None:
        self._sources, self._project, self._items = sources, sources.project, items
        self._unseen_users: dict[tuple[ast.AST, bool], str | None] = {}  # by statement at the top of a file

    def of(self, number: int) -> str:
        path, marker = self._sources.markers[number]
        source = self._project.source(path)
        if number in self._sources.observer.dormant:
            return "does not skip here; scan in the environment that it is meant for"
        if marker.form != "pin" and not removable(source, marker.node):
            return "is written in a way that cannot be edited safely"
        if not self._sources.serves_tests(path):
            return "stands outside the tests"
        if path not in self._seen:
            return "its own file was not collected; scan a path that includes it"
        carriers = self._carriers(source, path, marker.node)
        if user := self._unseen_user(path, marker.form == "param" or is_fixture(marker.scope), carriers):
            return _UNSEEN.format(user)
        if place := next(self._unrun(source, path, marker, carriers), None):
            return f"the code at {place} did not run here, and may need it"
        # Unlike a mark, these act whenever the function is called.
        in_body = marker.in_test and not marker.is_mark
        if (
            in_body
            and isinstance(marker.scope, Function)
            and self._is_referred_to(path, source, marker.scope, carriers)
        ):
            return f"other code uses {marker.scope.name}, and would change too"
        return ""

    def unseen_use(self, uses: Iterable[Use]) -> str:
        """Names a file that was not collected, and that has one of them or may import or inherit it."""
        user = next(filter(None, map(self._unseen_user_of, uses)), None)
        return _UNSEEN.format(user) if user else ""

    def _unseen_user_of(self, use: Use) -> str | None:
        if use.path not in self._seen and self._sources.is_test_file(use.path):
            return self._project.name(use.path)
        in_a_fixture = is_fixture(function_of(use.source, use.node))
        key = top_statement(use.source, use.node), in_a_fixture
        if key not in self._unseen_users:
            carriers = self._carriers(use.source, use.path, use.node)
            self._unseen_users[key] = self._unseen_user(use.path, in_a_fixture, carriers)
        return self._unseen_users[key]

    def _unseen_user(self, path: Path, in_a_fixture: bool, carriers: list[tuple[str, Path]]) -> str | None:
        if in_a_fixture and not self._sources.is_test_file(path):  # which tests get without any import
            within = path.parent if path.name == "conftest.py" else self._project.root
            files = (file for file in self._project.users.files if file.is_relative_to(within))
            unseen = (file for file in files if self._sources.is_test_file(file) and file not in self._seen)
            if file := next(unseen, None):
                return self._project.name(file)
        users = (self._project.unseen_user(*name, self._seen) for name in carriers)
        return next(filter(None, users), None)

    def _unrun(
        self, source: Source, path: Path, marker: SuiteMarker, carriers: list[tuple[str, Path]]
    ) -> Iterator[str]:
        """Finds where tests under the marker may be defined on another machine, as after `if has_extension:`."""
        inside = () if isinstance(marker.scope, Function) or marker.form == "param" else ast.walk(marker.scope)
        tests = (n for n in inside if isinstance(n, Function | ast.ClassDef) and n.name.lower().startswith("test"))
        branches = [(path, source, branch_of(source, test)) for test in tests]
        for name, _ in carriers:
            for file in self._mentions.get(name, ()):
                user = self._project.source(file)
                branches += [(file, user, branch) for branch in branches_using(user, [name])]
        for file, user, branch in branches:
            if branch and not function_of(user, branch) and not self._gave_tests(file, user, branch):
                yield f"{self._project.name(file)}:{branch.lineno}"

    def _gave_tests(self, path: Path, source: Source, branch: Node) -> bool:
        return isinstance(branch, Function | ast.ClassDef) and (path, qualified_name(source, branch)) in self._defined

    def _carriers(self, source: Source, path: Path, node: Node) -> list[tuple[str, Path]]:
        """Lists the names that carry the node, subclasses included, each with its file."""
        names = [(name, path) for name in exports(source, node)]
        namespace = vars(self._modules[path]) if path in self._modules else {}
        classes = [cls for name, _ in names if inspect.isclass(cls := namespace.get(name))]
        for cls in classes:
            classes += type.__subclasses__(cls)
            if home := getattr(sys.modules.get(cls.__module__), "__file__", None):
                names.append((cls.__name__, Path(home).resolve()))
        return names

    def _is_referred_to(self, path: Path, source: Source, test: Function, carriers: list[tuple[str, Path]]) -> bool:
        """Whether code reads its name. Many classes have a method of that name, so only its own class's users count."""
        files = set(self._mentions.get(test.name, ()))
        if isinstance(source.parents[test], ast.ClassDef):
            files &= {path}.union(*([home, *self._mentions.get(name, ())] for name, home in carriers))
        uses = (use for file in files for use in self._project.source(file).mentions.get(test.name, ()))
        return any(isinstance(use.ctx, ast.Load) for use in uses)

    def _only_runs_tests(self, path: Path) -> bool:
        """Whether it is a script that gathers tests for unittest, and so runs the cases that were collected."""
        data = b"" if self._sources.is_test_file(path) else path.read_bytes()
        return b"unittest.main(" in data and not re.search(rb"\b(?:def|class|lambda)\b", data)

    @cached_property
    def _defined(self) -> set[tuple[Path, str]]:
        """Finds the classes and functions that gave tests, by file and qualified name."""
        places = {(item.path, without_parameters(item)) for item in self._items.values()}
        resolved = {path: path.resolve() for path in {path for path, _ in places}}
        names = ((path, accumulate(node.split("::")[1:], "{}.{}".format)) for path, node in places)
        return {(resolved[path], name) for path, outer_to_inner in names for name in outer_to_inner}

    @cached_property
    def _modules(self) -> dict[Path, ModuleType]:
        return self._project.modules()

    @cached_property
    def _seen(self) -> set[Path]:
        """Finds the files whose tests, if they have any, were collected."""
        collected = {path.resolve() for path in {item.path for item in self._items.values()}}
        runners = {path for path in self._project.users.files if self._only_runs_tests(path)}
        return collected | runners | {path for path in self._modules if not self._sources.is_test_file(path)}

    @cached_property
    def _mentions(self) -> dict[str, list[Path]]:
        """Finds, by word, the loaded files that have it anywhere but after `def`."""
        found = defaultdict(list)
        for path in self._modules:
            for word in set(re.findall(r"(?<!def )\b\w+", path.read_text("utf-8", "replace"))):
                found[word].append(path)
        return found
