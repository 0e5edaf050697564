"""Reads a project's files, and follows their imports to one another."""

import sys
from pathlib import Path

from gradaudit.source.checks import CheckFinder
from gradaudit.source.parsed import Source
from gradaudit.source.resolve import Resolver
from gradaudit.targets.project import Project


class Modules:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.resolver = Resolver(self._imported)
        self.checks = CheckFinder(self.resolver, project.users)
        self._paths: dict[Source, Path] = {}
        self._found: dict[tuple[Path, str, int], Source | None] = {}

    def source(self, path: Path) -> Source | None:
        try:
            source = self.project.source(path)
        except (SyntaxError, ValueError, OSError):  # whoever imports it reports that
            return None
        self._paths[source] = path
        return source

    def _imported(self, importer: Source, name: str, level: int) -> Source | None:
        folder = self._paths[importer].parent
        key = folder, name, level
        if key not in self._found:
            bases = [[folder, *folder.parents][level - 1]] if level else [*map(Path, sys.path), folder, *folder.parents]
            stems = [base.joinpath(*name.split(".")) for base in bases if self.project.owns(base.absolute())]
            files = (file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")))
            file = next((file.resolve() for file in files if file.is_file()), None)
            self._found[key] = self.source(file) if file and name.partition(".")[0] != "torch" else None
        return self._found[key]
