"""Takes nodes out of a source file, with their commas and their comments."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from gradaudit.source.parsed import Edit, Node, Source, dotted
from gradaudit.source.reasons import says_nothing_else

# Arguments that mean the same empty as absent.
_OPTIONAL_LISTS = ("markers", "skips", "decorators", "marks")
_GAP = r"(?:\s|\\|#[^\r\n]*[\r\n])*"
_COMMA = re.compile(rf"{_GAP},")
_REST_OF_LINE = re.compile(r"[ \t]*;?[ \t]*(?:#[^\r\n]*)?(?:\r\n|\r|\n|\Z)")


def removable(source: Source, node: Node) -> bool:
    """Whether the node is a list's element, a keyword argument, a decorator or a statement of its own."""
    parent = source.parents[node]
    if isinstance(node, ast.keyword | ast.alias | ast.stmt) or isinstance(parent, ast.Expr):
        return True
    if isinstance(parent, ast.List | ast.Tuple):
        bracketed = source.start(parent) < source.start(parent.elts[0])
        return bracketed and not isinstance(source.parents[parent], ast.Dict | ast.Compare | ast.Subscript)
    if isinstance(parent, ast.keyword):
        return parent.arg in _OPTIONAL_LISTS
    return is_pytestmark(parent) or node in getattr(parent, "decorator_list", ())


def is_pytestmark(node: ast.AST) -> bool:
    return isinstance(node, ast.Assign) and [dotted(target) for target in node.targets] == ["pytestmark"]


def remove(source: Source, nodes: Collection[Node], keep_comments: Collection[Node] = ()) -> list[Edit]:
    """Gives the edits that remove the nodes, all of which are `removable`."""
    doomed: dict[ast.AST, list[Node]] = defaultdict(list)
    pending = list(dict.fromkeys(nodes))
    for node in pending:
        parent = source.parents[node]
        doomed[parent].append(node)
        if isinstance(parent, ast.Expr | ast.keyword | ast.Assign) or _emptied(source, parent, doomed[parent]):
            pending.append(parent)  # type: ignore[arg-type]
    gone = set(pending)
    edits = [
        own_comment(source, node) for node in nodes if not isinstance(node, ast.alias) and node not in keep_comments
    ]
    for parent, children in doomed.items():
        if parent in gone or not gone.isdisjoint(source.ancestors(parent)):
            continue
        if isinstance(children[0], ast.stmt) or hasattr(parent, "decorator_list"):
            edits += [edit for child in children for edit in _statement(source, child, gone)]
        else:
            edits += _elements(source, parent, children)
    return [edit for edit in edits if edit.start < edit.end or edit.new]


def _emptied(source: Source, parent: ast.AST, children: list[Node]) -> bool:
    if isinstance(parent, ast.Import | ast.ImportFrom):
        return len(children) == len(parent.names)
    if isinstance(parent, ast.List | ast.Tuple) and len(children) == len(parent.elts):
        owner = source.parents[parent]
        inner = source.lines[parent.lineno - 1 : parent.end_lineno]
        own = {number for child in children for number in source.comment_lines(child.lineno)}
        others = any(line.strip().startswith("#") and n not in own for n, line in enumerate(inner, parent.lineno))
        optional = isinstance(owner, ast.keyword) and owner.arg in _OPTIONAL_LISTS
        return (optional or is_pytestmark(owner)) and not others
    return False


def own_comment(source: Source, node: Node) -> Edit:
    """Deletes the comment above a node, unless it shares that with others or says more than why it is there."""
    return reason_comment(source, source.comment_owner(node))


def reason_comment(source: Source, line: int | None) -> Edit:
    """Deletes the comment above a line, unless it says more than why a marker is there."""
    if line is None or not says_nothing_else(source.comment_above(line)):
        return Edit(0, 0)
    return Edit(source.starts[source.comment_lines(line).start - 1], source.starts[line - 1])


def _whole_lines(source: Source, node: Node, end: int) -> Edit | None:
    """Deletes the node's lines, if nothing else stands on them."""
    rest = _REST_OF_LINE.match(source.text, end)
    if not rest or source.before(node).strip() not in ("", "@"):
        return None
    if not isinstance(node, ast.stmt | ast.alias) and not says_nothing_else(source.comment_after(source.end(node))):
        start = source.starts[node.lineno - 1] + len(source.indent(node.lineno))
        return Edit(start, source.text.index("#", end))  # the comment stays, on a line of its own
    return Edit(source.starts[node.lineno - 1], rest.end())


def _statement(source: Source, node: Node, gone: Collection[ast.AST]) -> Iterator[Edit]:
    lines = _whole_lines(source, node, source.end(node))
    parent = source.parents[node]
    block = next((b for _, b in ast.iter_fields(parent) if isinstance(b, list) and node in b), [])
    last_one = isinstance(node, ast.stmt) and not isinstance(parent, ast.Module) and node is block[0]
    if lines is None or (last_one and all(sibling in gone for sibling in block)):
        yield Edit(source.start(node), source.end(node), "pass")
        return
    yield lines
    if isinstance(node, ast.stmt):
        yield _spare_blank_lines(source, node, block)


def _spare_blank_lines(source: Source, node: ast.stmt, block: list[ast.stmt]) -> Edit:
    """Deletes the narrower of the gaps above and below a statement that goes."""

    def blank(numbers: range) -> int:
        return next((i for i, n in enumerate(numbers) if source.lines[n - 1].strip()), len(numbers))

    first = node.lineno if isinstance(node, ast.Import | ast.ImportFrom) else source.comment_lines(node.lineno).start
    last = node.end_lineno or first
    above, below = blank(range(first - 1, 0, -1)), blank(range(last + 1, len(source.lines) + 1))
    opens_block = node is block[0] and node is not block[-1] and (first == 1 or node.col_offset > 0)
    return Edit(source.starts[last], source.starts[last + (below if opens_block else min(above, below))])


def members(parent: ast.AST) -> Sequence[Node]:
    """Lists the comma-separated parts of a call, an import, a list or a tuple, in order."""
    if isinstance(parent, ast.Call):
        parts: list[Node] = [*parent.args, *parent.keywords]
        return sorted(parts, key=lambda node: (node.lineno, node.col_offset))
    return parent.names if isinstance(parent, ast.Import | ast.ImportFrom) else getattr(parent, "elts", [])


def comma_after(source: Source, node: Node) -> int | None:
    """Finds where the comma that follows the node ends."""
    found = _COMMA.match(source.text, source.end(node))
    return found.end() if found else None


def append_arguments(source: Source, call: ast.Call, arguments: list[str]) -> Edit:
    """Adds the arguments, each on a line of its own where the call is laid out that way."""
    last = members(call)[-1]
    if (comma := comma_after(source, last)) and not source.before(last).strip():
        line = last.end_lineno or last.lineno
        if line < (call.end_lineno or 0) and comma <= source.starts[line]:
            new = "".join(f"{source.before(last)}{text},{source.newline(line)}" for text in arguments)
            return Edit(source.starts[line], source.starts[line], new)
    return Edit(source.end(last), source.end(last), "".join(f", {text}" for text in arguments))


def _elements(source: Source, parent: ast.AST, doomed: list[Node]) -> Iterator[Edit]:
    parts, going = members(parent), set(doomed)
    kept = [part for part in parts if part not in going]
    needs_comma = isinstance(parent, ast.Tuple) and len(kept) == 1 and comma_after(source, parts[-1]) is None
    if tail := kept and _tail(source, kept[-1], parts[parts.index(kept[-1]) + 1 :]):
        yield Edit(*tail, "," if needs_comma else "")
        doomed = [node for node in doomed if source.start(node) < tail[0]]
    elif needs_comma and kept[0] is parts[-1]:
        yield Edit(source.end(kept[0]), source.end(kept[0]), ",")
    for node in doomed:
        end = comma_after(source, node) or source.end(node)
        spaces = len(source.text[end : end + 80]) - len(source.text[end : end + 80].lstrip(" \t"))
        yield _whole_lines(source, node, end) or Edit(source.start(node), end + spaces)


def _tail(source: Source, kept: Node, last: Sequence[Node]) -> tuple[int, int] | None:
    """Finds the last elements with the comma before them, where the closing bracket can then move up."""
    if not last or _whole_lines(source, last[-1], comma_after(source, last[-1]) or source.end(last[-1])):
        return None
    start = (comma_after(source, kept) or source.start(last[0])) - 1
    own = own_comment(source, last[0])
    foreign_comment = "#" in source.text[start : own.start if own.start < own.end else source.start(last[0])]
    return None if foreign_comment else (start, source.end(last[-1]))
