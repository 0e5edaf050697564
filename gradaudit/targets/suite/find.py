"""Finds the skips in one file of a suite, and the marks by which tests are left out."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from gradaudit.source import reasons
from gradaudit.source.branches import branch_of
from gradaudit.source.parsed import Function, Source, dotted, elements, first_line, keyword, last_name
from gradaudit.source.reasons import About
from gradaudit.source.removal import is_pytestmark
from gradaudit.source.resolve import Resolver
from gradaudit.targets.records import Lift
from gradaudit.targets.suite.marker import (
    CONDITIONAL_SKIPS,
    MACHINE,
    MARK,
    RUNS_CODE,
    Conventions,
    Scope,
    SuiteMarker,
    param_of,
    runs_code,
    scope_of,
    shares_line,
)

Form = Literal["decorator", "pytestmark", "param"]

_SKIPS = ("pytest.mark.skip", "unittest.skip", "unittest.case.skip")
_CPU_SKIP = "torch.testing._internal.common_device_type.skipCPUIf"
_BODY_SKIPS = ("pytest.skip", "self.skipTest", "unittest.SkipTest")
_PYTESTS_OWN = ("parametrize", "skip", "skipif", "xfail", "usefixtures", "filterwarnings", "timeout", "gradaudit")
_UNCLEAR = "its condition is more than an option, and may differ on another machine"
_INERT = "holds nothing back, since no option, conftest or CI command leaves this mark out"


@dataclass(frozen=True)
class Finder:
    source: Source
    resolver: Resolver
    conventions: Conventions

    def markers(self) -> Iterator[SuiteMarker]:
        for node in self.source.parents:
            found: list[SuiteMarker | None] = []
            if isinstance(node, Function | ast.ClassDef):
                found += [self._decorator(decorator, "decorator", node) for decorator in node.decorator_list]
            if isinstance(node, Function):
                found += [self._skip_statement(statement, node) for statement in node.body]
            elif isinstance(node, ast.Assign) and is_pytestmark(node):
                scope = scope_of(self.source, node)
                found += [self._decorator(element, "pytestmark", scope) for element in elements(node.value)]
            elif isinstance(node, ast.keyword) and self._holds_marks(node):
                scope = scope_of(self.source, node)
                found += [self._decorator(element, "param", scope) for element in elements(node.value)]
            elif self.source.parents[node] is self.source.tree:
                found.append(self._skip_statement(node, self.source.tree))
            yield from filter(None, found)

    def _holds_marks(self, node: ast.keyword) -> bool:
        call = self.source.parents[node]
        return node.arg == "marks" or (node.arg == "decorators" and last_name(call) == "subtest")

    def _decorator(self, node: ast.expr, form: Form, scope: Scope) -> SuiteMarker | None:
        name, home, call, definition = self.resolver.meaning(self.source, node)
        home = home or self.source
        args = call.args if isinstance(call, ast.Call) else []
        given = keyword(call, "reason") if isinstance(call, ast.Call) else None
        takes_condition = name in (*CONDITIONAL_SKIPS, _CPU_SKIP)
        constant = args[0].value if takes_condition and args and isinstance(args[0], ast.Constant) else None
        skips = name in _SKIPS or constant is (name != "unittest.skipUnless")
        conditional = name in CONDITIONAL_SKIPS and not skips
        if not (skips or conditional or self._is_slow(name) or self._is_deselected(name)):
            return None
        text = self.resolver.text(home, given.value if given else next(iter(args[takes_condition:]), None))
        defined = home.comments(call) if call and call is not node else ""
        reason = reasons.join(text or "", self.source.comments(param_of(self.source, node) or node), defined)
        found = SuiteMarker(node=node, form=form, scope=scope, name=name, reason=reason or name, about=About.OTHER)
        if not (skips or conditional):
            body = definition[0].code(definition[1]) if definition else ""  # a project's decorator may do more
            does_more = MACHINE.search(body) or reasons.fault_in(body)
            return self._mark(found, reason, is_plain=text is not None and not does_more)
        named_slow, unclear = self._condition(home, args[0] if args else None, text) if conditional else (False, False)
        shared = shares_line(self.source, node.lineno) and not (named_slow or reasons.mentions_time(text or defined))
        about = _about(reason, named_slow=named_slow, doubtful=text is None or unclear or shared)
        if conditional and about is About.OTHER:
            return None
        in_branch = branch_of(self.source, node) or (call and branch_of(home, call))
        return replace(
            found,
            about=about,
            always=skips and name != _CPU_SKIP and not in_branch,
            review=about is not About.TIME and text is not None and reasons.may_be_time(reason),
            obstacle=_UNCLEAR if unclear or (in_branch and about is not About.TIME) else "",
        )

    def _mark(self, found: SuiteMarker, reason: str, *, is_plain: bool) -> SuiteMarker:
        """Judges a mark, or a decorator like torch's slowTest."""
        conventions, mark = self.conventions, found.name.removeprefix(MARK)
        is_named = mark in conventions.slow_marks
        description = "" if is_named else conventions.descriptions.get(mark, "")
        if not self._is_slow(found.name):
            told = reasons.join(reason, description)
            review = is_plain and not reasons.names_a_cause(f"{mark}. {told}")
            about = About.MIXED if reasons.mentions_time(told) else About.OTHER
            shown = reasons.join(told, f"deselected at {conventions.deselected[mark]}")
            return replace(found, reason=shown, about=about, review=review, deselected=True)
        about = _about(reason, named_slow=True, doubtful=not is_plain)
        if about is About.TIME and reasons.classify(description, named_slow=True) is About.MIXED:
            found, about = replace(found, reason=reasons.join(reason, description)), About.MIXED
        acts = not found.is_mark or is_named or mark in conventions.deselected or conventions.switched(mark)
        return replace(found, about=about, deselected=acts, inert="" if acts else _INERT)

    def _is_deselected(self, name: str) -> bool:
        mark = name.removeprefix(MARK)
        return name != mark and mark in self.conventions.deselected and mark not in _PYTESTS_OWN

    def _is_slow(self, name: str) -> bool:
        last = name.rpartition(".")[2]
        if last in self.conventions.slow_marks:
            return True
        if name == MARK + last:
            return reasons.is_slow_name(last) or reasons.describes_slow_tests(
                self.conventions.descriptions.get(last, "")
            )
        return reasons.is_slow_name(last) and "slow" in last.lower()  # a decorator like torch's slowTest

    def _condition(self, home: Source, test: ast.expr | None, text: str | None) -> tuple[bool, bool]:
        """Whether it is a switch for slow tests by name, and whether it or its text may be about anything more."""
        operators = (node for node in ast.walk(test) if isinstance(node, ast.BoolOp)) if test else ()
        parts = [part for operator in operators for part in operator.values]
        switch, *joined = (((p and self.resolver.switches(home, p)) or "").lower() for p in (test, *parts))
        is_option = re.search("env|slow", switch) and not MACHINE.search(switch) and "dtype" not in switch
        plain = is_option and all("slow" in part for part in joined)
        return "slow" in switch, not (plain and reasons.says_nothing_else(text or ""))

    def _skip_statement(self, statement: ast.AST, scope: Function | ast.Module) -> SuiteMarker | None:
        """Finds a skip that stands directly in a function or a module, on its own or as all that an `if` does."""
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
        about = _about(reason, named_slow=named_slow, doubtful=doubtful or text is None)
        if gate and about is About.OTHER:
            return None
        is_opening = isinstance(scope, ast.Module) or (gate or statement) in scope.body[: 1 + bool(_docstring(scope))]
        if about is About.TIME and not is_opening:
            about = About.MIXED
        # A test's own `if` on its parameters is seen at work in each case.
        unclear = gate and doubtful and (isinstance(scope, ast.Module) or MACHINE.search(self.source.code(gate.test)))
        return SuiteMarker(
            node=node,
            form="module" if isinstance(scope, ast.Module) else "body",
            scope=scope,
            name=name,
            reason=reason,
            about=about,
            always=not gate and not branch_of(self.source, node),
            in_test=isinstance(scope, ast.Module) or self.conventions.is_test(self.source, scope),
            review=about is not About.TIME and text is not None and reasons.may_be_time(reason),
            obstacle=_UNCLEAR if unclear else RUNS_CODE if gate and runs_code(gate.test) else "",
        )


def with_context(source: Source, found: SuiteMarker) -> SuiteMarker:
    """Adds any trouble that a docstring admits. A marker on a class or a file answers for all its tests.

    A guard, or a skip that gives no clear reason, may also have its cause in a name or in any comment of its test.
    """
    if found.lift in (None, Lift.FAST_MODE):
        return found
    inner = ast.walk(found.scope) if found.form != "param" else ()
    scopes = (found.scope, *(node for node in inner if isinstance(node, Function) and node.name.startswith("test")))
    docstrings = "\n".join(map(_docstring, scopes))
    trouble = reasons.trouble_in(docstrings)
    if found.review or found.form == "guard":
        trouble = trouble or reasons.fault_in("\n".join([docstrings, *_words_around(source, found)]))
    if not trouble:
        return found
    about = About.MIXED if found.about is About.TIME else found.about
    return replace(found, about=about, reason=reasons.join(found.reason, trouble), review=found.form == "pin")


def _words_around(source: Source, found: SuiteMarker) -> Iterator[str]:
    own = getattr(found.node, "test", found.node)
    yield from (dotted(node).replace("_", " ") for node in ast.walk(own) if isinstance(node, ast.Name))
    if not isinstance(scope := found.scope, ast.Module):
        top = source.comment_lines(first_line(scope)).start
        yield from (line.partition("#")[2] for line in source.lines[top - 1 : scope.end_lineno])


def _docstring(scope: Scope) -> str:
    return ast.get_docstring(scope) or ""


def _about(reason: str, *, named_slow: bool, doubtful: bool) -> About:
    about = reasons.classify(reason, named_slow=named_slow)
    return About.MIXED if about is About.TIME and (doubtful or re.search("(?i)cuda|gpu", reason)) else about
