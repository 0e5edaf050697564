"""Hooks into imports: to serve a changed copy of a file, and to act on a module as soon as it is loaded."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from gradaudit.source.patch import Changes


class Overlay:
    """Patched files, held in memory. Whoever imports or reads one of the originals gets the patched copy."""

    def __init__(self, changes: Changes) -> None:
        self.changes = changes
        self.imported: set[str] = set()

    def find(self, path: Path) -> str | None:
        for name, change in self.changes.items():
            if path.as_posix().endswith(f"/{name}") and path.read_bytes() == change.old:
                return name
        return None

    def read(self, path: Path) -> bytes:
        name = self.find(path)
        return path.read_bytes() if name is None else self.changes[name].new

    def code(self, path: Path) -> CodeType | None:
        name = self.find(path)
        if name is None:
            return None
        self.imported.add(name)
        return compile(self.changes[name].new, path, "exec", dont_inherit=True)


def enter_project(cwd: str, patch: Changes) -> Overlay:
    """Moves this process to where the user stood, and gives the patch as an overlay."""
    os.chdir(cwd)
    sys.dont_write_bytecode = True
    return Overlay(patch)


class Hook(MetaPathFinder):
    """Changes imports. `code` may give a file's code in place of what is on disk, which then runs among `names`.

    `after` names modules to act on.
    """

    def __init__(
        self,
        code: Callable[[Path], CodeType | None],
        *,
        names: Mapping[str, object] | None = None,
        after: Mapping[str, Callable[[ModuleType], None]] | None = None,
    ) -> None:
        self.code, self.names, self.after = code, names or {}, after or {}

    def install(self) -> None:
        """Goes ahead of every other finder, pytest's included."""
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder is not self)]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        finders = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and spec.origin and spec.origin.endswith(".py"):
            code = self.code(Path(spec.origin).resolve())
            if code or name in self.after:
                spec.loader = _Loader(name, spec.origin, code, self)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, code: CodeType | None, hook: Hook) -> None:
        super().__init__(name, path)
        self.code, self.names, self.after = code, hook.names, hook.after.get(name)

    def get_code(self, fullname: str) -> CodeType | None:
        return self.code or super().get_code(fullname)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self.names)
        super().exec_module(module)
        if self.after:
            self.after(module)
