"""A parsed source file that knows where each node and comment stands in its text."""

import ast
import io
import re
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

Node = ast.expr | ast.stmt | ast.keyword | ast.alias
Function = ast.FunctionDef | ast.AsyncFunctionDef
Span = tuple[int, int, int, int]  # line, column, end line, end column, as `ast` counts them

_STRING = r"""'(?:[^'\\\r\n]|\\.)*'|"(?:[^"\\\r\n]|\\.)*\""""
_TRAILING_COMMENT = re.compile(rf"""(?:[^#'"\r\n]|{_STRING})*?([ \t]*#[^\r\n]*)""")
_PRAGMA = re.compile(r"#\s*(?:noqa|type:|pylint:|pyright:|pyrefly:|fmt:|ruff:|pragma:|-\*-|!|[-=#*~ ]*$)")


class Edit(NamedTuple):
    """Replaces `text[start:end]`."""

    start: int
    end: int
    new: str = ""


def span(node: Node) -> Span:
    return node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0


def first_line(statement: ast.stmt) -> int:
    """Gives the line of its first decorator, if it has any. A function's code object starts there."""
    return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))


def dotted(node: ast.AST) -> str:
    """Gives `pytest.mark.slow` for that expression or a call of it; empty for anything else."""
    if isinstance(node, ast.Call):
        return dotted(node.func)
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def last_name(node: ast.AST) -> str:
    return dotted(node).rpartition(".")[2]


def module_name(file: str) -> str:
    """Gives the last part of the name that a file is imported by."""
    return file.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2]


def elements(value: ast.expr) -> list[ast.expr]:
    return value.elts if isinstance(value, ast.List | ast.Tuple) else [value]


def keyword(call: ast.Call, name: str | None) -> ast.keyword | None:
    return next((item for item in call.keywords if item.arg == name), None)


class Source:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        self.text = data.decode(self.encoding)
        self.lines = io.StringIO(self.text, newline="").readlines()
        self.starts = [0, *accumulate(map(len, self.lines))]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the user's invalid escapes are not ours to report
            self.tree = ast.parse(self.text)

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    @cached_property
    def by_span(self) -> dict[Span, Node]:
        """Indexes the nodes that can be markers."""
        kinds = ast.Call | ast.Name | ast.Attribute | ast.Constant | ast.keyword | ast.Raise | ast.Return | ast.If
        return {span(node): node for node in self.parents if isinstance(node, kinds)}

    @cached_property
    def calls_by_line(self) -> dict[int, list[ast.Call]]:
        """Indexes each call under the lines that a running frame may report for it."""
        calls = defaultdict(list)
        for node in self.parents:
            if isinstance(node, ast.Call):
                for line in {node.lineno, node.func.end_lineno or 0}:
                    calls[line].append(node)
        return calls

    @cached_property
    def uses(self) -> dict[str, list[ast.Name]]:
        plain = {name: [n for n in nodes if isinstance(n, ast.Name)] for name, nodes in self.mentions.items()}
        return {name: nodes for name, nodes in plain.items() if nodes}

    @cached_property
    def mentions(self) -> dict[str, list[ast.Name | ast.Attribute]]:
        """Indexes the uses of each name, and those of an attribute that is called so."""
        found: dict[str, list[ast.Name | ast.Attribute]] = defaultdict(list)
        for node in self.parents:
            if isinstance(node, ast.Name | ast.Attribute):
                found[node.id if isinstance(node, ast.Name) else node.attr].append(node)
        return found

    @cached_property
    def imports(self) -> dict[str, list[ast.alias]]:
        """Indexes, by imported name, the aliases that bind it."""
        names = defaultdict(list)
        for node in self.parents:
            if isinstance(node, ast.alias):
                names[node.asname or node.name.partition(".")[0]].append(node)
        return names

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def start(self, node: Node) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: Node) -> int:
        return self._offset(*span(node)[2:])

    def _offset(self, line: int, column: int) -> int:
        return self.starts[line - 1] + len(self.lines[line - 1].encode()[:column].decode())

    def code(self, node: Node) -> str:
        return self.text[self.start(node) : self.end(node)]

    def before(self, node: Node) -> str:
        """Gives what precedes the node on its line."""
        return self.text[self.starts[node.lineno - 1] : self.start(node)]

    def indent(self, line: int) -> str:
        text = self.lines[line - 1]
        return text[: len(text) - len(text.lstrip(" \t"))]

    def newline(self, line: int) -> str:
        """Gives the line's own ending, or its neighbour's where it has none."""
        found = re.search(r"\r\n|\r|\n", self.lines[line - 1] + self.lines[line - 2])
        return found.group() if found else "\n"

    def comment_lines(self, line: int) -> range:
        """Finds the block of comments directly above a line. A pragma or a ruled line ends it."""
        first = line
        while first > 1 and (text := self.lines[first - 2].strip()).startswith("#"):
            if text != "#" and _PRAGMA.match(text):
                break
            first -= 1
        return range(first, line)

    def comment_above(self, line: int) -> str:
        return _comment_text(self.lines[number - 1] for number in self.comment_lines(line))

    def comment_owner(self, node: Node) -> int | None:
        """Finds the line under the node's own comment: its first, unless it shares that with other markers."""
        if self.before(node).strip() in ("", "@"):
            return node.lineno
        parent = self.parents[node]
        if isinstance(parent, ast.List | ast.Tuple) and len(parent.elts) > 1:
            return None
        if isinstance(parent, ast.List | ast.Tuple | ast.keyword | ast.Assign | ast.AnnAssign):
            return self.comment_owner(parent) if parent.lineno == node.lineno else None
        return None

    def comments(self, node: Node) -> str:
        """Joins the comments above, inside and after a node."""
        owner = self.comment_owner(node)
        found = []
        if "#" in (code := self.code(node)):
            tokens = tokenize.generate_tokens(io.StringIO(f"({code}\n)", newline=None).readline)
            found += [token.string for token in tokens if token.type == tokenize.COMMENT]
        above = self.comment_above(owner) if owner else ""
        return "\n".join(filter(None, [above, _comment_text(found), self.comment_after(self.end(node))]))

    def trailing_comment(self, offset: int) -> Edit:
        """Deletes the comment that ends the line, looking from a place outside any string."""
        found = _TRAILING_COMMENT.match(self.text, offset)
        return Edit(*found.span(1)) if found else Edit(0, 0)

    def comment_after(self, offset: int) -> str:
        start, end, _ = self.trailing_comment(offset)
        return _comment_text([self.text[start:end]])

    def edited(self, edits: Iterable[Edit]) -> bytes:
        """Gives the file after the edits. Deletions may overlap; every other byte stays as it is."""
        parts, done = [], 0
        for edit in sorted(set(edits)):
            parts += [self.text[done : edit.start], edit.new]
            done = max(done, edit.end)
        return "".join([*parts, self.text[done:]]).encode(self.encoding)


def _comment_text(lines: Iterable[str]) -> str:
    return "\n".join(line.strip().lstrip("#").strip() for line in lines if not _PRAGMA.match(line.strip()))
