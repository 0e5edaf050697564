"""The cells and columns that the tables of `bench` and `compare` share."""

from collections.abc import Callable, Sequence

from gradaudit.bench.records import LARGEST, Row, Setup
from gradaudit.render.table import Unquoted, quote

_AXES: dict[str, Callable[[Setup], str]] = {
    "Device": lambda setup: setup.device,
    "Dtype": lambda setup: setup.dtype,
    "Autocast": lambda setup: setup.autocast,
    "Threads": lambda setup: str(setup.threads),
    "Asked for": lambda setup: setup.asked,
}


class Naming:
    """Names cases by the axes that differ between them. The other axes are said once, in a sentence."""

    def __init__(self, rows: Sequence[Row]) -> None:
        values = {name: set(map(value, rows)) for name, value in _AXES.items()}
        self._varying = [name for name in _AXES if len(values[name]) > 1]
        self._fixed = {name: found.pop() for name, found in values.items() if len(found) == 1}
        self._inputs = {row.setup: row.inputs for row in rows if row.point == LARGEST and row.inputs}
        self.header = ["Op", "Point", *self._varying]

    def __call__(self, case: Setup) -> list[str]:
        point = self._inputs.get(case.setup, case.point)
        return [case.op, point, *(_AXES[name](case) for name in self._varying)]

    def sentence(self, show: Callable[[str], str] = quote) -> str:
        said = [f"{name.lower()} {show(value)}" for name, value in self._fixed.items() if name != "Asked for"]
        return f"In every row: {', '.join(said)}." if said else ""


def duration(seconds: float) -> Unquoted:
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("us", 1e6)
    return Unquoted(f"{three_figures(seconds * scale)} {unit}")


def size(count: int) -> Unquoted:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return Unquoted(f"{three_figures(count / scale)} {unit}")
    return Unquoted(f"{count} B")


def spread(row: Row) -> Unquoted:
    return Unquoted("-" if row.spread is None else f"{row.spread:.0%}")


def three_figures(number: float) -> str:
    return f"{number:,.{2 if number < 9.995 else 1 if number < 99.95 else 0}f}"
