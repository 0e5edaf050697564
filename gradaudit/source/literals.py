"""Writes users' text into generated code, where it stays text."""

from keyword import iskeyword


def string(text: str) -> str:
    """Writes a string literal in double quotes, on one line and in ASCII."""
    return '"' + text.encode("unicode_escape").decode().replace('"', r"\x22") + '"'


def is_name(text: str) -> bool:
    """Whether it can stand in code as it is."""
    return text.isidentifier() and text.isascii() and not iskeyword(text)
