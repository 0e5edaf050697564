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

from gradaudit.source.parsed import Source, Span, span
from gradaudit.source.reasons import About
from gradaudit.targets.suite.edit import calls_torch_directly
from gradaudit.targets.suite.find import SuiteMarker

TAG = "gradaudit_marker"
OBSERVER = "_@gradaudit"  # the name by which tagged code knows its `Observer`; no source can spell it


class Observer:
    """Notes what the lifted markers would have done. Each goes by its number."""

    def __init__(self, config: object) -> None:
        self.reached: set[int] = set()  # the pins whose calls have run, and the `if`s that would have skipped
        self.dormant: set[int] = set()  # the skips whose conditions are false here
        self._condition_names = {"os": os, "sys": sys, "platform": platform, "config": config}

    def reach(self, number: int, options: dict[str, bool]) -> dict[str, bool]:
        self.reached.add(number)
        return options

    def sleep(self, number: int) -> None:
        self.dormant.add(number)

    def tag_module(self, tag: object, namespace: dict[str, object]) -> None:
        marks = namespace.get("pytestmark", [])
        namespace["pytestmark"] = [*(marks if isinstance(marks, list | tuple) else [marks]), tag]

    def try_skip(self, skip: Any, number: int, tag: object, namespace: dict[str, object]) -> object:
        """Notes whether a conditional skip would have acted, by trying it on an empty test."""

        def probe() -> None: ...

        def holds(condition: object) -> bool:
            with suppress(Exception):  # pytest evaluates a string among these names
                names = self._condition_names | namespace
                return bool(eval(condition, names) if isinstance(condition, str) else condition)
            return False

        found = vars(skip(probe))
        conditions = (value for mark in found.get("pytestmark", ()) for value in mark.args)
        if not found.get("__unittest_skip__") and not any(map(holds, conditions)):
            self.dormant.add(number)
        return tag


def tagged(source: Source, markers: Mapping[int, SuiteMarker], *, lift: bool) -> ast.Module:
    """Gives each test the mark `TAG(number)` for each marker that reaches it."""
    tree = Source(source.data).tree  # a copy, with the same positions
    (tagger := _Tagger(source, markers, lift)).visit(tree)
    for tag in tagger.for_module:
        tree.body.append(ast.Expr(_observe("tag_module", tag, tag, _expression("globals()", tag))))
    return ast.fix_missing_locations(tree)


def _observe(method: str, place: ast.AST, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(OBSERVER, ast.Load()), method, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), place)


def _expression(code: str, place: ast.AST) -> ast.expr:
    expression = ast.parse(code, mode="eval").body
    for part in ast.walk(expression):
        ast.copy_location(part, place)
    return expression


class _Tagger(ast.NodeTransformer):
    def __init__(self, source: Source, markers: Mapping[int, SuiteMarker], lift: bool) -> None:
        self.source, self.lift = source, lift
        self.at: dict[tuple[type, Span], tuple[int, SuiteMarker]] = {
            (type(marker.node), span(marker.node)): (number, marker)
            for number, marker in markers.items()
            if marker.in_test
        }
        self.for_function: list[ast.expr] = []
        self.for_module: list[ast.expr] = []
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

    def _marker(self, node: ast.expr | ast.keyword | ast.Raise | ast.If, number: int, marker: SuiteMarker) -> object:
        tag = _expression(f"__import__('pytest').mark.{TAG}({number})", node)
        lifted = self.lift and marker.about is About.TIME
        if marker.form in ("module", "body", "pin"):
            (self.for_module if marker.form == "module" else self.for_function).append(tag)
            if not lifted:
                return node
            if isinstance(marker.node, ast.keyword):
                options = {} if calls_torch_directly(self.source, marker.node) else {"fast_mode": False}
                return ast.keyword(None, _observe("reach", node, ast.Constant(number), _expression(str(options), node)))
            if isinstance(node, ast.If) and marker.form == "module":
                return ast.If(node.test, [ast.Pass()], [ast.Expr(_observe("sleep", node, ast.Constant(number)))])
            if isinstance(node, ast.If):
                return ast.If(
                    node.test, [ast.Expr(_observe("reach", node, ast.Constant(number), ast.Dict([], [])))], []
                )
            return ast.Pass() if isinstance(node, ast.Raise) else ast.Constant(None)
        assert isinstance(node, ast.expr)
        if lifted and marker.has_condition:
            return _observe("try_skip", node, node, ast.Constant(number), tag, _expression("globals()", node))
        if lifted:
            return tag
        alone = isinstance(self.source.parents[marker.node], ast.keyword | ast.Assign)
        return ast.List([node, tag], ast.Load()) if alone else [node, tag]
