"""Removes a suite's markers, moves them to fewer tests, or swaps them for our mark."""

import ast
import json
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

from gradaudit.source.imports import added_import
from gradaudit.source.parsed import Edit, Function, Node, Source, elements, keyword, span
from gradaudit.source.reasons import About, classify
from gradaudit.source.removal import append_arguments, is_pytestmark, members, own_comment, reason_comment, remove
from gradaudit.source.resolve import name_of
from gradaudit.source.rewrite import Sources
from gradaudit.targets.interface import Order, Routing
from gradaudit.targets.records import Marker
from gradaudit.targets.suite.edit_guards import opened, time_comment
from gradaudit.targets.suite.find_guards import flag_of, is_exit
from gradaudit.targets.suite.marker import PIN, function_of, param_of, scope_of, shares_line, statement_of
from gradaudit.targets.suite.parameters import add_marks, parameter_lists, unwrap

CALL = "call"
METHOD = "method"
PARAMETER = "parameter "


def edits(sources: Sources, orders: Iterable[Order], routing: Routing) -> dict[str, list[Edit]]:
    editors: dict[str, Editor] = {}

    def editor_of(file: str) -> Editor:
        return editors.setdefault(file, Editor(sources[file]))

    for marker, action, held in orders:
        editor = editor_of(marker.file)
        node = editor.source.by_span[marker.span]
        if marker.calls:
            calls, is_fast = marker.calls_to_edit(held.get(CALL, ()))
            for call in calls:
                caller = editor_of(call.file)
                caller.pass_argument(caller.source.by_span[call.span], _parameter(editor.source, node), is_fast)
            if is_fast:
                editor.remove(node, marker)
        elif action == "switch":
            editor.switch(node, marker)
        elif action == "narrow":
            editor.narrow(node, held)
        else:
            editor.remove(node, marker)
    for file, line in routing.marked:
        editor_of(file).route(line)
    return {file: found for file, editor in editors.items() if (found := editor.edits())}


def _parameter(source: Source, default: Node) -> str:
    """Names the parameter that has this default."""
    arguments = source.parents[default]
    if not isinstance(arguments, ast.arguments):
        return PIN
    earlier = (
        name for name in (*arguments.args, *arguments.kwonlyargs) if span(default) > (name.lineno, name.col_offset)
    )
    return list(earlier)[-1].arg


def _calls_torch_directly(source: Source, pin: ast.keyword) -> bool:
    """Whether the pin can simply go. A wrapper may default to fast mode, so there it becomes False."""
    call = source.parents[pin]
    return isinstance(call, ast.Call) and name_of(source, call).startswith("torch.autograd.")


def functions(scope: ast.AST, prefix: str = "") -> Iterator[tuple[str, Function]]:
    """Lists the functions and methods within a module or class, by their names from there."""
    for node in getattr(scope, "body", ()):
        if isinstance(node, Function):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from functions(node, f"{prefix}{node.name}.")


@dataclass
class Editor:
    """Collects the changes to one file, because several markers may land on one test."""

    source: Source
    _gone: list[Node] = field(default_factory=list)
    _comment_stays: list[Node] = field(default_factory=list)
    _edits: list[Edit] = field(default_factory=list)
    _on_params: dict[tuple[ast.expr, bool], list[str]] = field(default_factory=dict)

    def edits(self) -> list[Edit]:
        source, marked = self.source, {element for element, _ in self._on_params}
        params = [e for key, marks in self._on_params.items() for e in add_marks(source, *key, marks, self._pytest)]
        unmarked = (node for node in self._gone if marked.isdisjoint(source.ancestors(node)))
        bare = {node: edits for node in unmarked if (edits := unwrap(source, node))}
        gone = remove(self.source, [node for node in self._gone if node not in bare], keep_comments=self._comment_stays)
        return [*gone, *chain.from_iterable(bare.values()), *params, *self._edits]

    def remove(self, node: Node, marker: Marker) -> None:
        if marker.action == "guard" and isinstance(node, ast.If):
            flags = flag_of(self.source, node)
            self._gone += flags
            self._edits += [time_comment(self.source, each.lineno) for each in (*flags, node)]
            if not is_exit(node):
                self._edits += opened(self.source, node)
                return
        self._edits += self._comment_after(node)
        if marker.action == "fast_mode" and not isinstance(node, ast.keyword):
            self._replace(node, "False")
            return
        if (param := param_of(self.source, node)) and classify(self.source.comments(param)) is About.TIME:
            self._edits += [own_comment(self.source, param), *self._comment_after(param)]
        if isinstance(node, ast.keyword):
            statement = statement_of(self.source, node)
            self._edits.append(reason_comment(self.source, statement.lineno))
            self._edits += [*self._comment_after(statement, start=True), *self._comment_after(statement)]
            if not _calls_torch_directly(self.source, node):
                self._replace(node.value, "False")
                self._edits.append(own_comment(self.source, node))
                return
        self._gone.append(node)

    def narrow(self, node: Node, held: Mapping[str, list[str]]) -> None:
        ((axis, values),) = held.items()
        parent = self.source.parents[node]
        scope = parent if hasattr(parent, "decorator_list") else scope_of(self.source, node)
        mark = self.source.code(node)
        self._gone.append(node)
        if axis == METHOD:
            comment = own_comment(self.source, node)
            lines = textwrap.dedent(self.source.text[comment.start : comment.end]).splitlines()
            named = dict(functions(scope))
            mark += "".join(self.source.text[edit.start : edit.end] for edit in self._comment_after(node))
            for value in values:
                self._decorate(named[value], mark, lines)
        else:
            assert isinstance(scope, Function)
            names = axis.removeprefix(PARAMETER)
            if isinstance(node, ast.Attribute) and name_of(self.source, node) == "pytest.mark.skip":
                mark += f"(reason={json.dumps(self.source.comments(node), ensure_ascii=False)})"  # it was a comment
            else:
                self._comment_stays.append(node)
            for value in values:
                element = parameter_lists(self.source, scope)[names][int(value)]
                self._on_params.setdefault((element, "," in names), []).append(mark)

    def pass_argument(self, call: Node, parameter: str, value: bool) -> None:
        assert isinstance(call, ast.Call)
        if rest := keyword(call, None):  # which may hold the parameter too
            self._replace(rest.value, f'{{"{parameter}": {value}, **{self.source.code(rest.value)}}}')
        elif members(call):
            self._edits.append(append_arguments(self.source, call, [f"{parameter}={value}"]))
        else:
            self._edits.append(Edit(self.source.end(call) - 1, self.source.end(call) - 1, f"{parameter}={value}"))

    def route(self, line: int) -> None:
        function = next(node for node in self.source.parents if isinstance(node, Function) and node.lineno == line)
        self._decorate(function, f"{self._pytest()}.mark.gradaudit")

    def switch(self, node: Node, marker: Marker) -> None:
        mark = f"{self._pytest()}.mark.gradaudit"
        parent = self.source.parents[node]
        if isinstance(node, ast.keyword | ast.stmt) or isinstance(parent, ast.Expr):
            if function := function_of(self.source, node):
                self.remove(node, marker)
                self._decorate(function, mark)
            elif own := [each for each in self.source.tree.body if is_pytestmark(each)]:
                self.remove(node, marker)
                marks = own[-1].value  # type: ignore[attr-defined]
                self._replace(marks, f"[{', '.join([*map(self.source.code, elements(marks)), mark])}]")
            else:
                self._replace(node, f"pytestmark = {mark}")
        else:
            self._replace(node, mark)
            self._edits.append(own_comment(self.source, node))
            self._edits += self._comment_after(node)

    def _replace(self, node: Node, code: str) -> None:
        self._edits.append(Edit(self.source.start(node), self.source.end(node), code))

    def _comment_after(self, node: Node, *, start: bool = False) -> list[Edit]:
        """Deletes a comment that only says that something is slow, unless another marker on the line may need it."""
        source = self.source
        line, offset = (node.lineno, source.start(node)) if start else (span(node)[2], source.end(node))
        about_time = classify(source.comment_after(offset)) is About.TIME
        return [source.trailing_comment(offset)] if about_time and not shares_line(source, line) else []

    def _decorate(self, function: Function, mark: str, comment: Iterable[str] = ()) -> None:
        if any(self.source.code(d) == mark.partition("#")[0].strip() for d in function.decorator_list):
            return
        # pytest's marks go directly on the function, under any wrapper, and away from others' comments.
        line = function.lineno
        indent, newline = self.source.indent(line), self.source.newline(line)
        start = self.source.starts[line - 1]
        self._edits.append(Edit(start, start, "".join(f"{indent}{text}{newline}" for text in [*comment, f"@{mark}"])))

    def _pytest(self) -> str:
        """Gives the file's name for pytest, which is imported if need be."""
        body = self.source.tree.body
        for statement in body:
            for alias in statement.names if isinstance(statement, ast.Import) else ():
                if alias.name == "pytest":
                    return alias.asname or "pytest"
        self._edits.append(added_import(self.source, "pytest"))
        return "pytest"
