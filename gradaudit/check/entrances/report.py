"""What a passed `check_grads` returns."""

from dataclasses import dataclass

from gradaudit.check.errors import Mode, describe
from gradaudit.check.methods.engine import Method


@dataclass(frozen=True)
class Derivative:
    """One nesting of modes that was checked."""

    modes: tuple[Mode, ...]  # in the order applied
    method: Method  # the costliest one that was needed
    calls: int  # of the function and its derivative
    atol: float
    rtol: float
    widened: bool  # checked in float64, and then compared with that in the given dtypes


@dataclass(frozen=True)
class Report:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    derivatives: tuple[Derivative, ...]
    seed: int

    def __str__(self) -> str:
        lines = [f"Checked {', '.join(self.outputs)} with respect to {', '.join(self.inputs)} (seed {self.seed})"]
        for d in self.derivatives:
            lines.append(f"  {describe(d.modes)}: {d.method}, {d.calls} calls" + ", against float64" * d.widened)
        return "\n".join(lines)
