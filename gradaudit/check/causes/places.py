"""Finds the line of the user's code that stands behind a call."""

import inspect
import os
import re
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

_HERE = Path(__file__).parent
_CHECKER = f"{_HERE.parent}{os.sep}"
_PASSED_OVER = (f"{Path(torch.__file__).parent}{os.sep}", f"{_HERE}{os.sep}", f"{_CHECKER}function_calls.py")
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
        if not file.startswith(_PASSED_OVER):
            return None if file.startswith(_CHECKER) else f"{file}:{line}"
    return None
