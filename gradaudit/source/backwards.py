"""Finds a project's hand-written backwards in its source, and tells which of them some running code belongs to."""

import ast
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from gradaudit.common.files import site_packages
from gradaudit.source.layout import python_files
from gradaudit.source.parsed import Function, Source, dotted, keyword, last_name
from gradaudit.source.resolve import name_of

_MENTION = re.compile(rb"\b(?:backward|vjp|register_autograd)\b|Function\b")
_TORCHS_BASE = re.compile(r"torch\.autograd\.(?:function\.)?\w*Function")


class Backward(Struct, frozen=True, order=True):
    """A class that defines `backward`, a call of `register_autograd`, or a call of a C++ op."""

    file: str  # from the project's root
    line: int
    name: str


@dataclass(frozen=True)
class _Definition:
    backward: Backward
    last_line: int
    counts: bool  # a backward that only raises does not, nor does one that a test defines for itself
    evident: bool = True  # whether it is a backward whatever its bases are
    bases: tuple[str, ...] = ()
    shared: bool = False  # whether one call may register several ops


class Backwards:
    """The backwards of the project at `root`, which is a resolved path."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._definitions: dict[Path, list[_Definition]] = {}

    def listed(self, observed: Collection[Backward] = ()) -> list[Backward]:
        """Lists those in the source, imported or not, with those that were seen to run."""
        definitions = [definition for path in self._files for definition in self._defined_in(path)]
        functions = {d.backward.name for d in definitions if d.evident}
        while heirs := {d.backward.name for d in definitions if functions.intersection(d.bases)} - functions:
            functions |= heirs
        places = {(backward.file, backward.line) for backward in observed}
        found = (d.backward for d in definitions if d.counts and (d.evident or functions.intersection(d.bases)))
        return sorted({*observed, *(backward for backward in found if (backward.file, backward.line) not in places)})

    def defined_at(self, file: str, line: int, name: str) -> Backward | None:
        """Finds the backward whose source holds this line, or else has this name. None if it is not the project's."""
        if (path := self._own(file)) is None:
            return None
        definitions = self._defined_in(path)
        matches = [d for d in definitions if d.backward.line <= line <= d.last_line]
        matches = matches or [d for d in definitions if d.backward.name == name]
        if not matches:
            return self.called_at(file, line, name)
        match = max(matches, key=lambda definition: definition.backward.line)
        if not match.counts:
            return None
        return self.called_at(file, match.backward.line, name) if match.shared else match.backward

    def called_at(self, file: str, line: int, name: str) -> Backward | None:
        """Names a backward that has no Python source after this line. None if the line is not the project's."""
        path = self._own(file)
        return Backward(path.relative_to(self.root).as_posix(), line, name) if path else None

    @cached_property
    def _files(self) -> set[Path]:
        return set(python_files(self.root))

    def _own(self, file: str) -> Path | None:
        """Finds the project's file, also where an installed copy of it runs."""
        path = Path(file).resolve()
        if path in self._files:
            return path
        if (installed := site_packages(path)) and path.is_file():
            ending = f"/{path.relative_to(installed).as_posix()}"
            namesakes = (own for own in self._files if own.as_posix().endswith(ending))
            return min(namesakes, default=None)
        return None

    def _defined_in(self, path: Path) -> list[_Definition]:
        if path not in self._definitions:
            self._definitions[path] = []
            with suppress(OSError, SyntaxError, ValueError, RecursionError):  # Python could not import it either
                if _MENTION.search(data := path.read_bytes()):
                    file = path.relative_to(self.root).as_posix()
                    self._definitions[path] = list(_definitions(Source(data), file))
        return self._definitions[path]


def _definitions(source: Source, file: str) -> Iterator[_Definition]:
    for node in ast.walk(source.tree):
        if isinstance(node, ast.ClassDef):
            yield _class(source, file, node)
        elif isinstance(node, ast.Call) and last_name(node) == "register_autograd":
            yield _registration(source, file, node)
        elif isinstance(node, Function):
            bare = (mark for mark in node.decorator_list if isinstance(mark, ast.Attribute))
            yield from (_registration(source, file, mark) for mark in bare if mark.attr == "register_autograd")


def _class(source: Source, file: str, node: ast.ClassDef) -> _Definition:
    method = next((statement for statement in node.body if _bound(statement) in ("backward", "vjp")), None)
    on_torch = any(_TORCHS_BASE.fullmatch(name_of(source, base)) for base in node.bases)
    return _Definition(
        Backward(file, node.lineno, node.name),
        node.end_lineno or node.lineno,
        counts=method is not None and not _only_raises(method) and not _in_a_test(source, node),
        evident=on_torch or (_takes_context(method) and "torch" in source.text),
        bases=tuple(last_name(base) for base in node.bases),
    )


def _registration(source: Source, file: str, node: ast.Call | ast.Attribute) -> _Definition:
    name = dotted(node).removesuffix("register_autograd").removesuffix(".")
    if isinstance(node, ast.Call) and name.rpartition(".")[2] in ("library", ""):
        named = keyword(node, "op")
        op = named.value if named else next(iter(node.args), node)
        name = str(op.value) if isinstance(op, ast.Constant) else dotted(op) or ast.unparse(op)
    return _Definition(
        Backward(file, node.lineno, re.split(r"::|\.", name.removesuffix(".default"))[-1]),
        node.end_lineno or node.lineno,
        counts=not _in_a_test(source, node),
        shared=isinstance(node, ast.Call)
        and any(isinstance(outer, Function | ast.For) for outer in source.ancestors(node)),
    )


def _bound(statement: ast.stmt) -> str:
    if isinstance(statement, ast.FunctionDef):
        return statement.name
    return dotted(statement.targets[0]) if isinstance(statement, ast.Assign) else ""


def _takes_context(method: ast.stmt | None) -> bool:
    return isinstance(method, ast.FunctionDef) and "ctx" in [argument.arg for argument in method.args.args[:2]]


def _only_raises(method: ast.stmt) -> bool:
    if not isinstance(method, ast.FunctionDef):
        return False
    statements = [s for s in method.body if not (isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant))]
    return all(isinstance(statement, ast.Raise | ast.Pass | ast.Assert) for statement in statements)


def _in_a_test(source: Source, node: ast.expr | ast.stmt) -> bool:
    return any(isinstance(outer, Function) and outer.name.startswith("test") for outer in source.ancestors(node))
