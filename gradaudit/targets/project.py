"""The files that a target is made of, and the root that their paths start at."""

import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import ModuleType

from gradaudit.common.files import digest, is_compiled, site_packages
from gradaudit.source.layout import patch_root
from gradaudit.source.parsed import Source
from gradaudit.source.users import Users
from gradaudit.targets.imports import Overlay


class Project:
    def __init__(self, home: Path, fallback: Path, overlay: Overlay) -> None:
        self._fallback, self.overlay = fallback, overlay
        self.root = patch_root(home, fallback)
        self.users = Users(self.root)
        self.owns = cache(self._owns)
        self._sources: dict[Path, Source] = {}

    def _owns(self, path: Path) -> bool:
        return path.is_relative_to(self.root) and site_packages(path) == site_packages(self.root)

    def name(self, path: Path) -> str:
        return path.relative_to(self.root if self.owns(path) else patch_root(path.parent, self._fallback)).as_posix()

    def source(self, path: Path) -> Source:
        if path not in self._sources:
            self._sources[path] = Source(self.overlay.read(path))
        return self._sources[path]

    def modules(self, among: Mapping[str, ModuleType] = sys.modules) -> dict[Path, ModuleType]:
        """Finds the project's modules that this process has imported, by file."""
        found = {}
        for name, module in dict(among).items():
            file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
            if isinstance(file, str) and file.endswith(".py") and name.partition(".")[0] != "gradaudit":
                path = Path(file) if "site-packages" in file else Path(file).resolve()
                if self.owns(path) and path.is_file():
                    found[path] = module
        return found

    def extensions(self) -> set[Path]:
        """Finds the project's compiled code that this process has loaded. Installed packages go by their versions."""
        files = (vars(module).get("__file__") for module in [*sys.modules.values()] if isinstance(module, ModuleType))
        compiled = [file for file in files if isinstance(file, str) and is_compiled(file)]
        paths = (Path(file) for file in (*compiled, *sys.modules["torch"].ops.loaded_libraries))
        found = (path.resolve() for path in paths if not site_packages(path))
        return {path for path in found if self.owns(path) and path.is_file()}

    def hashes(self, paths: set[Path]) -> dict[str, str]:
        return {self.name(path): digest(path.read_bytes()) for path in sorted(paths) if self.owns(path)}

    def unseen_user(self, name: str, home: Path, seen: set[Path]) -> str | None:
        """Finds a file that was not loaded, and may import `name` from `home`."""
        return next((self.name(path) for path in self.users.of(name, home) if path not in seen), None)
