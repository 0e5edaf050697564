"""What `gradaudit fuzz` draws for each family of ops: any arguments that the documentation allows."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from gradaudit import Make


def drawn(name: str, *args: object, **kwargs: object) -> Callable[[Make], Any]:
    """Names a strategy of this package. It is imported when used, so a scan needs no Hypothesis."""
    return lambda make: resolve_name(f"{__name__}.{name}")(make, *args, **kwargs)
