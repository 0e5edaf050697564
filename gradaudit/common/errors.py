"""The error for input that a user can correct."""

from collections.abc import Collection
from difflib import get_close_matches

INTERRUPTED = 130  # the exit status after Ctrl-C
_MOST_CHOICES = 12


class InputError(ValueError):
    """Bad usage or input. The message names the cause and what to do; it needs no traceback."""


def correction(name: object, known: Collection[str]) -> str:
    """Suggests the likeliest corrections of a mistyped name; empty if none is close."""
    close = get_close_matches(str(name), known, n=3)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def unknown(kind: str, name: object, known: Collection[str]) -> InputError:
    """Makes the error for a mistyped name."""
    hint = correction(name, known)
    if not hint and 0 < len(known) <= _MOST_CHOICES:
        hint = f" Choose from {', '.join(known)}."
    return InputError(f"Unknown {kind} {name!r}.{hint}")


def require_known(kind: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise unknown(kind, name, known)
