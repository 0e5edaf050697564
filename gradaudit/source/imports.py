"""Drops the imports that only a removed marker used, where nothing else can depend on them."""

import ast
import builtins
import sys
import warnings
from collections.abc import Callable, Iterable
from itertools import takewhile

from gradaudit.source.parsed import Edit, Function, Source, first_line
from gradaudit.source.removal import remove
from gradaudit.source.resolve import name_of

_DECLARATIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Pass)
_INERT = {*sys.stdlib_module_names, *vars(builtins), "pytest"}


def without_stale_imports(
    before: Source, after: Source, needed: Callable[[str], bool], modules: Callable[[str], Iterable[Source]]
) -> bytes:
    """Gives the edited file without the imports that the edit left unused.

    `needed` says whether a name is wanted from outside. `modules` gives the project's modules of a name.
    """
    texts = (n.value for n in after.parents if isinstance(n, ast.Constant) and isinstance(n.value, str))
    strings = {name for text in texts for name in _names_in(text)}
    unused = [
        alias
        for name, aliases in after.imports.items()
        if name in before.uses and name not in after.uses and name not in strings and not needed(name)
        for alias in aliases
        if "." not in alias.name and "noqa" not in after.lines[alias.lineno - 1]
    ]

    def loses_an_effect(alias: ast.alias) -> bool:
        statement = after.parents[alias]
        assert isinstance(statement, ast.Import | ast.ImportFrom)
        if isinstance(statement, ast.ImportFrom) and not set(statement.names) <= set(unused):
            return _acts([alias.name], modules)
        return _acts([getattr(statement, "module", None) or "", alias.name], modules)

    return after.edited(remove(after, [alias for alias in unused if not loses_an_effect(alias)]))


def added_import(source: Source, name: str) -> Edit:
    """Imports a library where isort would put it: after the standard library, and among the others by name."""
    body = source.tree.body[ast.get_docstring(source.tree) is not None :]
    imports = list(takewhile(lambda each: isinstance(each, ast.Import | ast.ImportFrom), body))

    def precedes(statement: ast.stmt) -> bool:
        is_plain = isinstance(statement, ast.Import) and statement.names[0].name < name
        return is_plain or _is_standard(statement)

    earlier = list(takewhile(precedes, imports))
    is_first_library = not earlier or _is_standard(earlier[-1])
    newline = source.newline(body[0].lineno)
    if is_first_library and (earlier != imports or not imports):
        start = source.starts[first_line(body[len(earlier)]) - 1]
        return Edit(start, start, f"import {name}{newline}")
    start = source.starts[earlier[-1].end_lineno or 0]
    return Edit(start, start, f"{newline if is_first_library else ''}import {name}{newline}")


def _is_standard(statement: ast.stmt) -> bool:
    module = statement.names[0].name if isinstance(statement, ast.Import) else getattr(statement, "module", None)
    return str(module).partition(".")[0] in sys.stdlib_module_names and not getattr(statement, "level", 0)


def _names_in(text: str) -> list[str]:
    """Lists the names in a string that could be evaluated, as a condition or an annotation is."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return [node.id for node in ast.walk(ast.parse(text.strip(), mode="eval")) if isinstance(node, ast.Name)]
    except (SyntaxError, ValueError):
        return []


def _acts(names: list[str], modules: Callable[[str], Iterable[Source]]) -> bool:
    """Whether importing these does anything but define names, such as setting the default dtype."""
    for name in names:
        for source in (source for part in name.split(".") for source in modules(part)):
            if not all(_declares(statement) and _is_inert(source, statement) for statement in source.tree.body):
                return True
            imported = [
                getattr(source.parents[a], "module", None) or a.name for g in source.imports.values() for a in g
            ]
            names += [other for other in dict.fromkeys(imported) if other not in names]
    return False


def _declares(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        return all(isinstance(target, ast.Name) for target in statement.targets)
    if isinstance(statement, ast.Expr):
        return isinstance(statement.value, ast.Constant)
    return isinstance(statement, (*_DECLARATIONS, ast.AnnAssign))


def _is_inert(source: Source, node: ast.AST) -> bool:
    """Whether it calls only pytest and the standard library. Another decorator may register an op."""
    called = [node.func] if isinstance(node, ast.Call) else getattr(node, "decorator_list", ())
    if any(name_of(source, callee).partition(".")[0] not in _INERT for callee in called):
        return False
    runs_later = isinstance(node, Function | ast.Lambda)
    return runs_later or all(_is_inert(source, child) for child in ast.iter_child_nodes(node))
