"""A file's code as the scan runs it: each marker tagged, and those that it may lift taken out or made switchable.

Nothing has to know what acts on a mark, a conftest or `-m` or a workflow, because the mark is not there.
"""

import ast
import os
import platform
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from traceback import walk_stack
from typing import Any

import pytest

from gradaudit.common import clock
from gradaudit.source.parsed import Function, Node, Source, Span, span
from gradaudit.targets.records import Lift
from gradaudit.targets.suite.find_guards import is_exit
from gradaudit.targets.suite.items import TAG
from gradaudit.targets.suite.marker import SuiteMarker
from gradaudit.workers.process import SCRATCH
from gradaudit.workers.traces import IMPORTS, tracing

OBSERVER = "_@gradaudit"  # the name by which tagged code knows its `Observer`; no source can spell it


class _Switch:
    """Stands for `True` in a pin. A constant is evaluated once, so this answers each time that it is read."""

    def __init__(self, read: Callable[[], bool]) -> None:
        self._read = read

    def __bool__(self) -> bool:
        return self._read()

    def __eq__(self, other: object) -> bool:
        return self._read() == other

    def __hash__(self) -> int:
        return hash(True)

    def __reduce__(self) -> tuple[type[bool], tuple[bool]]:
        return bool, (self._read(),)

    def __repr__(self) -> str:
        return "True"  # as it would stand in a test's id


class Observer:
    """Lifts the markers inside functions, and notes what the markers would have done. Each goes by its number."""

    def __init__(self, config: object) -> None:
        self.lift = Lift.NOTHING
        self.acted: set[int] = set()  # the pins that were read, and the `if`s that would have held something back
        self.lines: set[tuple[str, int]] = set()  # those on the way to any of them, whether it acted or not
        self.imports = ExitStack()  # traces the rest of a file that would have skipped itself, until it is collected
        self.dormant: set[int] = set()  # the skips whose conditions are false here
        self.import_seconds: dict[int, float] = {}  # of the rest of a file that would have skipped itself
        self._skipped_at: dict[int, float] = {}
        self._condition_names = {"os": os, "sys": sys, "platform": platform, "config": config}

    def holds(self, number: int, lifted_at: int, condition: object) -> bool:
        self.lines.update((frame.f_code.co_filename, line) for frame, line in walk_stack(sys._getframe()))
        if not condition:
            return False
        self.acted.add(number)
        return self.lift < lifted_at

    def pin(self, number: int, lifted_at: int, value: object) -> object:
        return _Switch(lambda: self.holds(number, lifted_at, True)) if value is True else value

    def read(self, value: object) -> object:
        return bool(value) if isinstance(value, _Switch) else value

    def sleep(self, number: int) -> None:
        self.dormant.add(number)

    def go_on(self, number: int) -> None:
        self._skipped_at[number] = clock.now()
        self.imports.enter_context(tracing(Path(os.environ[SCRATCH], IMPORTS)))

    def tag_module(self, tag: pytest.MarkDecorator, namespace: dict[str, object]) -> None:
        if (number := tag.args[0]) in self._skipped_at:
            self.import_seconds[number] = clock.now() - self._skipped_at[number]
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
            (type(marker.node), span(marker.node)): (number, marker) for number, marker in markers.items()
        }
        self.for_function: list[ast.expr] = []
        self.for_module: list[ast.expr] = []
        self.defaults: list[str] = []  # the parameters whose default is a pin
        self.depth = 0

    def visit(self, node: ast.AST) -> object:
        if isinstance(node, Node) and (hit := self.at.get((type(node), span(node)))):
            self.generic_visit(node)
            return self._marker(node, *hit)
        if not isinstance(node, Function):
            return self.generic_visit(node)
        self.depth += 1
        self.generic_visit(node)
        self.depth -= 1
        for name in {argument.arg for argument in (*node.args.args, *node.args.kwonlyargs)}.intersection(self.defaults):
            read = ast.Assign([ast.Name(name, ast.Store())], _observe("read", node, ast.Name(name, ast.Load())))
            node.body.insert(ast.get_docstring(node) is not None, ast.copy_location(read, node.body[0]))
        if not self.depth:
            for part in (part for tag in self.for_function for part in ast.walk(tag)):
                ast.copy_location(part, node)  # or the function's code would start at its first tag
            node.decorator_list += self.for_function
            self.for_function = []
        return node

    def _marker(self, node: Node, number: int, marker: SuiteMarker) -> object:
        tag = _expression(f"__import__('pytest').mark.{TAG}({number})", node)
        lift = marker.lift if self.lift else None
        if marker.form in ("body", "guard", "pin"):
            self.for_function += [tag] if marker.in_test else []
            if lift and isinstance(self.source.parents[marker.node], ast.arguments):
                self.defaults.append(marker.name)
            in_body = isinstance(marker.scope, Function) and span(node) >= span(marker.scope.body[0])[:2]
            return _switchable(node, marker, in_body, ast.Constant(number), ast.Constant(int(lift))) if lift else node
        if marker.form == "module":
            self.for_module.append(tag)
            go_on = _observe("go_on", node, ast.Constant(number))
            if lift and isinstance(node, ast.If):
                return ast.If(node.test, [ast.Expr(go_on)], [ast.Expr(_observe("sleep", node, ast.Constant(number)))])
            return node if not lift else ast.Expr(go_on) if isinstance(node, ast.Raise) else go_on
        assert isinstance(node, ast.expr)
        if lift and marker.has_condition:
            return _observe("try_skip", node, node, ast.Constant(number), tag, _expression("globals()", node))
        if lift:
            return tag
        alone = isinstance(self.source.parents[marker.node], ast.keyword | ast.Assign)
        return ast.List([node, tag], ast.Load()) if alone else [node, tag]


def _switchable(node: Node, marker: SuiteMarker, in_body: bool, *which: ast.expr) -> ast.AST:
    """Has a marker within a function ask the observer, each time, whether it is to act."""

    def holds(condition: ast.expr) -> ast.expr:
        return _observe("holds", node, *which, condition)

    def pin(value: ast.expr) -> ast.expr:
        switch = _observe("pin", node, *which, value)
        return _observe("read", node, switch) if in_body else switch

    if isinstance(node, ast.keyword):
        node.value = pin(node.value)
    elif isinstance(node, ast.If) and marker.form == "guard" and not is_exit(node):
        node.test = ast.UnaryOp(ast.Not(), holds(ast.UnaryOp(ast.Not(), node.test)))
    elif isinstance(node, ast.If):
        node.test = holds(node.test)
    elif isinstance(node, ast.stmt):
        return ast.copy_location(ast.If(holds(ast.Constant(True)), [node], []), node)
    elif isinstance(node, ast.expr) and marker.form == "pin":
        return pin(node)
    elif isinstance(node, ast.expr):
        return ast.copy_location(ast.BoolOp(ast.And(), [holds(ast.Constant(True)), node]), node)
    return node
