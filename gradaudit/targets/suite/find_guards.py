"""Finds the guards in a file of tests: an `if`, a `continue` or a `return` that holds back nothing but checks."""

import ast
import re
from collections.abc import Iterator

from gradaudit.source import reasons
from gradaudit.source.checks import CheckFinder
from gradaudit.source.parsed import Function, Source, dotted, last_name
from gradaudit.source.reasons import About
from gradaudit.source.resolve import Resolver
from gradaudit.targets.suite.marker import (
    MACHINE,
    RUNS_CODE,
    Conventions,
    SuiteMarker,
    draws_examples,
    function_of,
    is_condition,
    is_local,
    runs_code,
    scope_of,
)

_OPTION = re.compile(r"environ|getenv|getoption|slow|grad", re.IGNORECASE)


def guards(source: Source, checks: CheckFinder, conventions: Conventions) -> Iterator[SuiteMarker]:
    for node in source.parents:
        if isinstance(node, ast.If | ast.Return) and (held := _held_back(source, node)):
            function = function_of(source, node)
            if function and checks.are_all_of(source, held) and not _feeds_later_code(function, held):
                reason = _reason(source, node)
                about = reasons.classify(reason)
                yield SuiteMarker(
                    node=node,
                    form="guard",
                    scope=function,
                    name="guard",
                    reason=reason,
                    about=about,
                    in_test=conventions.is_test(source, function),
                    review=about is not About.TIME and not reasons.names_a_cause(reason),
                    obstacle=_obstacle(source, function, node),
                )


def is_exit(guard: ast.AST) -> bool:
    """Whether it leaves before the checks, and does not hold them."""
    *before, last = guard.body if isinstance(guard, ast.If) else [guard]
    only_tells = all(isinstance(each, ast.Expr) and last_name(each.value) in ("print", "info") for each in before)
    return only_tells and (isinstance(last, ast.Continue) or (isinstance(last, ast.Return) and last.value is None))


def flag_of(source: Source, guard: ast.If) -> list[ast.Assign]:
    """Finds the assignment of a local name that only this guard reads."""
    flag, function = getattr(guard.test, "operand", guard.test), scope_of(source, guard)
    uses = source.uses.get(getattr(flag, "id", ""), ())
    others = [use for use in uses if use is not flag and function in source.ancestors(use)]
    statement = source.parents[others[0]] if others else None
    return [statement] if isinstance(statement, ast.Assign) and statement.targets == others else []


def _held_back(source: Source, node: ast.If | ast.Return) -> list[ast.stmt]:
    parent = source.parents[node]
    if isinstance(node, ast.If) and (node.orelse or source.code(node).startswith("elif")):
        return []
    if isinstance(node, ast.If) and not is_exit(node):
        return [] if _is_one_of_several(source, node) else node.body
    left = ast.For | ast.While if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Continue) else Function
    block = getattr(parent, "body", [])
    return block[block.index(node) + 1 :] if isinstance(parent, left) and node in block else []


def _is_one_of_several(source: Source, node: ast.If) -> bool:
    """Whether it is a choice among checks: an `if` beside it asks for another value of the same name."""

    def asked(each: ast.AST) -> tuple[str, ...]:
        match each:
            case ast.If(test=ast.Compare(left=name, ops=[ast.Eq()], comparators=[value])):
                return source.code(name), source.code(value)
        return ()

    own, others = asked(node), map(asked, ast.iter_child_nodes(source.parents[node]))
    return bool(own) and any(other[:1] == own[:1] and other != own for other in others)


def _feeds_later_code(function: Function, held: list[ast.stmt]) -> bool:
    """Whether the statements return, or set a name that is used elsewhere after them."""
    inner = {node for statement in held for node in ast.walk(statement)}
    if held[-1] is not function.body[-1] and any(isinstance(statement, ast.Return) for statement in held):
        return True
    stored = {node.id for node in inner if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    later = (node for node in ast.walk(function) if isinstance(node, ast.Name) and node not in inner)
    first_uses: dict[str, ast.Name] = {}
    for node in sorted(later, key=lambda node: (node.lineno, isinstance(node.ctx, ast.Store))):
        if node.lineno > held[-1].lineno:
            first_uses.setdefault(node.id, node)
    return any(isinstance(first_uses[name].ctx, ast.Load) for name in stored & first_uses.keys())


def _reason(source: Source, node: ast.If | ast.Return) -> str:
    if not isinstance(node, ast.If):
        return source.comments(node)
    on_flag = map(source.comments, flag_of(source, node))
    if is_exit(node):
        return reasons.join(*on_flag, source.comments(node))
    opening = node.body[0]
    first = source.comment_above(opening.lineno) if opening.lineno > node.lineno else ""
    return reasons.join(*on_flag, source.comment_above(node.lineno), source.comment_after(source.end(node.test)), first)


def _obstacle(source: Source, function: Function, node: ast.If | ast.Return) -> str:
    if not isinstance(node, ast.If):
        return ""
    conditions = [node.test, *(flag.value for flag in flag_of(source, node))]
    parts = [part for condition in conditions for part in ast.walk(condition)]
    if any(map(runs_code, conditions)):
        return RUNS_CODE
    names = {part.id for part in parts if isinstance(part, ast.Name)}
    assignments = (each for each in ast.walk(function) if isinstance(each, ast.Assign))
    flags = [each.value for each in assignments if dotted(each.targets[0]) in names and is_condition(each.value)]
    constants = (Resolver().meaning(source, part).value for part in parts if isinstance(part, ast.Name))
    if any(MACHINE.search(source.code(each)) for each in (*conditions, *flags, *filter(None, constants))):
        return "its condition depends on the machine"
    operands = (operand for part in parts if isinstance(part, ast.BoolOp) for operand in part.values)
    if not all(is_local(function, operand) or _OPTION.search(source.code(operand)) for operand in operands):
        return "a part of its condition may hold on another machine"
    if draws_examples(function):
        return "its test draws other examples in each run"
    return ""
