"""Who else might use a name: what an edit could reach beyond the files that were loaded."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path

from gradaudit.source.layout import CONFIGURATION, python_files
from gradaudit.source.parsed import Function, Node, Source, dotted, module_name

_IMPORT = r"(?:from|import)\b(?:[^(\n]*\([^)]*\)|(?:.*\\\n)*.*)"
_BORROWING = re.compile(rf"(?m)^[ \t]*(?:({_IMPORT})|class \w+(\([^)]*\)))")


class Users:
    """Finds who uses a name. It goes by text, so it sees files that do not parse, and errs towards finding one."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def import_from(self, name: str, home: Path) -> bool:
        """Whether any file imports `name` through `home`, which may itself only import it."""
        module = re.escape(module_name(home.as_posix()))
        taken = rf"\b{module}\s+import\s+(?:\*|(?:\([^)]*|.*)\b{re.escape(name)}\b)|\b{module}\.{re.escape(name)}\b"
        return any(re.search(taken.encode(), path.read_bytes()) for path in self.of(name, home))

    def mention_pytest(self) -> bool:
        """Whether anything in the project speaks of pytest."""
        files = [*(self._root / name for name in (*CONFIGURATION, "Makefile")), *self._root.glob("*requirements*.txt")]
        files += self._root.glob(".github/workflows/*")
        return "pytest" in self._borrowers or any(
            file.is_file() and (file.name == "conftest.py" or b"pytest" in file.read_bytes()) for file in files
        )

    def of(self, name: str, home: Path) -> Iterator[Path]:
        """Finds the files that may take `name` from `home`, directly or through another module."""
        module = module_name(home.as_posix())
        star = rf"\b{re.escape(module)}\s+import\s+\*"
        mention = re.compile(rf"\b{re.escape(name)}\b|{star}".encode())
        files = [*self._borrowers.get(module, ()), *self._borrowers.get(name, ())]
        return (path for path in files if path != home and mention.search(path.read_bytes()))

    @property
    def files(self) -> tuple[Path, ...]:
        return python_files(self._root)

    @cached_property
    def _borrowers(self) -> dict[str, list[Path]]:
        """Indexes the project's files by each word of their imports and lists of base classes."""
        found = defaultdict(list)
        for path in self.files:
            lines = _BORROWING.findall(path.read_text("utf-8-sig", "replace"))
            for word in set(re.findall(r"\w+", " ".join(chain.from_iterable(lines)))):
                found[word].append(path)
        return found


def exports(source: Source, node: Node, harmless: Callable[[str], bool] = lambda _: False) -> list[str]:
    """Lists the module's names that carry the node: its own statement's, and those built from them."""
    names = [name for name in _bound(top_statement(source, node)) if not harmless(name)]
    for name in names:
        for statement in {top_statement(source, use) for use in source.uses.get(name, ())}:
            names += [other for other in _bound(statement) if other not in names and not harmless(other)]
    return names


def top_statement(source: Source, node: Node) -> ast.AST:
    return [node, *source.ancestors(node)][-2]


def _bound(statement: ast.AST) -> list[str]:
    """Lists the names that a statement defines or adds to."""
    if isinstance(statement, Function | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Assign):
        return [node.id for target in statement.targets for node in ast.walk(target) if isinstance(node, ast.Name)]
    if isinstance(statement, ast.AugAssign | ast.AnnAssign):
        return [dotted(statement.target)]
    if isinstance(statement, ast.Expr):
        receiver, _, method = dotted(statement.value).rpartition(".")
        return [receiver] if method in ("append", "extend", "insert", "add", "update") else []
    inner = (child for child in ast.iter_child_nodes(statement) if isinstance(child, ast.stmt | ast.ExceptHandler))
    return [name for child in inner for name in _bound(child)]
