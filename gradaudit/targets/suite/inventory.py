"""Lists what a collected suite holds, before any test runs."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from gradaudit.common.errors import InputError
from gradaudit.common.records import Cause, Ending, Outcome
from gradaudit.common.words import count, summarize
from gradaudit.source.backwards import Backward
from gradaudit.source.layout import matches
from gradaudit.targets.records import Case, Inventory, TargetSpec, Watched
from gradaudit.targets.suite.ci_jobs import checks_left_out
from gradaudit.targets.suite.hints import hints, require_marks
from gradaudit.targets.suite.items import parameters, without_parameters
from gradaudit.targets.suite.kind import SUITE
from gradaudit.targets.suite.scopes import MarkerScopes
from gradaudit.targets.suite.sites import Sites
from gradaudit.targets.suite.sources import SuiteSources
from gradaudit.workers.hardware import torch_release

_DESELECTED = Ending(Outcome.NOT_RUN, "deselected by pytest's options", Cause.DESELECTED)


@dataclass(frozen=True, kw_only=True)
class Collected:
    spec: TargetSpec
    config: pytest.Config
    sources: SuiteSources
    sites: Sites
    device: str
    items: Mapping[str, pytest.Item]  # by case
    selected: Collection[pytest.Item]
    held: Collection[pytest.Item]  # by a marker, in an ordinary run
    problems: Sequence[str]
    backwards: Sequence[Backward]

    def inventory(self) -> Inventory:
        if not self.items:
            raise InputError(f"pytest collected no tests from {self.spec.label}. {self._why_none()}")
        require_marks(self.sources, self.spec.slow_marks)
        project, scopes = self.sources.project, MarkerScopes(self.sources, self.sites, self.items)
        markers, tests = sorted(scopes.markers(), key=lambda marker: marker.key), scopes.gradient_tests
        listed = set(tests).union(*(marker.covers for marker in markers))
        items = {case: item for case, item in self.items.items() if case in listed}
        asked = {case: item for case, item in tests.items() if item in self.selected or not self.spec.pytest_args}
        unseen = self._unseen_files()
        config = self._config(unseen) if len(asked) == len(tests) else None
        files = {*project.modules(), *project.extensions(), *(path for path, _ in self.sources.markers)}
        files.update(project.root / call.file for marker in markers for call in marker.calls)
        collected = f"{count(len(self.items), 'test')} in {count(len({i.path for i in self.items.values()}), 'file')}"
        return Inventory(
            kind=SUITE.name,
            torch=torch_release(),
            root=str(project.root),
            sources=project.hashes(files | {config} if config and config.is_file() else files),
            cases=[self._case(case, item) for case, item in items.items()],
            markers=markers,
            unavailable={case: _DESELECTED for case in items if items[case] not in self.selected}
            | scopes.held_elsewhere,
            problems=tuple(self.problems),
            hints=tuple(hints(self.sources, tests.values())),
            tests=tuple(self._unwatched(case, item, scopes) for case, item in asked.items()),
            absences=(*checks_left_out(project.root), *self.sites.absences(self.items.values(), set(tests.values()))),
            backwards=tuple(self.backwards),
            looked_at=f"Looked at {collected}; {len(tests):,} may reach gradcheck or gradgradcheck.",
            config=project.name(config) if config else "",
            uncollected=tuple(path.relative_to(self.config.rootpath.resolve()).as_posix() for path in unseen),
        )

    def _case(self, case: str, item: pytest.Item) -> Case:
        values = parameters(item).values()
        numbers = [n for value in values for n in (value if isinstance(value, tuple | list) else [value])]
        weight = sum(math.log(n) for n in numbers if type(n) is int and n > 0)
        return Case(id=case, op=item.nodeid, check="", device=self.device, dtype="", mode="", weight=weight)

    def _unwatched(self, case: str, item: pytest.Item, scopes: MarkerScopes) -> Watched:
        test, runs = self.sites.definition(item), item in self.selected and item not in self.held
        test = None if test and scopes.has_unseen_heirs(test) else test  # whom a mark on it would reach too
        is_accounted_for = runs or any(marker.surely_holds for marker in self.sources.markers_on(item).values())
        return Watched(
            id=case,
            name=without_parameters(item),
            device=self.device,
            file=self.sources.project.name(test.path) if test else "",
            line=test.node.lineno if test else 0,
            outcome=Outcome.NOT_RUN if runs else Outcome.SKIPPED,
            message="" if is_accounted_for else "left out by a mark or an option",
            sites=() if runs else tuple(self.sites.completed(item, ())),
        )

    def _unseen_files(self) -> list[Path]:
        """Finds the suite's files of tests that were not imported here."""
        project, root = self.sources.project, self.config.rootpath.resolve()
        folders = [found for pattern in self.config.getini("testpaths") for found in matches(root, pattern)] or [root]
        seen = {*project.modules(), *(path.resolve() for path in {item.path for item in self.items.values()})}
        files = (path for path in project.users.files if path not in seen and self.sources.is_test_file(path))
        return [path for path in files if path.is_relative_to(root) and any(map(path.is_relative_to, folders))]

    def _config(self, unseen: Iterable[Path]) -> Path | None:
        """Finds the file for options of the whole suite, unless a file with checks was left out here."""
        project = self.sources.project
        if any(re.search(rb"grad_?check", path.read_bytes()) for path in unseen):
            return None
        config = self.config.inipath.resolve() if self.config.inipath else project.root / "pytest.ini"
        return config if project.owns(config) else None

    def _why_none(self) -> str:
        if self.problems:
            return summarize(self.problems, most=1)
        files = [path for path in self.sources.project.users.files if self.sources.is_test_file(path)]
        if not files:
            patterns = " or ".join(self.config.getini("python_files"))
            return f"No file is named {patterns}. Give the files of the tests as the target."
        where = summarize(sorted({self.sources.project.name(path.parent) for path in files}))
        return (
            f"The project has files of tests in {where}. They may skip themselves for want of a package, "
            "or lie outside this path or `testpaths`; `pytest --collect-only -rs` tells."
        )
