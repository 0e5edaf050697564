"""Finds the markers in one file of a suite."""

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from gradaudit.source import reasons
from gradaudit.source.branches import branch_of
from gradaudit.source.parsed import Source, dotted, elements, keyword
from gradaudit.source.reasons import About
from gradaudit.source.removal import is_pytestmark
from gradaudit.source.resolve import Resolver

Function = ast.FunctionDef | ast.AsyncFunctionDef
Scope = Function | ast.ClassDef | ast.Module

PIN = "fast_mode"  # as a slow mark, it says that a pin needs no comment to be about time
_LISTS = ("marks", "decorators")  # of `pytest.param`, and of torch's `subtest`
_MARK = "pytest.mark."
_SKIPS = ("pytest.mark.skip", "unittest.skip", "unittest.case.skip")
_CONDITIONAL_SKIPS = ("pytest.mark.skipif", "unittest.skipIf", "unittest.skipUnless")
_CPU_SKIP = "torch.testing._internal.common_device_type.skipCPUIf"
_BODY_SKIPS = ("pytest.skip", "self.skipTest", "unittest.SkipTest")
# We measure on the devices that pytest collects here, which may not be the one that a marker is there for.
_DEVICE = re.compile(r"cuda|gpu|device|dtype|backend|platform", re.IGNORECASE)


@dataclass(frozen=True)
class SuiteMarker:
    """A marker as it stands in a file, before it is known which tests it holds."""

    node: ast.expr | ast.keyword | ast.Raise | ast.If
    form: Literal["decorator", "pytestmark", "param", "module", "body", "pin"]
    scope: Scope  # what it sits on or in
    name: str  # what it resolves to, such as `pytest.mark.slow`
    reason: str
    about: About
    always: bool = False  # a skip that no option or environment turns off
    in_test: bool = True  # false for a statement in a helper or a fixture, which many tests may share

    @property
    def is_mark(self) -> bool:
        return self.name.startswith(_MARK)

    @property
    def has_condition(self) -> bool:
        return self.name in _CONDITIONAL_SKIPS


@dataclass(frozen=True)
class Conventions:
    """What the suite's configuration says."""

    descriptions: Mapping[str, str]  # of its registered marks
    slow_marks: tuple[str, ...]
    is_test: Callable[[str], bool]


def scope_of(source: Source, node: ast.AST) -> Scope:
    return next(parent for parent in source.ancestors(node) if isinstance(parent, Scope))


def function_of(source: Source, node: ast.AST) -> Function | None:
    """Finds the outermost function around a node."""
    return next((p for p in reversed(list(source.ancestors(node))) if isinstance(p, Function)), None)


def qualified_name(source: Source, scope: ast.AST) -> str:
    return ".".join(reversed([node.name for node in (scope, *source.ancestors(scope)) if hasattr(node, "name")]))


def shares_line(source: Source, line: int) -> bool:
    """Whether several markers may stand on it, so that its comment could be about any of them."""
    return len(re.findall(r"\b(?:marks|decorators|fast_mode) ?=", source.lines[line - 1])) > 1


def param_of(source: Source, mark: ast.AST) -> ast.Call | None:
    """Finds the `pytest.param(...)` that a mark stands in."""
    for parent in source.ancestors(mark):
        if not isinstance(parent, ast.List | ast.Tuple | ast.keyword):
            return parent if isinstance(parent, ast.Call) and any(map(partial(keyword, parent), _LISTS)) else None
    return None


def statement_of(source: Source, node: ast.AST) -> ast.stmt:
    return next(parent for parent in source.ancestors(node) if isinstance(parent, ast.stmt))


@dataclass(frozen=True)
class Finder:
    source: Source
    resolver: Resolver
    conventions: Conventions

    def markers(self) -> Iterator[SuiteMarker]:
        for node in self.source.parents:
            found: list[SuiteMarker | None] = []
            if isinstance(node, Function | ast.ClassDef):
                found += [self._mark(decorator, "decorator", node) for decorator in node.decorator_list]
            if isinstance(node, Function):
                opening = node.body[ast.get_docstring(node) is not None :]
                found.append(self._skip_statement(opening[0], node) if opening else None)
            elif isinstance(node, ast.Assign) and is_pytestmark(node):
                scope = scope_of(self.source, node)
                found += [self._mark(element, "pytestmark", scope) for element in elements(node.value)]
            elif isinstance(node, ast.keyword) and self._holds_marks(node):
                scope = scope_of(self.source, node)
                found += [self._mark(element, "param", scope) for element in elements(node.value)]
            elif self.source.parents[node] is self.source.tree:
                found.append(self._skip_statement(node, self.source.tree))
            elif isinstance(node, ast.keyword) and node.arg == PIN:
                found.append(self._pin(node))
            yield from map(_with_docstring, filter(None, found))

    def _holds_marks(self, node: ast.keyword) -> bool:
        call = self.source.parents[node]
        return node.arg == "marks" or (node.arg == "decorators" and dotted(call).rpartition(".")[2] == "subtest")

    def _mark(
        self, node: ast.expr, form: Literal["decorator", "pytestmark", "param"], scope: Scope
    ) -> SuiteMarker | None:
        name, home, call = self.resolver.meaning(self.source, node)
        home = home or self.source
        args = call.args if isinstance(call, ast.Call) else []
        given = keyword(call, "reason") if isinstance(call, ast.Call) else None
        takes_condition = name in (*_CONDITIONAL_SKIPS, _CPU_SKIP)
        text = self.resolver.text(home, given.value if given else next(iter(args[takes_condition:]), None))
        constant = args[0].value if takes_condition and args and isinstance(args[0], ast.Constant) else None
        skips = name in _SKIPS or constant is (name != "unittest.skipUnless")
        conditional = name in _CONDITIONAL_SKIPS and not skips
        named_slow, doubtful, description = False, text is None, ""
        if conditional:
            named_slow, unclear = self._condition(home, args[0] if args else None, text)
            doubtful |= unclear
        elif not skips:
            mark = name.removeprefix(_MARK)
            if not self._is_slow(name):
                return None
            named_slow = True
            description = "" if mark in self.conventions.slow_marks else self.conventions.descriptions.get(mark, "")
        defined = home.comments(call) if call and call is not node else ""
        param = param_of(self.source, node)
        reason = reasons.join(text or "", self.source.comments(param or node), defined)
        doubtful |= shares_line(self.source, node.lineno) and not (named_slow or reasons.mentions_time(text or defined))
        about = _about(reason, named_slow, doubtful)
        if about is About.TIME and reasons.classify(description, named_slow=True) is About.MIXED:
            about, reason = About.MIXED, reasons.join(reason, description)
        if conditional and about is About.OTHER:
            return None
        in_branch = branch_of(self.source, node) or (call and branch_of(home, call))
        always = skips and name != _CPU_SKIP and not in_branch
        return SuiteMarker(node, form, scope, name, reason or name, about, always=always)

    def _is_slow(self, name: str) -> bool:
        last = name.rpartition(".")[2]
        if last in self.conventions.slow_marks:
            return True
        if name == _MARK + last:
            return reasons.is_slow_name(last) or reasons.describes_slow_tests(
                self.conventions.descriptions.get(last, "")
            )
        return reasons.is_slow_name(last) and "slow" in last.lower()  # a decorator like torch's slowTest

    def _condition(self, home: Source, test: ast.expr | None, text: str | None) -> tuple[bool, bool]:
        """Whether it is a switch for slow tests by name, and whether it or its text may be about anything more."""
        operators = (node for node in ast.walk(test) if isinstance(node, ast.BoolOp)) if test else ()
        parts = [part for operator in operators for part in operator.values]
        switch, *joined = (((p and self.resolver.switches(home, p)) or "").lower() for p in (test, *parts))
        plain = re.search("env|slow", switch) and not _DEVICE.search(switch) and all("slow" in part for part in joined)
        return "slow" in switch, not (plain and reasons.says_nothing_else(text or ""))

    def _skip_statement(self, statement: ast.AST, scope: Function | ast.Module) -> SuiteMarker | None:
        """Finds a skip that opens a function or stands in a module, on its own or as all that an `if` does."""
        gate = statement if isinstance(statement, ast.If) and not statement.body[1:] + statement.orelse else None
        statement = gate.body[0] if gate else statement
        call = statement.exc if isinstance(statement, ast.Raise) else getattr(statement, "value", None)
        if not isinstance(statement, ast.Expr | ast.Raise) or not isinstance(call, ast.Call):
            return None
        name = self.resolver.meaning(self.source, call).name
        if name not in _BODY_SKIPS:
            return None
        values = [*call.args, *(item.value for item in call.keywords if item.arg in ("reason", "msg"))]
        text = self.resolver.text(self.source, next(iter(values), None))
        node = gate or (statement if isinstance(statement, ast.Raise) else call)
        reason = reasons.join(text or "", self.source.comments(node))
        named_slow, doubtful = self._condition(self.source, gate.test, text) if gate else (False, False)
        about = _about(reason, named_slow, doubtful or text is None)
        if gate and about is About.OTHER:
            return None
        always = not gate and not branch_of(self.source, node)
        if isinstance(scope, ast.Module):
            return SuiteMarker(node, "module", scope, name, reason, about, always=always)
        return SuiteMarker(node, "body", scope, name, reason, about, always=always, in_test=self._is_test(scope))

    def _pin(self, node: ast.keyword) -> SuiteMarker | None:
        function = function_of(self.source, node)
        if function is None or not (isinstance(node.value, ast.Constant) and node.value.value is True):
            return None
        statement = statement_of(self.source, node)
        if isinstance(statement, Function | ast.ClassDef):
            return None
        ends = map(self.source.comment_after, (self.source.start(statement), self.source.end(statement)))
        reason = reasons.join(self.source.comment_above(statement.lineno), *ends, self.source.comments(node))
        about = reasons.classify(reason, named_slow=PIN in self.conventions.slow_marks)
        return SuiteMarker(node, "pin", function, PIN, reason, about, in_test=self._is_test(function))

    def _is_test(self, function: Function) -> bool:
        fixture = any("fixture" in dotted(decorator) for decorator in function.decorator_list)
        return self.conventions.is_test(function.name) and not fixture and not function_of(self.source, function)


def _with_docstring(found: SuiteMarker) -> SuiteMarker:
    """Adds any trouble that a docstring admits. A marker on a class or a file answers for all its tests."""
    if found.about is not About.TIME:
        return found
    inner = ast.walk(found.scope) if found.form != "param" else ()
    scopes = (found.scope, *(node for node in inner if isinstance(node, Function) and node.name.startswith("test")))
    trouble = reasons.trouble_in("\n".join(ast.get_docstring(scope) or "" for scope in scopes))
    return replace(found, about=About.MIXED, reason=reasons.join(found.reason, trouble)) if trouble else found


def _about(reason: str, named_slow: bool, doubtful: bool) -> About:
    about = reasons.classify(reason, named_slow=named_slow)
    return About.MIXED if about is About.TIME and (doubtful or re.search("(?i)cuda|gpu", reason)) else about
