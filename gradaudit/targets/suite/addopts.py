"""Adds an option to `addopts` in a file of pytest's configuration."""

import re
import shlex
import sys
from configparser import ConfigParser, Error

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def with_option(name: str, data: bytes, option: str) -> bytes:
    """Changes only the bytes that it must. Raises SyntaxError unless the file then gives the option and all others."""
    text = data.decode("utf-8", "surrogateescape")
    newline = "\r\n" if "\r\n" in text else "\n"
    section = _section(name, text)
    header = re.search(rf"(?m)^\ufeff?\[{re.escape(section)}\][^\n]*\n?", text)
    if not header:
        gap = "" if not text else newline if text.endswith("\n") else 2 * newline
        new = f"{text}{gap}[{section}]{newline}{_setting(name, section, option)}{newline}"
    elif found := re.compile(r"(?:(?!\[).*\n)*?addopts[ \t]*[=:]").match(text, header.end()):
        new = text[: found.end()] + _extended(name, text[found.end() :], option, newline)
    else:
        start = text[: header.end()] if header.group().endswith("\n") else text + newline
        new = f"{start}{_setting(name, section, option)}{newline}{text[header.end() :]}"
    try:
        is_right = _options(name, new, section) == [option, *_options(name, text, section)]
    except (ValueError, Error) as error:
        raise SyntaxError(name) from error
    if not is_right:
        raise SyntaxError(name)
    return new.encode("utf-8", "surrogateescape")


def _section(name: str, text: str) -> str:
    if name.endswith("pyproject.toml"):
        return "tool.pytest" if re.search(r"(?m)^\[tool\.pytest\]", text) else "tool.pytest.ini_options"
    return "tool:pytest" if name.endswith(".cfg") else "pytest"


def _setting(name: str, section: str, option: str) -> str:
    if not name.endswith(".toml"):
        return f"addopts = {option}"
    return f'addopts = "{option}"' if section.endswith("ini_options") else f'addopts = ["{option}"]'


def _extended(name: str, value: str, option: str, newline: str) -> str:
    """Puts the option first in the text that follows `addopts =`."""
    if not name.endswith(".toml"):
        return f" {option}{value}"
    if lines := re.match(r"(\s*\[[^\n\"']*\n)([ \t]*)", value):
        return f'{lines[1]}{lines[2]}"{option}",{newline}{value[lines.end(1) :]}'
    if opening := re.match(r"\s*\[", value):
        return f'{opening.group()}"{option}", {value[opening.end() :]}'
    return re.sub(r"""^\s*("{3}|'{3}|"|')""", rf"\g<0>{option} ", value)


def _options(name: str, text: str, section: str) -> list[str]:
    text = text.removeprefix("\ufeff")
    if name.endswith(".toml"):
        table = tomllib.loads(text)
        for key in section.split("."):
            table = table.get(key, {})
        value = table.get("addopts", "")
    else:
        (parser := ConfigParser(interpolation=None)).read_string(text)
        value = parser.get(section, "addopts", fallback="")
    return value if isinstance(value, list) else shlex.split(value)
