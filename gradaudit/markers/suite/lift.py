"""A file's code as the scan runs it: each marker tagged, and the time markers gone.

Nothing has to know what acts on a marker, a conftest or `-m` or a workflow, because the marker is not there.
"""

import ast
import os
import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gradaudit.markers.source import Source, span
from gradaudit.markers.suite.edit import calls_torch_directly
from gradaudit.markers.suite.find import Found
from gradaudit.results.model import About, Span

TAG = "gradaudit_marker"
reached: set[int] = set()  # the lifted pins whose calls have run, and the lifted `if`s that would have skipped
dormant: set[int] = set()  # the lifted skips whose conditions are false here
condition_names: dict[str, object] = {"os": os, "sys": sys, "platform": platform}  # and the session's `config`
_HERE = f"__import__('sys').modules['{__name__}']"


def tagged(source: Source, found: Mapping[int, Found], *, lift: bool) -> ast.Module:
    """Each test gets the mark `TAG(number)` for each marker that reaches it."""
    tree = Source(source.data).tree  # a copy, with the same positions
    _Tagger(source, found, lift).visit(tree)
    return ast.fix_missing_locations(tree)


def try_skip(skip: Any, number: int, tag: object, namespace: dict[str, object]) -> object:
    """Notes whether a conditional skip would have acted, by trying it on an empty test."""

    def probe() -> None: ...

    def holds(condition: object) -> bool:
        with suppress(Exception):  # pytest evaluates a string among these names
            return bool(eval(condition, condition_names | namespace) if isinstance(condition, str) else condition)
        return False

    found = vars(skip(probe))
    conditions = (value for mark in found.get("pytestmark", ()) for value in mark.args)
    if not found.get("__unittest_skip__") and not any(map(holds, conditions)):
        dormant.add(number)
    return tag


def _expression(code: str, place: ast.AST) -> ast.expr:
    expression = ast.parse(code, mode="eval").body
    for part in ast.walk(expression):
        ast.copy_location(part, place)
    return expression


class _Tagger(ast.NodeTransformer):
    def __init__(self, source: Source, found: Mapping[int, Found], lift: bool) -> None:
        self.source, self.lift = source, lift
        self.at: dict[tuple[type, Span], tuple[int, Found]] = {
            (type(marker.node), span(marker.node)): (number, marker)
            for number, marker in found.items()
            if marker.in_test
        }
        self.for_function: list[ast.expr] = []
        self.depth = 0

    def visit(self, node: ast.AST) -> object:
        if isinstance(node, ast.expr | ast.keyword | ast.Raise | ast.If) and (
            hit := self.at.get((type(node), span(node)))
        ):
            return self._marker(node, *hit)
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            return self.generic_visit(node)
        self.depth += 1
        self.generic_visit(node)
        self.depth -= 1
        if not self.depth:
            node.decorator_list += self.for_function
            self.for_function = []
        return node

    def _marker(self, node: ast.expr | ast.keyword | ast.Raise | ast.If, number: int, marker: Found) -> object:
        tag = _expression(f"__import__('pytest').mark.{TAG}({number})", node)
        lifted = self.lift and marker.about is About.TIME
        if marker.form in ("body", "pin"):
            self.for_function.append(tag)
            if not lifted:
                return node
            if isinstance(marker.node, ast.keyword):
                options = {} if calls_torch_directly(self.source, marker.node) else {"fast_mode": False}
                note = f"{_HERE}.reached.add({number}) or {options}"
                return ast.keyword(None, _expression(note, node))
            if isinstance(node, ast.If):
                return ast.If(node.test, [ast.Expr(_expression(f"{_HERE}.reached.add({number})", node))], [])
            return ast.Pass() if isinstance(node, ast.Raise) else ast.Constant(None)
        assert isinstance(node, ast.expr)
        if lifted and marker.has_condition:
            arguments = [node, ast.Constant(number), tag, _expression("globals()", node)]
            return ast.Call(_expression(f"{_HERE}.try_skip", node), arguments, [])
        if lifted:
            return tag
        alone = isinstance(self.source.parents[marker.node], ast.keyword | ast.Assign)
        return ast.List([node, tag], ast.Load()) if alone else [node, tag]
