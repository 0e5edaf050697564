"""The command line for a helper process."""

import sys
from collections.abc import Callable
from pathlib import Path


def python_command(function: Callable[[str], object], argument: str = "") -> list[str]:
    """Builds a command that calls the function with our import path.

    `-m` would add the user's folder, which may be torch's source.
    """
    module = function.__module__
    code = f"import sys; a = sys.argv.pop(1); sys.path[:] = sys.argv[1:]; del sys.argv[1:]; import {module}"
    path = dict.fromkeys([*filter(None, sys.path), str(Path(__file__).parents[2])])
    return [sys.executable, "-c", f"{code}; {module}.{function.__name__}(a)", argument, *path]
