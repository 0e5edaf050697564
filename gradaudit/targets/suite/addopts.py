"""Adds options to `addopts` in a file of pytest's configuration."""

import re
import shlex
from collections.abc import Sequence
from configparser import ConfigParser, Error

import msgspec

from gradaudit.source.patch import Change


def with_options(name: str, data: bytes, options: Sequence[str]) -> bytes:
    """Changes only the bytes that it must. Raises SyntaxError unless the file then gives these and all the old ones."""
    text = data.decode("utf-8", "surrogateescape")
    newline = "\r\n" if "\r\n" in text else "\n"
    section = _section(name, text)
    header = re.search(rf"(?m)^\ufeff?\[{re.escape(section)}\][^\n]*\n?", text)
    setting = _setting(name, section, options, newline)
    if not header:
        gap = "" if not text else newline if text.endswith("\n") else 2 * newline
        text = f"{text}{gap}[{section}]{newline}{setting}"
    elif found := re.compile(r"(?:(?!\[).*\n)*?addopts[ \t]*[=:]").match(text, header.end()):
        text = text[: found.end()] + _extended(name, text[found.end() :], options, newline)
    else:
        start = text[: header.end()] if header.group().endswith("\n") else text + newline
        text = f"{start}{setting}{text[header.end() :]}"
    new = text.encode("utf-8", "surrogateescape")
    try:
        if _options(name, new) == [*options, *_options(name, data)]:
            return new
    except (ValueError, Error, msgspec.DecodeError) as error:
        raise SyntaxError(name) from error
    raise SyntaxError(name)


def added_options(name: str, change: Change) -> list[str]:
    new = _options(name, change.new)
    return new[: len(new) - len(_options(name, change.old))]


def _section(name: str, text: str) -> str:
    if name.endswith("pyproject.toml"):
        return "tool.pytest" if re.search(r"(?m)^\[tool\.pytest\]", text) else "tool.pytest.ini_options"
    return "tool:pytest" if name.endswith(".cfg") else "pytest"


def _setting(name: str, section: str, options: Sequence[str], newline: str) -> str:
    """Writes a new `addopts` line. Only in TOML is it a list, and there a single ini option is a string."""
    if not name.endswith(".toml"):
        empty = ""
    elif len(options) > 1:
        empty = f" [{newline}]"
    elif "ini_" in section:
        return f'addopts = "{options[0]}"{newline}'
    else:
        empty = " []"
    return f"addopts ={_extended(name, empty, options, newline).replace(', ]', ']')}{newline}"


def _extended(name: str, value: str, options: Sequence[str], newline: str) -> str:
    """Puts the options first in the text that follows `addopts =`."""
    if not name.endswith(".toml"):
        return f" {f'{newline}    '.join(options)}{value}"
    if lines := re.match(r"(\s*\[[^\n\"']*\n)([ \t]*)", value):
        added = "".join(f'{lines[2] or "    "}"{option}",{newline}' for option in options)
        return f"{lines[1]}{added}{value[lines.end(1) :]}"
    if opening := re.match(r"\s*\[", value):
        return opening.group() + "".join(f'"{option}", ' for option in options) + value[opening.end() :]
    if len(options) > 1 and (line := re.match(r'\s*"(?!"")((?:[^"\\]|\\.)*)"', value)):
        return (
            " " + newline.join(['"""', *(f"    {each}" for each in (*options, line[1])), '"""']) + value[line.end() :]
        )
    return re.sub(r"""^\s*("{3}|'{3}|"|')""", lambda quote: f"{quote.group()}{' '.join(options)} ", value)


def _options(name: str, data: bytes) -> list[str]:
    section = _section(name, text := data.decode("utf-8-sig", "replace"))
    if name.endswith(".toml"):
        table = msgspec.toml.decode(text)
        for key in section.split("."):
            table = table.get(key, {})
        value = table.get("addopts", "")
    else:
        (parser := ConfigParser(interpolation=None)).read_string(text)
        value = parser.get(section, "addopts", fallback="")
    return value if isinstance(value, list) else shlex.split(value)
