"""Follows a name through aliases and imports to what it stands for: `slow` to `pytest.mark.slow`."""

import ast
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from gradaudit.source.parsed import Function, Source, dotted

# Given the importing file, a module's name and its count of leading dots: that module, if it is the project's.
ModuleFinder = Callable[[Source, str, int], Source | None]

_MAX_STEPS = 12  # aliases may form a loop


class Meaning(NamedTuple):
    name: str = ""  # the dotted name outside the project, or of the project's own function
    source: Source | None = None  # where `value` stands; with no value, the project's module that is meant
    value: ast.expr | None = None  # the call or other expression that the chain ends in
    definition: tuple[Source, Function | ast.ClassDef] | None = None  # where the name is the project's own


class Resolver:
    def __init__(self, find: ModuleFinder = lambda *_: None) -> None:
        self._find = find

    def meaning(self, source: Source, node: ast.expr, steps: int = 0) -> Meaning:
        if steps > _MAX_STEPS:
            return Meaning()
        if isinstance(node, ast.Name):
            return self._lookup(source, node.id, steps + 1) or Meaning(node.id)
        if isinstance(node, ast.Attribute):
            owner = self.meaning(source, node.value, steps)
            inside = owner.source and not owner.value and self._member(owner.source, node.attr, steps + 1)
            return inside or self._module(source, f"{owner.name}.{node.attr}", 0)
        if isinstance(node, ast.Call):
            callee = self.meaning(source, node.func, steps)
            return callee if callee.value else Meaning(callee.name, source, node)
        return Meaning("", source, node)

    def function(self, source: Source, callee: ast.expr) -> tuple[Source, Function] | None:
        """Finds the project's function that is meant: a local one, an imported one, or a method of a known class."""
        around = list(source.ancestors(callee))
        if isinstance(callee, ast.Name):
            scopes = (scope for scope in around if isinstance(scope, Function))
            inner = (node for scope in scopes for node in ast.walk(scope) if node is not scope)
            if local := next((n for n in inner if isinstance(n, Function) and n.name == callee.id), None):
                return source, local
        if isinstance(callee, ast.Attribute):
            owner = self.meaning(source, callee.value).definition
            if dotted(callee.value) in ("self", "cls", "super"):
                owner = next(((source, scope) for scope in around if isinstance(scope, ast.ClassDef)), None)
            if owner:
                return self._method(*owner, callee.attr, 0)
        found = self.meaning(source, callee).definition
        return (found[0], found[1]) if found and isinstance(found[1], Function) else None

    def _method(self, source: Source, cls: ast.stmt, name: str, steps: int) -> tuple[Source, Function] | None:
        if not isinstance(cls, ast.ClassDef) or steps > _MAX_STEPS:
            return None
        if own := next((node for node in cls.body if isinstance(node, Function) and node.name == name), None):
            return source, own
        bases = filter(None, (self.meaning(source, base).definition for base in cls.bases))
        return next(filter(None, (self._method(*base, name, steps + 1) for base in bases)), None)

    def text(self, source: Source, node: ast.expr | None) -> str | None:
        """Gives a string's value, with a gap for each computed part. None if it is no string that we can read."""
        if node is None:
            return ""
        value = self.meaning(source, node).value
        if isinstance(value, ast.JoinedStr):
            return " ".join(str(part.value) for part in value.values if isinstance(part, ast.Constant))
        return value.value if isinstance(value, ast.Constant) and isinstance(value.value, str) else None

    def switches(self, source: Source, node: ast.expr, steps: int = 0) -> str | None:
        """Gives the text of a condition that reads only the environment or an option; None for any other."""
        if steps > _MAX_STEPS:
            return None
        name, home, value, _ = self.meaning(source, node)
        if isinstance(value, ast.Constant):
            return f"{dotted(node)} {value.value!r}"
        reads = any(word in name.lower() for word in ("environ", "getenv", "_env", "env_", "slow", "getoption"))
        if value is None or home is None:
            return name if reads else None
        parts = [child for child in ast.iter_child_nodes(value) if isinstance(child, ast.expr)]
        if isinstance(value, ast.Call):
            if reads:
                return f"{name} {ast.unparse(value)}"
            receiver = [value.func.value] if isinstance(value.func, ast.Attribute) else []
            if not receiver and name not in ("bool", "int", "str"):
                return None
            parts = [*receiver, *value.args]
        texts = [self.switches(home, part, steps + 1) for part in parts]
        return None if None in texts else " ".join(map(str, [dotted(node), *texts]))

    def _lookup(self, source: Source, name: str, steps: int) -> Meaning | None:
        bindings = _bindings(source)
        found = [self._bound(source, node, steps) for node in bindings.get(name, ())]
        if found:  # a name that is bound in two ways could be either
            return found[0] if all(other == found[0] for other in found) else Meaning()
        for statement, _ in bindings.get("*", ()):
            assert isinstance(statement, ast.ImportFrom)
            module = self._find(source, statement.module or "", statement.level)
            if module and steps <= _MAX_STEPS and (meaning := self._lookup(module, name, steps + 1)):
                return meaning
            if statement.module in ("pytest", "unittest") and name.startswith(("skip", "mark", "param")):
                return Meaning(f"{statement.module}.{name}")
        return None

    def _bound(self, source: Source, binding: tuple[ast.stmt, ast.alias | None], steps: int) -> Meaning:
        statement, alias = binding
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            return self.meaning(source, statement.value, steps)
        if isinstance(statement, ast.Import) and alias:
            return self._module(source, alias.name if alias.asname else alias.name.partition(".")[0], 0)
        if isinstance(statement, ast.ImportFrom) and alias:
            module = self._find(source, statement.module or "", statement.level)
            inside = module and module is not source and self._member(module, alias.name, steps + 1)
            full = ".".join(filter(None, [statement.module, alias.name]))
            return inside or self._module(source, full, statement.level)
        if isinstance(statement, Function | ast.ClassDef):
            return Meaning(statement.name, definition=(source, statement))
        return Meaning()

    def _member(self, module: Source, name: str, steps: int) -> Meaning | None:
        return self._lookup(module, name, steps) if steps <= _MAX_STEPS else None

    def _module(self, importer: Source, name: str, level: int) -> Meaning:
        return Meaning(name, self._find(importer, name, level))


def name_of(source: Source, node: ast.expr) -> str:
    """Tells what an expression stands for, going by its own file alone."""
    return Resolver().meaning(source, node).name


@cache
def _bindings(source: Source) -> dict[str, list[tuple[ast.stmt, ast.alias | None]]]:
    found: dict[str, list[tuple[ast.stmt, ast.alias | None]]] = {}
    for statement in _module_level(source.tree):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                found.setdefault(alias.asname or alias.name.partition(".")[0], []).append((statement, alias))
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                found.setdefault(dotted(target), []).append((statement, None))
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
            found.setdefault(statement.name, []).append((statement, None))
    return found


def _module_level(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if isinstance(child, ast.If | ast.Try | ast.With | ast.ExceptHandler):
            yield from _module_level(child)
