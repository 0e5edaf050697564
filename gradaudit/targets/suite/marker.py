"""A suite's marker as it stands in a file, and the scopes around it."""

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from gradaudit.source.parsed import Function, Node, Source, dotted, keyword, last_name
from gradaudit.source.reasons import About
from gradaudit.targets.records import Lift, lift_of

Scope = Function | ast.ClassDef | ast.Module

PIN = "fast_mode"  # as a slow mark, it says that a pin needs no comment to be about time
MARK = "pytest.mark."
CONDITIONAL_SKIPS = ("pytest.mark.skipif", "unittest.skipIf", "unittest.skipUnless")
_LISTS = ("marks", "decorators")  # of `pytest.param`, and of torch's `subtest`
# We measure on the machine and the devices that are here, which may not be those that a condition is there for.
MACHINE = re.compile(
    r"cuda|gpu|device|backend|platform|version|available|\bmps\b|xpu|rocm|\bha[sv]e?_|os\.name|windows|linux|darwin|macos",
    re.IGNORECASE,
)
# Calls that only look something up.
_ASKS = re.compile(
    r"len|int|bool|str|any|all|min|max|abs|sum|prod|type|get|getenv|getoption|getattr|hasattr|is\w+|\w+swith"
    r"|numel|n?dim|size|lower|upper|strip|split|keys|values|\w*(?:slow|enabled)\w*"
)
RUNS_CODE = "its condition runs code, which would go with it"


@dataclass(frozen=True, kw_only=True)
class SuiteMarker:
    """A marker before it is known which tests it holds."""

    node: Node
    form: Literal["decorator", "pytestmark", "param", "module", "body", "guard", "pin"]
    scope: Scope  # what it sits on or in
    name: str  # what it resolves to, such as `pytest.mark.slow`; for a helper's default, the parameter
    reason: str
    about: About
    always: bool = False  # a skip that no option or environment turns off
    in_test: bool = True  # false in a helper, a fixture or a constant, which many tests may share
    review: bool = False
    is_default: bool = False  # a pin that each call of its function can override
    deselected: bool = False  # a mark by which CI leaves tests out
    inert: str = ""
    obstacle: str = ""

    @property
    def is_mark(self) -> bool:
        return self.name.startswith(MARK)

    @property
    def has_condition(self) -> bool:
        return self.name in CONDITIONAL_SKIPS

    @property
    def skips(self) -> bool:
        return self.form not in ("guard", "pin")

    @property
    def is_gated(self) -> bool:
        """Whether only a run of a test shows if it acts."""
        return not self.skips or (self.form == "body" and isinstance(self.node, ast.If))

    @property
    def surely_holds(self) -> bool:
        """Whether its tests are known to be held back without a run."""
        return self.always or (self.lift is not None and not self.is_gated)

    @property
    def lift(self) -> Lift | None:
        """Gives the level at which a scan lifts it, if any."""
        liftable = (self.about is About.TIME or self.review) and not self.inert and (self.in_test or not self.skips)
        return lift_of(self.about, pin=self.form == "pin") if liftable else None


class Use(NamedTuple):
    """A piece of the project's code."""

    path: Path
    source: Source
    node: Node


@dataclass(frozen=True)
class Conventions:
    """What the suite's configuration says."""

    descriptions: Mapping[str, str]  # of its registered marks
    slow_marks: tuple[str, ...]
    test_names: Callable[[str], bool]
    deselected: Mapping[str, str]  # by mark, where the project leaves its tests out
    switched: Callable[[str], bool]  # whether this command line, a conftest or a plugin's option may go by a mark

    def is_test(self, source: Source, function: Function | None) -> bool:
        if function is None or is_fixture(function):
            return False
        return self.test_names(function.name) and not function_of(source, function)


def scope_of(source: Source, node: ast.AST) -> Scope:
    return next(parent for parent in source.ancestors(node) if isinstance(parent, Scope))


def function_of(source: Source, node: ast.AST) -> Function | None:
    """Finds the outermost function around a node."""
    return next((p for p in reversed(list(source.ancestors(node))) if isinstance(p, Function)), None)


def is_fixture(scope: Scope | None) -> bool:
    return any("fixture" in dotted(decorator) for decorator in getattr(scope, "decorator_list", ()))


def draws_examples(function: Function) -> bool:
    """Whether it is a Hypothesis test."""
    return any(last_name(decorator) == "given" for decorator in function.decorator_list)


def is_condition(value: ast.expr) -> bool:
    return isinstance(value, ast.BoolOp | ast.Compare | ast.UnaryOp)


def runs_code(condition: ast.expr) -> bool:
    parts = list(ast.walk(condition))
    called = (last_name(part) for part in parts if isinstance(part, ast.Call))
    return any(isinstance(part, ast.NamedExpr) for part in parts) or not all(map(_ASKS.fullmatch, called))


def is_local(function: Function | None, value: ast.expr) -> bool:
    """Whether the value depends on a parameter or a variable of the function."""
    inner = list(ast.walk(function)) if function else []
    bound = {node.arg for node in inner if isinstance(node, ast.arg)}
    bound |= {node.id for node in inner if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return any(isinstance(node, ast.Name) and node.id in bound for node in ast.walk(value))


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
