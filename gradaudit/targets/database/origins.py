"""Records where each op and marker is constructed, so that an object can be traced to its source."""

import ast
import sys
from collections import defaultdict
from functools import cache, wraps
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from gradaudit.source.parsed import Source, dotted, span


class Origin(NamedTuple):
    value: Any  # held, so that its id is never reused
    code: CodeType
    instruction: int

    @property
    def path(self) -> Path:
        return _resolved(self.code.co_filename)

    @property
    def line(self) -> int:
        """Looks the line up. A frame's `f_lineno` reads its code from the start, which is quadratic in a long list."""
        return _lines(id(self.code))[self.instruction // 2]

    def call(self, source: Source) -> ast.Call | None:
        """Finds the call that made the object, if it can be told from the others on its line."""
        calls = source.calls_by_line.get(self.line, [])
        if sys.version_info >= (3, 11):
            _, end_line, _, end_column = _positions(id(self.code))[self.instruction // 2]
            calls = [call for call in calls if span(call)[2:] == (end_line, end_column)]
        else:
            calls = [call for call in calls if dotted(call).endswith(type(self.value).__name__)]
            # With no columns to go by: if all of them ran, they did so in the order in which they end.
            ran = _instructions(len(origins))[id(self.code), self.line, type(self.value)]
            if len(ran) == len(calls):
                return sorted(calls, key=lambda call: span(call)[2:])[sorted(ran).index(self.instruction)]
        return calls[0] if len(calls) == 1 else None


origins: dict[int, Origin] = {}
_codes: dict[int, CodeType] = {}


def watch(cls: type[Any]) -> None:
    construct = cls.__init__

    @wraps(construct)
    def record(self: object, *args: object, **kwargs: object) -> None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is self:
            frame = frame.f_back  # a subclass's constructor
        _codes[id(frame.f_code)] = frame.f_code
        origins[id(self)] = Origin(self, frame.f_code, frame.f_lasti)
        construct(self, *args, **kwargs)

    cls.__init__ = record


@cache
def _resolved(filename: str) -> Path:
    return Path(filename).resolve()


@cache
def _positions(code: int) -> list[tuple[int | None, ...]]:
    """Lists the place of each instruction. Keyed by id, because hashing a code object reads all of it."""
    return list(_codes[code].co_positions())


@cache
def _lines(code: int) -> list[int]:
    """Lists the line of each instruction."""
    return [line or 0 for start, end, line in _codes[code].co_lines() for _ in range(start, end, 2)]


@cache
def _instructions(_known: int) -> dict[tuple[int, int, type], set[int]]:
    """Finds the instructions that ran, by code, line and what they made; again once more origins are `_known`."""
    found = defaultdict(set)
    for origin in origins.values():
        found[id(origin.code), origin.line, type(origin.value)].add(origin.instruction)
    return found
