"""`[tool.gradaudit]` in the nearest pyproject.toml: any option, under its name without the dashes.

`[tool.gradaudit.fuzz]` and the like hold for one command, and win.
"""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import msgspec
import typer

from gradaudit.common.errors import InputError, unknown

_COMMAND_LINE_ONLY = ("apply", "files", "help")


def defaults(context: typer.Context) -> dict[str, dict[str, Any]]:
    """Reads, by command, the values that the file gives its parameters."""
    cwd = Path.cwd()
    file = next((p / "pyproject.toml" for p in (cwd, *cwd.parents) if (p / "pyproject.toml").is_file()), None)
    if file is None:
        return {}
    try:
        table = msgspec.toml.decode(file.read_text("utf-8-sig")).get("tool", {}).get("gradaudit", {})
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise InputError(f"Cannot read {file}: {error}") from error
    commands = context.command.commands  # type: ignore[attr-defined]
    parameters = {
        name: {p.opts[0].lstrip("-").lower(): p for p in command.params if p.name not in _COMMAND_LINE_ONLY}
        for name, command in commands.items()
    }
    shared = {key: value for key, value in table.items() if key not in commands or not isinstance(value, dict)}
    _require_known(f"[tool.gradaudit] of {file}", shared, {key for options in parameters.values() for key in options})
    found = {}
    for name, options in parameters.items():
        own = table[name] if name in table and name not in shared else {}
        _require_known(f"[tool.gradaudit.{name}] of {file}", own, options)
        values = {key: value for key, value in (shared | own).items() if key in options}
        found[name] = {options[key].name: _as_typed(value, options[key]) for key, value in values.items()}
    return found


def _require_known(where: str, keys: Iterable[str], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            raise InputError(f"In {where}: {unknown('option', key, known)}")


def _as_typed(value: object, parameter: Any) -> object:
    """Gives the value as it would stand on the command line."""
    if isinstance(value, dict):  # as `deliberate` is: names, each with its reason
        value = [f"{name}={text if isinstance(text, str) else ''}" for name, text in value.items()]
    words = [str(item) for item in value] if isinstance(value, list) else [str(value)]
    repeatable = parameter.multiple or parameter.nargs < 0
    return words if repeatable else value if isinstance(value, bool) else ",".join(words)
