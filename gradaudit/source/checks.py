"""Finds the calls in a project's source that lead to a gradient checker."""

import ast
import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from gradaudit.source.parsed import Function, Source, last_name
from gradaudit.source.resolve import Resolver
from gradaudit.source.users import Users

CHECKER = re.compile(r"\w*grad_?checks?|check_grads|\w*GradAndGradgradChecks", re.IGNORECASE)
_DEFINITION = re.compile(r"\bdef (?!test)(\w+)")
_ASSERTS = re.compile(r"_?(?:assert|check|verify|expect|fail).*|raises|warns", re.IGNORECASE)
# Calls made for their effect that only prepare a check.
_PREPARES = re.compile(
    r"requires_grad_|(?:manual_)?seed|double|to|eval|train|zero_grad|print|append|setdefault|update|skip|detach_"
)
_OTHER_FRAMEWORKS = ("jax", "autograd", "tensorflow", "chainer", "paddle", "oneflow", "scipy", "warp")
_PLAIN = ast.Import | ast.ImportFrom | ast.Pass | ast.Raise | Function
_JUMP = ast.Continue | ast.Break


class CheckFinder:
    """Goes by a function's body where the project defines it, and otherwise by its name."""

    def __init__(self, resolver: Resolver, users: Users) -> None:
        self._resolver, self._users = resolver, users
        self._leads: dict[Function, bool] = {}
        self._pure: dict[Function, bool] = {}

    def calls_in(self, source: Source, scope: ast.AST) -> Iterator[ast.Call]:
        """Finds the calls that lead to a checker. Of a local function's call and its body, that is the body's."""
        inner = set(ast.walk(scope))
        for node in ast.walk(scope):
            if isinstance(node, ast.Call) and self._means_a_checker(source, node.func):
                found = self._resolver.function(source, node.func)
                if not (found and found[1] in inner):
                    yield node

    def are_all_of(self, source: Source, statements: Sequence[ast.stmt]) -> bool:
        """Whether the statements make a check, and do nothing else but prepare it."""
        calls = (node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Call))
        checks = any(self._means_a_checker(source, call.func) for call in calls)
        return checks and self._only_check(source, [*statements, *_jumped_over(source, statements)], results=set())

    def leads_elsewhere(self, source: Source, call: ast.AST) -> bool:
        """Whether the call is surely of something else, such as a layer with an option of the same name."""
        if not isinstance(call, ast.Call) or any(self._means_a_checker(source, f) for f in (call.func, *call.args)):
            return False
        return last_name(call).lstrip("_")[:1].isupper() or self._resolver.function(source, call.func) is not None

    def _means_a_checker(self, source: Source, node: ast.expr) -> bool:
        name = last_name(node)
        if isinstance(node, ast.Name) and (values := _local_values(source, node)):
            names = (part for value in values for part in ast.walk(value) if isinstance(part, ast.Name | ast.Attribute))
            return any(last_name(part) != name and CHECKER.fullmatch(last_name(part)) for part in names)
        if not (CHECKER.fullmatch(name) or name in self._helpers or self._is_renamed(source, name)):
            return False
        if found := self._resolver.function(source, node):
            return self.leads_to_a_checker(*found)
        meaning = self._resolver.meaning(source, node)
        if meaning.source and isinstance(meaning.value, ast.Call) and meaning.name.endswith("partial"):
            return any(self._means_a_checker(meaning.source, function) for function in meaning.value.args[:1])
        if meaning.name.partition(".")[0] in _OTHER_FRAMEWORKS:
            return False
        return any(CHECKER.fullmatch(each) for each in (name, meaning.name.rpartition(".")[2]))

    def _is_renamed(self, source: Source, name: str) -> bool:
        imported = any(alias.asname for alias in source.imports.get(name, ()))
        return imported or any(use.col_offset == 0 for use in source.uses.get(name, ()))

    def leads_to_a_checker(self, source: Source, function: Function) -> bool:
        if function not in self._leads:
            self._leads[function] = False  # it may call itself
            names = (node for node in ast.walk(function) if isinstance(node, ast.Name | ast.Attribute))
            parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
            used = (node for node in names if getattr(node, "id", None) not in parameters)
            self._leads[function] = any(self._means_a_checker(source, node) for node in used)
        return self._leads[function]

    def _only_check(self, source: Source, statements: Sequence[ast.stmt], results: set[str]) -> bool:
        """`results` gathers the names that hold a check's result, which may be asserted later."""
        return all(self._belongs(source, statement, results) for statement in statements)

    def _belongs(self, source: Source, statement: ast.stmt, results: set[str]) -> bool:
        if isinstance(statement, ast.If | ast.For | ast.With):
            return self._only_check(source, [*statement.body, *getattr(statement, "orelse", ())], results)
        if isinstance(statement, ast.Try):
            handlers = (each for handler in statement.handlers for each in handler.body)
            return self._only_check(
                source, [*statement.body, *handlers, *statement.orelse, *statement.finalbody], results
            )
        if isinstance(statement, _PLAIN | _JUMP):
            return True
        parts = list(ast.walk(statement))
        checks = [part for part in parts if isinstance(part, ast.Call) and self._means_a_checker(source, part.func)]
        if not all(self._is_pure(source, call) for call in checks):
            return False
        names = {part.id for part in parts if isinstance(part, ast.Name)}
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Return):
            results.update(names if checks else ())
            return bool(checks) or isinstance(statement, ast.Return) or _is_used_later(source, statement)
        if isinstance(statement, ast.Expr) and not checks and not _ASSERTS.fullmatch(last_name(statement.value)):
            return isinstance(statement.value, ast.Constant) or bool(_PREPARES.fullmatch(last_name(statement.value)))
        if not isinstance(statement, ast.Expr | ast.Assert):
            return False
        asserted = getattr(statement, "test", None) or next(iter(getattr(parts[1], "args", ())), None)
        is_result = isinstance(asserted, ast.Name) and asserted.id in results
        return bool(checks) or is_result

    def _is_pure(self, source: Source, call: ast.Call) -> bool:
        found = self._resolver.function(source, call.func)
        if found is None:
            return True
        home, function = found
        if function not in self._pure:
            self._pure[function] = False  # it may call itself
            self._pure[function] = self._only_check(home, function.body, results=set())
        return self._pure[function]

    @cached_property
    def _helpers(self) -> set[str]:
        """Names the functions that could lead to a checker, by their files' text. That spares parsing a library."""
        texts = [path.read_text("utf-8", "replace") for path in self._users.files]
        direct = [text for text in texts if "gradcheck" in text or "check_grads" in text or "GradgradChecks" in text]
        names = {name for text in direct for name in _DEFINITION.findall(text)}
        others = (text for text in texts if "test" in text or "check" in text)
        return names.union(*(_DEFINITION.findall(text) for text in others if any(_imports(text, names))))


def _jumped_over(source: Source, statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Finds the code outside the statements that a `continue` or a `break` among them would leave out."""
    inner = {node for statement in statements for node in ast.walk(statement)}
    for jump in (node for node in inner if isinstance(node, _JUMP)):
        loop = next(each for each in source.ancestors(jump) if isinstance(each, ast.For | ast.While))
        if loop not in inner:
            body = (each for top in loop.body for each in ast.walk(top) if isinstance(each, ast.stmt))
            yield from (each for each in body if isinstance(jump, ast.Break) or each.lineno > jump.lineno)


def _is_used_later(source: Source, assignment: ast.Assign | ast.AnnAssign | ast.AugAssign) -> bool:
    """Whether its function goes on to read what it sets."""
    targets = assignment.targets if isinstance(assignment, ast.Assign) else [assignment.target]
    names = {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}
    function = next(scope for scope in source.ancestors(assignment) if isinstance(scope, Function))
    reads = (use for name in names for use in source.uses[name] if isinstance(use.ctx, ast.Load))
    return any((assignment.end_lineno or 0) < use.lineno <= (function.end_lineno or 0) for use in reads)


def _local_values(source: Source, name: ast.Name) -> list[ast.expr]:
    """Finds what a called variable is set to, in its function's body or by `parametrize`."""
    function = next((scope for scope in source.ancestors(name) if isinstance(scope, Function)), None)
    if function is None or getattr(source.parents[name], "func", None) is not name:
        return []
    stores = (use for use in source.uses[name.id] if isinstance(use.ctx, ast.Store))
    bindings = [source.parents[use] for use in stores if function.lineno <= use.lineno <= (function.end_lineno or 0)]
    values = [
        each.iter if isinstance(each, ast.For) else each.value
        for each in bindings
        if isinstance(each, ast.For | ast.Assign)
    ]
    tables = (
        d for d in function.decorator_list if isinstance(d, ast.Call) and last_name(d) == "parametrize" and d.args[1:]
    )
    return values + [table.args[1] for table in tables if name.id in re.findall(r"\w+", source.code(table.args[0]))]


def _imports(text: str, names: set[str]) -> Iterator[bool]:
    for imported in re.findall(r"\bimport\s+(\([^)]*\)|.*)", text):
        yield not names.isdisjoint(re.findall(r"\w+", imported))
