"""Counts, lists and lines, as sentences have them."""

from collections.abc import Sequence


def summarize(names: Sequence[str], most: int = 2) -> str:
    """Shortens a list to `a, b and 5 more`."""
    if len(names) <= most + 1:
        return ", ".join(names)
    return f"{', '.join(names[:most])} and {len(names) - most} more"


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """Gives two or three digits: `0.042 s`, `4.2 s`, `420 s`."""
    return f"{seconds:,.0f} s" if seconds >= 10 else f"{seconds:.2g} s" if seconds >= 0.001 else "0 s"
