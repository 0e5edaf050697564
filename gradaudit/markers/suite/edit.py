"""Removes a suite's markers, moves them to fewer tests, or swaps them for our mark."""

import ast
import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from gradaudit.markers.reasons import classify
from gradaudit.markers.removal import append_arguments, reason_comment, remove
from gradaudit.markers.source import Edit, Node, Source, elements, keyword, span
from gradaudit.markers.suite.find import Function, function_of, scope_of, statement_of
from gradaudit.markers.suite.resolve import Resolver
from gradaudit.results.model import About

METHOD = "method"
PARAMETER = "parameter "


def calls_torch_directly(source: Source, pin: ast.keyword) -> bool:
    """A wrapper may default to fast mode, so there the pin becomes False; it cannot just go."""
    call = source.parents[pin]
    return isinstance(call, ast.Call) and Resolver().meaning(source, call).name.startswith("torch.autograd.")


def functions(scope: ast.AST, prefix: str = "") -> Iterator[tuple[str, Function]]:
    """The functions and methods within a module or class, by their names from there."""
    for node in getattr(scope, "body", ()):
        if isinstance(node, Function):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from functions(node, f"{prefix}{node.name}.")


def parameter_lists(source: Source, function: Function) -> dict[str, list[ast.expr]]:
    """By their comma-joined names, the parametrizations whose values are written out."""
    found = {}
    for call in function.decorator_list:
        if isinstance(call, ast.Call) and len(call.args) > 1 and _means(source, call, "pytest.mark.parametrize"):
            names, values = call.args[:2]
            literal = all(isinstance(name, ast.Constant) for name in elements(names))
            if literal and isinstance(values, ast.List | ast.Tuple):
                joined = ",".join(str(getattr(name, "value", "")) for name in elements(names))
                if not any(isinstance(value, ast.Starred) for value in values.elts):
                    found[joined.replace(" ", "")] = values.elts
    return found


def is_param(source: Source, node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and _means(source, node, "pytest.param")


def _means(source: Source, node: ast.expr, name: str) -> bool:
    return Resolver().meaning(source, node).name == name


@dataclass
class Editor:
    """Collects the changes to one file, because several markers may land on one test."""

    source: Source
    _gone: list[Node] = field(default_factory=list)
    _comment_stays: list[Node] = field(default_factory=list)
    _edits: list[Edit] = field(default_factory=list)
    _on_params: dict[tuple[ast.expr, bool], list[str]] = field(default_factory=dict)

    def edits(self) -> list[Edit]:
        params = [edit for key, marks in self._on_params.items() for edit in self._mark_param(*key, marks)]
        bare = {node: edits for node in self._gone if (edits := self._unwrapped(node))}
        gone = remove(self.source, [node for node in self._gone if node not in bare], self._comment_stays)
        return [*gone, *chain.from_iterable(bare.values()), *params, *self._edits]

    def remove(self, node: Node) -> None:
        self._edits += self._comment_after(node)
        if isinstance(node, ast.keyword):
            statement = statement_of(self.source, node)
            self._edits.append(reason_comment(self.source, statement.lineno))
            self._edits += [*self._comment_after(statement, start=True), *self._comment_after(statement)]
            if not calls_torch_directly(self.source, node):
                self._replace(node.value, "False")
                self._edits.append(reason_comment(self.source, self.source.comment_owner(node)))
                return
        self._gone.append(node)

    def narrow(self, node: Node, held: Mapping[str, list[str]]) -> None:
        ((axis, values),) = held.items()
        parent = self.source.parents[node]
        scope = parent if hasattr(parent, "decorator_list") else scope_of(self.source, node)
        mark = self.source.code(node)
        self._gone.append(node)
        if axis == METHOD:
            comment = reason_comment(self.source, self.source.comment_owner(node))
            lines = textwrap.dedent(self.source.text[comment.start : comment.end]).splitlines()
            named = dict(functions(scope))
            mark += "".join(self.source.text[edit.start : edit.end] for edit in self._comment_after(node))
            for value in values:
                self._decorate(named[value], mark, lines)
        else:
            assert isinstance(scope, Function)
            names = axis.removeprefix(PARAMETER)
            if isinstance(node, ast.Attribute) and _means(self.source, node, "pytest.mark.skip"):
                mark += f"(reason={json.dumps(self.source.comments(node), ensure_ascii=False)})"  # it was a comment
            else:
                self._comment_stays.append(node)
            for value in values:
                element = parameter_lists(self.source, scope)[names][int(value)]
                self._on_params.setdefault((element, "," in names), []).append(mark)

    def switch(self, node: Node) -> None:
        mark = f"{self._pytest()}.mark.gradaudit"
        parent = self.source.parents[node]
        if isinstance(node, ast.keyword | ast.Raise | ast.If) or isinstance(parent, ast.Expr):
            function = function_of(self.source, node)
            assert function
            self.remove(node)
            self._decorate(function, mark, [])
        else:
            self._replace(node, mark)
            self._edits.append(reason_comment(self.source, self.source.comment_owner(node)))
            self._edits += self._comment_after(node)

    def _replace(self, node: Node, code: str) -> None:
        self._edits.append(Edit(self.source.start(node), self.source.end(node), code))

    def _comment_after(self, node: Node, *, start: bool = False) -> list[Edit]:
        """Deletes a comment that only says that something is slow, unless another marker on the line may need it."""
        source = self.source
        line, offset = (node.lineno, source.start(node)) if start else (span(node)[2], source.end(node))
        alone = len(re.findall(r"\b(?:marks|fast_mode) ?=", source.lines[line - 1])) < 2
        return (
            [source.trailing_comment(offset)] if alone and classify(source.comment_after(offset)) is About.TIME else []
        )

    def _unwrapped(self, mark: Node) -> list[Edit]:
        """`pytest.param(1, marks=mark)` to `1`, where the mark was all that the wrapper was for."""
        source = self.source
        call, scope = source.parents.get(source.parents[mark]), scope_of(source, mark)
        if not isinstance(call, ast.Call) or not isinstance(scope, Function) or call.lineno != call.end_lineno:
            return []
        names = [names for names, values in parameter_lists(source, scope).items() if call in values]
        decorator: Any = source.parents[source.parents[call]]
        if not names or len(call.keywords) > 1 or any(call is element for element, _ in self._on_params):
            return []
        several = len(call.args) > 1
        if not call.args or not (several or ("," not in names[0] and isinstance(decorator.args[0], ast.Constant))):
            return []
        before, after = source.start(call.args[0]), source.end(call.args[-1])
        if "(" in source.text[source.end(call.func) + 1 : before] or ")" in source.text[after : source.start(mark)]:
            return []
        return [Edit(source.start(call), before, "(" * several), Edit(after, source.end(call), ")" * several)]

    def _decorate(self, function: Function, mark: str, comment: list[str]) -> None:
        if any(self.source.code(d) == mark.partition("#")[0].strip() for d in function.decorator_list):
            return
        # pytest's marks go directly on the function, under any wrapper, and away from others' comments.
        line = function.lineno
        indent, newline = self.source.indent(line), self.source.newline(line)
        start = self.source.starts[line - 1]
        self._edits.append(Edit(start, start, "".join(f"{indent}{text}{newline}" for text in [*comment, f"@{mark}"])))

    def _mark_param(self, element: ast.expr, several: bool, marks: list[str]) -> Iterator[Edit]:
        source = self.source
        given = keyword(element, "marks") if isinstance(element, ast.Call) and is_param(source, element) else None
        old = [source.code(mark) for mark in elements(given.value)] if given else []
        marks = list(dict.fromkeys([*old, *marks]))
        code = marks[0] if len(marks) == 1 else f"[{', '.join(marks)}]"
        if given:
            if marks != old:
                yield Edit(source.start(given.value), source.end(given.value), code)
        elif isinstance(element, ast.Call) and is_param(source, element):
            yield append_arguments(source, element, [f"marks={code}"])
        elif several and isinstance(element, ast.List | ast.Tuple):
            last = source.end(element.elts[-1])
            yield Edit(source.start(element), source.start(element) + 1, f"{self._pytest()}.param(")
            yield Edit(last, last, f", marks={code}")
            yield Edit(source.end(element) - 1, source.end(element), ")")
        else:
            value = f"{'*' * several}{source.code(element)}"
            yield Edit(source.start(element), source.end(element), f"{self._pytest()}.param({value}, marks={code})")

    def _pytest(self) -> str:
        """The file's name for pytest, which is imported if need be."""
        body = self.source.tree.body
        for statement in body:
            for alias in statement.names if isinstance(statement, ast.Import) else ():
                if alias.name == "pytest":
                    return alias.asname or "pytest"
        imports = [
            s for s in body if isinstance(s, ast.Import | ast.ImportFrom) and getattr(s, "module", "") != "__future__"
        ]
        first = imports[0] if imports else next(s for s in body if not isinstance(s, ast.Expr | ast.ImportFrom))
        line = min([first.lineno, *(d.lineno for d in getattr(first, "decorator_list", ()))])
        start = self.source.starts[line - 1]
        self._edits.append(Edit(start, start, f"import pytest{self.source.newline(line)}"))
        return "pytest"
