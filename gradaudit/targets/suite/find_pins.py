"""Finds where a file of tests asks for fast mode: in a call, in a dictionary of options, or as a helper's default."""

import ast
from collections.abc import Iterator

from gradaudit.source import reasons
from gradaudit.source.checks import CheckFinder
from gradaudit.source.parsed import Function, Node, Source, last_name
from gradaudit.source.reasons import About
from gradaudit.targets.suite.marker import PIN, Conventions, SuiteMarker, function_of, is_local, scope_of, statement_of


def pins(source: Source, checks: CheckFinder, conventions: Conventions) -> Iterator[SuiteMarker]:
    if PIN not in source.text:
        return
    for node in source.parents:
        if isinstance(node, ast.keyword) and node.arg == PIN:
            if not checks.leads_elsewhere(source, source.parents[node]):
                yield from _pin(source, conventions, node, node.value)
        elif isinstance(node, ast.Dict) and not _tries_both_modes(source, node):
            for value in (value for key, value in zip(node.keys, node.values, strict=True) if _is_the_key(key)):
                yield from _pin(source, conventions, value, value)
        elif isinstance(node, ast.Assign) and _is_the_key(getattr(node.targets[0], "slice", None)):
            yield from _pin(source, conventions, node.value, node.value)
        elif isinstance(node, ast.Call) and last_name(node) in ("setdefault", "get", "pop") and len(node.args) == 2:
            if _is_the_key(node.args[0]):
                yield from _pin(source, conventions, node.args[1], node.args[1], parameter=_keywords(source, node))
        elif isinstance(node, Function):
            for name, value in _defaults(node):
                is_passed_on = any(last_name(each) == name for each in _values_passed_on(node))
                if (is_passed_on or name == PIN) and checks.leads_to_a_checker(source, node):
                    yield from _pin(source, conventions, value, value, parameter=name)


def _pin(
    source: Source, conventions: Conventions, node: Node, value: ast.expr, parameter: str = ""
) -> Iterator[SuiteMarker]:
    function = function_of(source, node)
    in_test = conventions.is_test(source, function)
    if isinstance(value, ast.Constant) and value.value is not True:
        return
    is_computed = not isinstance(value, ast.Constant | ast.Name | ast.Attribute) or is_local(function, value)
    if is_computed and (not in_test or _has_a_default(source, value)):
        return  # it hands on what its caller chose
    statement = statement_of(source, node)
    if isinstance(statement, Function | ast.ClassDef):
        reason = source.comments(node) if source.before(node).strip().startswith(parameter or PIN) else ""
    else:
        ends = map(source.comment_after, (source.start(statement), source.end(statement)))
        reason = reasons.join(source.comment_above(statement.lineno), *ends, source.comments(node))
    about = reasons.classify(reason, named_slow=PIN in conventions.slow_marks)
    is_plain = in_test and isinstance(node, ast.keyword) and isinstance(value, ast.Constant)
    if about is About.TIME and not is_plain:
        about = About.MIXED  # the comment may not hold for all that share it
    yield SuiteMarker(
        node=node,
        form="pin",
        scope=function or scope_of(source, node),
        name=parameter or PIN,
        reason=reason,
        about=about,
        in_test=in_test,
        review=about is not About.TIME,
        is_default=bool(parameter) and not in_test and scope_of(source, node) is function,
        obstacle="its value is computed" if is_computed else "",
    )


def _tries_both_modes(source: Source, options: ast.Dict) -> bool:
    rows = (row for row in ast.walk(statement_of(source, options)) if isinstance(row, ast.Dict))
    values = (value for row in rows for key, value in zip(row.keys, row.values, strict=True) if _is_the_key(key))
    return any(isinstance(value, ast.Constant) and value.value is False for value in values)


def _is_the_key(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value == PIN


def _keywords(source: Source, call: ast.Call) -> str:
    """Gives the option's name if the call reads it from its function's `**kwargs`."""
    function = function_of(source, call)
    rest = function and function.args.kwarg
    return PIN if rest and isinstance(call.func, ast.Attribute) and last_name(call.func.value) == rest.arg else ""


def _defaults(function: Function) -> Iterator[tuple[str, ast.expr]]:
    arguments = function.args
    pairs = [*zip(reversed(arguments.args), reversed(arguments.defaults), strict=False)]
    pairs += [(name, value) for name, value in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if value]
    return ((name.arg, value) for name, value in pairs)


def _values_passed_on(function: Function) -> Iterator[ast.expr]:
    return (node.value for node in ast.walk(function) if isinstance(node, ast.keyword) and node.arg == PIN)


def _has_a_default(source: Source, value: ast.expr) -> bool:
    around = (scope for scope in source.ancestors(value) if isinstance(scope, Function))
    return any(name == last_name(value) for scope in around for name, _ in _defaults(scope))
