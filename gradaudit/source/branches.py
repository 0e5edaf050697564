"""Code that runs on one machine and not on another: what a scan sees of it proves nothing about the rest."""

import ast
from collections.abc import Iterable, Iterator

from gradaudit.source.parsed import Function, Node, Source


def branch_of(source: Source, node: ast.AST) -> Node | None:
    """Finds the innermost statement or expression around the node that runs only under a condition."""
    for parent in source.ancestors(node):
        if isinstance(node, Node) and _chooses(parent, node):
            return node
        node = parent
    return None


def may_be_passed_over(source: Source, node: Node, function: Function) -> bool:
    """Whether its function can end well without it: it stands in a branch, or after a way out."""
    branch = branch_of(source, node)
    exits = (each for each in ast.walk(function) if isinstance(each, ast.Return | ast.Continue | ast.Break))
    inside = set(source.ancestors(node))
    own = (each for each in exits if each not in inside and _function_around(source, each) in inside)
    return bool(branch and branch.lineno > function.lineno) or any(each.lineno < node.lineno for each in own)


def _function_around(source: Source, node: ast.AST) -> Function:
    return next(parent for parent in source.ancestors(node) if isinstance(parent, Function))


def _chooses(parent: ast.AST, child: ast.AST) -> bool:
    if isinstance(parent, ast.If | ast.IfExp):
        return child is not parent.test
    if isinstance(parent, ast.ListComp | ast.GeneratorExp):
        return any(loop.ifs for loop in parent.generators)
    return isinstance(parent, ast.Try | ast.ExceptHandler | ast.match_case | ast.BoolOp)


def branches_using(source: Source, names: Iterable[str]) -> Iterator[Node]:
    """Finds the branches in which one of the names is read, on its own or as an attribute."""
    for name in names:
        if name in source.text:
            uses = (use for use in source.mentions.get(name, ()) if isinstance(use.ctx, ast.Load))
            yield from filter(None, (branch_of(source, use) for use in uses if not _only_as_a_script(source, use)))


def repeats(source: Source, node: ast.AST) -> bool:
    """Whether it is in a loop, where one round says nothing of the next."""
    return any(isinstance(parent, ast.For | ast.ListComp | ast.GeneratorExp) for parent in source.ancestors(node))


def _only_as_a_script(source: Source, node: ast.AST) -> bool:
    return any(isinstance(p, ast.If) and "__main__" in source.code(p.test) for p in source.ancestors(node))
