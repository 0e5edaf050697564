"""Reads, from the code between a test and its check, whether a failure would reach the test."""

import ast
import linecache
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cache
from types import FrameType

_CATCH_A_FAILURE = {"BaseException", "Exception", "RuntimeError", "GradcheckError"}
_ONLY_TELLS = ("print", "warn", "skip", "skipTest", "xfail", "debug", "info", "warning", "error", "exception")


class Loss(IntEnum):
    """How sure it is that a failure is lost on its way."""

    NONE = 0
    POSSIBLE = 1  # only a run can tell
    CERTAIN = 2


def loss(frames: Sequence[FrameType], *, raises: bool) -> Loss:
    """Follows a failure from the innermost frame outwards: an exception, or else a result of False."""
    found = Loss.NONE if raises else Loss.POSSIBLE
    returned = not raises
    for frame in frames:
        *outer, statement = _statements(frame.f_code.co_filename, frame.f_lineno) or [ast.Pass()]
        is_bare = isinstance(getattr(statement, "value", None), ast.Call) and not _wraps_a_call(statement)
        if returned and is_bare and isinstance(statement, ast.Expr):
            return Loss.CERTAIN
        returned = returned and is_bare and isinstance(statement, ast.Return)
        for block in reversed(outer):
            if isinstance(block, ast.FunctionDef | ast.AsyncFunctionDef):
                break
            if isinstance(block, ast.With) and "suppress" in ast.unparse(block.items[0]):
                found = Loss.POSSIBLE
            if isinstance(block, ast.Try) and block.handlers and frame.f_lineno < block.handlers[0].lineno:
                if raises and not found and _swallows(block):
                    return Loss.CERTAIN
                found = Loss.POSSIBLE
    return found


def _wraps_a_call(statement: ast.stmt) -> bool:
    """Whether the check may be an argument of the statement's call, as in `self.assertTrue(gradcheck(...))`."""
    call: ast.Call = statement.value  # type: ignore[attr-defined]
    return "check" not in _name(call.func).lower() and any(isinstance(value, ast.Call) for value in call.args)


def _swallows(block: ast.Try) -> bool:
    for handler in block.handlers:
        names = {_name(node) for node in ast.walk(handler.type)} if handler.type else _CATCH_A_FAILURE
        if names & _CATCH_A_FAILURE:
            return not block.orelse and all(map(_does_nothing, handler.body)) and not _fails_after_the_check(block)
    return False


def _fails_after_the_check(block: ast.Try) -> bool:
    """Whether the block goes another way without the error, as when it expects one or tries again."""
    return any(
        isinstance(node, ast.Raise | ast.Return | ast.Break) or "fail" in _name(node)
        for part in block.body
        for node in ast.walk(part)
    )


def _does_nothing(statement: ast.stmt) -> bool:
    call = getattr(statement, "value", None)
    return isinstance(statement, ast.Pass | ast.Continue) or (
        isinstance(statement, ast.Expr) and isinstance(call, ast.Call) and _name(call.func) in _ONLY_TELLS
    )


def _name(node: ast.AST) -> str:
    return str(getattr(node, "attr", getattr(node, "id", "")))


@cache
def _statements(file: str, line: int) -> list[ast.stmt]:
    """Lists the statements around a line, the outermost first."""

    def around(node: ast.AST) -> Iterator[ast.stmt]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt | ast.ExceptHandler) and child.lineno <= line <= (child.end_lineno or 0):
                if isinstance(child, ast.stmt):
                    yield child
                yield from around(child)

    return list(around(_tree(file)))


@cache
def _tree(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # generated code may give any file as its own
        return ast.parse("")
