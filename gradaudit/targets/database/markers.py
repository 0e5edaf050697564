"""A database's markers, and how far each reaches through the project's source."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from gradaudit.common.files import site_packages
from gradaudit.source.branches import branch_of, branches_using, repeats
from gradaudit.source.parsed import Node, Source, span
from gradaudit.source.users import exports
from gradaudit.targets.database import edit
from gradaudit.targets.database.origins import origins
from gradaudit.targets.project import Project

_SWITCH = re.compile(r"active_if|skipIf|skipUnless")


@dataclass(frozen=True)
class DatabaseMarker:
    """One marker on one op."""

    action: Literal["skip", "fast_mode", "xfail", "gradaudit"]
    path: Path | None = None
    node: Node | None = None  # None where the source cannot be found
    text: str = ""
    named_slow: bool = False
    obstacle: str = ""
    value: object = None  # what its database needs to match it against cases, and to lift it

    @property
    def key(self) -> int:
        """Gives a number that is the same for every op that shares the place in source."""
        return id(self.node or self.value)


class Extent:
    """How far the markers of a database reach through its project. `declared` are its ops and markers."""

    def __init__(self, project: Project, declared: Iterable[object], is_op: Callable[[object], bool]) -> None:
        self._project, self._is_op = project, is_op
        self._modules = project.modules()
        self._certain: dict[int, bool] = {}
        self.files = self._files({origins[id(value)].path for value in declared if id(value) in origins})

    def is_certain(self, marker: DatabaseMarker) -> bool:
        """Whether the marker is on, for the same ops, on any machine."""
        if not marker.path or not isinstance(marker.node, ast.Call):
            return False
        if marker.key not in self._certain:
            source = self._project.source(marker.path)
            switched = _SWITCH.search(source.code(marker.node)) or branch_of(source, marker.node)
            branches = self._branches(marker.path, self._carriers(marker.path, marker.node))
            self._certain[marker.key] = not switched and not any(branches)
        return self._certain[marker.key]

    def obstacle(self, home: Path, node: Node) -> str:
        """Says why an edit of the marker could reach further than the target shows."""
        project = self._project
        if not project.owns(home):
            return "stands outside the target's repository"
        carriers = self._carriers(home, node)
        for export in carriers:
            if user := project.unseen_user(export, home, self.files):
                return f"{user} uses {export} too, and is not part of the target"
        own = branch_of(project.source(home), node)
        looping = [(home, own)] if own and repeats(project.source(home), own) else []
        for path, branch in (*looping, *self._branches(home, carriers)):
            if not self._ran_whole(path, branch):
                return f"the code at {project.name(path)}:{branch.lineno} may give it to other ops on another machine"
        name = edit.shared_name(project.source(home), node)
        paths = (path for path in self.files if path == home or edit.may_matter(name, path.read_bytes()))
        sources = {project.name(path): project.source(path) for path in {home, *paths}}
        if edit.occurrences(sources, project.name(home), node) is None:
            return "is used in a way that cannot be edited safely; put it directly in a list"
        return ""

    def _files(self, declaring: set[Path]) -> set[Path]:
        """Finds the files that declare ops or markers and, in a user's project, the code of the ops."""
        project = self._project
        packages = {project.name(path).partition("/")[0] for path in declaring if project.owns(path)}
        installed = site_packages(project.root)
        imported = self._modules if "torch" not in packages else {}
        ours = {path for path in imported if not installed or project.name(path).partition("/")[0] in packages}
        return {path for path in declaring | ours if path.is_file() and project.owns(path)}

    @cached_property
    def _built(self) -> set[tuple[Path, int]]:
        """Finds the lines on which an op or a marker was made."""
        return {(origin.path, origin.line) for origin in origins.values()}

    def _ran_whole(self, path: Path, branch: Node) -> bool:
        """Whether the branch surely ran: it is a statement that made an op or a marker, and stands in no loop."""
        if not isinstance(branch, ast.stmt) or repeats(self._project.source(path), branch):
            return False
        return any((path, line) in self._built for line in range(branch.lineno, span(branch)[2] + 1))

    def _carriers(self, home: Path, node: Node) -> list[str]:
        """Lists the names that carry the marker. A file that imports finished ops runs the cases that we measure."""
        namespace = vars(self._modules[home]) if home in self._modules else {}

        def holds_only_ops(name: str) -> bool:
            value = namespace.get(name)
            return self._is_op(value[0] if isinstance(value, list | tuple) and value else value)

        return exports(self._project.source(home), node, harmless=holds_only_ops)

    def _sources(self, home: Path, names: Sequence[str]) -> dict[Path, Source]:
        """Parses the marker's own file, and those that mention one of the names."""
        paths = (p for p in self.files if names and any(name.encode() in p.read_bytes() for name in names))
        return {path: self._project.source(path) for path in (home, *paths)}

    def _branches(self, home: Path, names: Sequence[str]) -> Iterator[tuple[Path, Node]]:
        """Finds where the names that carry a marker are handed to ops under a condition."""
        for path, source in self._sources(home, names).items():
            yield from ((path, branch) for branch in branches_using(source, names))
