"""Finds the line of the user's code that stands behind a call."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

_HERE = Path(__file__).parent
_PASSED_OVER = (Path(torch.__file__).parent, _HERE, _HERE.with_name("torch_private.py"))
_FRAME = re.compile(r'File "(.*)", line (\d+)')


def calling_line() -> str | None:
    frames = traceback.walk_stack(inspect.currentframe())
    return _innermost((frame.f_code.co_filename, line) for frame, line in frames)


def line_in(stack: list[str]) -> str | None:
    """Reads formatted frames, the outermost first."""
    return _innermost((found[1], int(found[2])) for frame in reversed(stack) if (found := _FRAME.search(frame)))


def line_of(function: Callable[..., Any]) -> str | None:
    code = getattr(function, "__code__", None)
    if code is None:
        return None
    try:
        source, first = inspect.getsourcelines(code)
    except OSError:
        source, first = [], code.co_firstlineno
    decorators = next((number for number, text in enumerate(source) if text.lstrip().startswith("def ")), 0)
    return f"{code.co_filename}:{first + decorators}"


def _innermost(frames: Iterable[tuple[str, int]]) -> str | None:
    """Gives none where the checker itself made the call."""
    for file, line in frames:
        if not any(map(Path(file).is_relative_to, _PASSED_OVER)):
            return None if Path(file).is_relative_to(_HERE.parent) else f"{file}:{line}"
    return None
