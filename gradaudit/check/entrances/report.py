"""What a passed `check_grads` returns."""

import math
from dataclasses import dataclass

from gradaudit.check.errors import Mode, describe
from gradaudit.check.methods.engine import Method


@dataclass(frozen=True)
class Derivative:
    """One nesting of modes that was checked."""

    modes: tuple[Mode, ...]  # in the order applied
    method: Method  # the costliest one that was needed
    calls: int  # of the function and its derivative
    atol: float  # infinite where single entries were not judged
    rtol: float
    widened: bool = False  # checked in float64, and then compared with that in the given dtypes
    resolution: float | None = None  # the least error of scale that would have shown in the given dtypes

    @property
    def strictness(self) -> str:
        """Says in words what the check would have caught."""
        if self.method == "empty":
            return "nothing to compare"
        tolerances = f"to atol {self.atol:g}, rtol {self.rtol:g}"
        if self.method == "sums":
            text = "sums, not single entries"
        elif self.method == "reference":
            text = f"products {tolerances}"
        else:
            text = f"each entry {tolerances}"
        if self.resolution is not None and math.isfinite(self.resolution):
            text += f"; scale to {100 * self.resolution:.2g}%"
            if self.widened:
                text += " in the given dtypes"
        return text


@dataclass(frozen=True)
class Report:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    derivatives: tuple[Derivative, ...]
    seed: int
    unchecked: tuple[str, ...] = ()  # the other tensors that require grad and feed the outputs
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [f"Checked {', '.join(self.outputs)} with respect to {', '.join(self.inputs)} (seed {self.seed})"]
        for each in self.derivatives:
            how = f"{each.method}, {each.calls} calls" + (", against float64" if each.widened else "")
            lines.append(f"  {describe(each.modes)}: {how}\n    {each.strictness}")
        lines += [f"  Not checked, though it requires grad and feeds the outputs: {name}" for name in self.unchecked]
        return "\n".join(lines + [f"  {note}" for note in self.notes])
