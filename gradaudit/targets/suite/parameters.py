"""The values of `parametrize`, and the `pytest.param` that puts a mark on one of them."""

import ast
from collections.abc import Callable, Iterator

from gradaudit.source.parsed import Edit, Function, Node, Source, elements, keyword
from gradaudit.source.removal import append_arguments
from gradaudit.source.resolve import name_of
from gradaudit.targets.suite.marker import scope_of


def parameter_lists(source: Source, function: Function) -> dict[str, list[ast.expr]]:
    """Finds, by their comma-joined names, the parametrizations whose values are written out."""
    found = {}
    for call in function.decorator_list:
        if isinstance(call, ast.Call) and len(call.args) > 1 and name_of(source, call) == "pytest.mark.parametrize":
            names, values = call.args[:2]
            literal = all(isinstance(name, ast.Constant) for name in elements(names))
            if literal and isinstance(values, ast.List | ast.Tuple):
                joined = ",".join(str(getattr(name, "value", "")) for name in elements(names))
                if not any(isinstance(value, ast.Starred) for value in values.elts):
                    found[joined.replace(" ", "")] = values.elts
    return found


def is_param(source: Source, node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and name_of(source, node) == "pytest.param"


def add_marks(
    source: Source, element: ast.expr, several: bool, marks: list[str], pytest: Callable[[], str]
) -> Iterator[Edit]:
    """Marks one element, which may have values for `several` names. `pytest` gives the file's name for pytest."""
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
        yield Edit(source.start(element), source.start(element) + 1, f"{pytest()}.param(")
        yield Edit(last, last, f", marks={code}")
        yield Edit(source.end(element) - 1, source.end(element), ")")
    else:
        value = f"*{source.code(element)}" if several else source.code(element)
        yield Edit(source.start(element), source.end(element), f"{pytest()}.param({value}, marks={code})")


def unwrap(source: Source, mark: Node) -> list[Edit]:
    """Turns `pytest.param(1, marks=mark)` into `1`. No edit where the wrapper is needed for more than the mark."""
    call, scope = source.parents.get(source.parents[mark]), scope_of(source, mark)
    if not isinstance(call, ast.Call) or not isinstance(scope, Function) or call.lineno != call.end_lineno:
        return []
    listed = [names for names, values in parameter_lists(source, scope).items() if call in values]
    if not listed or len(call.keywords) > 1 or not call.args:
        return []
    decorator = source.parents[source.parents[call]]
    assert isinstance(decorator, ast.Call)
    several = len(call.args) > 1
    needs_tuple = "," in listed[0] or not isinstance(decorator.args[0], ast.Constant)
    before, after = source.start(call.args[0]), source.end(call.args[-1])
    bracketed = "(" in source.text[source.end(call.func) + 1 : before] or ")" in source.text[after : source.start(mark)]
    if bracketed or (needs_tuple and not several):
        return []
    opening, closing = ("(", ")") if several else ("", "")
    return [Edit(source.start(call), before, opening), Edit(after, source.end(call), closing)]
