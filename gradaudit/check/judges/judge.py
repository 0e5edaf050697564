"""torch's rule for an entry, and what every judge does about one that breaks it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from gradaudit.check.differences.ladder import Direction
from gradaudit.check.differences.layout import Layout
from gradaudit.check.differences.options import DOUBLE
from gradaudit.check.differences.problem import Problem
from gradaudit.check.errors import Explanation, GradientMismatch, Topic, Witness, with_causes
from gradaudit.check.judges.opinion import SecondOpinion
from gradaudit.check.notices import LONG


class Judge(ABC):
    """Rules on one Jacobian."""

    accepts_kinks: bool  # whether a central difference may vouch for an entry at a kink, as it does in full mode

    def __init__(self, problem: Problem) -> None:
        self.problem, self.options = problem, problem.options

    @abstractmethod
    def rule(self, column: int, rows: Tensor, analytic: Tensor, numeric: Tensor) -> None:
        """Raises, or takes note, if one of these disputed entries cannot be shown to be right."""

    @abstractmethod
    def conclude(self) -> None:
        """Raises if any entry could not be judged."""

    @property
    def spare_calls(self) -> float:
        """Counts the calls that a comparison of entries may still take."""
        return math.inf

    def admit(self, calls: int, entries: int) -> None:
        """Raises if comparing so many entries one by one costs too much, and says so if it will take long."""
        seconds, _ = self.problem.forecast(calls)
        if seconds > LONG:
            self.conclude()
            self.options.stopwatch.announce(self._news(calls, entries, seconds))

    def probe_failed(self) -> None:  # noqa: B027
        """May raise, before more is spent, if the function is such that differences cannot settle it."""

    def unmoved_columns(self) -> Sequence[int]:
        """Lists the columns that a probe's step does not move, and that need a comparison of their own."""
        return ()

    def step_for(self, column: int) -> float:
        return self.options.eps

    def numeric(self, direction: Tensor, step: float, span: range) -> Tensor:
        """Gives the numeric side of the rule."""
        return self.problem.difference(direction, step, span)

    def second_opinion(self, along: Direction, step: float, rows: Tensor, analytic: Tensor) -> SecondOpinion:
        # A short format's step is the user's choice: any wider one leaves most domains.
        return SecondOpinion(self.problem, along, step, rows, analytic, widen=self.options.precision is DOUBLE)

    def disputes(self, columns: Sequence[int], rows: Tensor, analytic: Tensor, numeric: Tensor) -> Tensor | None:
        """Gives how urgent each entry is, and -1 where it keeps the rule; None if all do.

        The first two dimensions are columns and rows. A third may step along the diagonal.
        """
        options, problem = self.options, self.problem
        gap = (analytic - numeric).abs_()
        if gap.max().item() <= 0.7 * options.atol:  # leaves room for both parts of a complex entry
            return None
        # torch takes the modulus over a complex input in reverse mode, and a complex output in forward mode.
        if options.modes[-1] == "fwd":
            joint_gap, size = (_modulus(t, 1, rows, problem.rows) for t in (gap, numeric.abs()))
        else:
            joint_gap, size = (_modulus(t, 0, list(columns), problem.columns) for t in (gap, numeric.abs()))
        kept = ((joint_gap <= options.tolerance(size)) & size.isfinite()) | self._equal(analytic, numeric)
        # Plain mismatches come first: they can convict, and they make the better witness.
        return None if kept.all() else gap.nan_to_num_(0, posinf=0).masked_fill_(kept, -1)

    def compare(self, columns: Sequence[int], rows: Tensor, analytic: Tensor, numeric: Tensor) -> None:
        """Rules on each column in which an entry breaks the rule. Both hold whole complex elements."""
        urgency = self.disputes(columns, rows, analytic, numeric)
        if urgency is None:
            return
        worst, order = urgency.amax(1).sort(descending=True)
        for i in order[worst >= 0].tolist():
            found = (urgency[i] >= 0).nonzero()[:, 0]
            found = found[urgency[i, found].argsort(descending=True)]
            self.rule(columns[i], rows[found], analytic[i, found], numeric[i, found])

    def _opinion_on(self, column: int, rows: Tensor, analytic: Tensor) -> SecondOpinion:
        along = Direction(self.problem.columns.unit(column), range(column, column + 1))
        return self.second_opinion(along, self.step_for(column), rows, analytic)

    def _equal(self, analytic: Tensor, numeric: Tensor) -> Tensor | bool:
        return analytic == numeric  # for torch, equal infinities are close

    def _news(self, calls: int, entries: int, seconds: float) -> str:
        return (
            f"Probing could not settle the check, and comparing {entries:,} entries "
            f"one by one takes {calls:,} calls, about {seconds:,.1f} s."
        )


def mismatch(
    problem: Problem, column: int, row: int, analytic: float, numeric: float, kink: tuple[float, float] | None = None
) -> GradientMismatch:
    options = problem.options
    witness = Witness(problem.columns.place(column), problem.rows.place(row), analytic, numeric)
    lines = describe_entry(witness, "numeric")
    lines[-1] += f"  (atol {options.atol:g}, rtol {options.rtol:g})"
    if options.modes[-1] == "rev" and not problem.point.outputs[problem.rows.owner(row)].requires_grad:
        lines.append("  This output moves with the input but does not require grad. Was it detached?")
    error = options.mismatch("\n".join(lines), witness)
    if kink is None:
        return error
    slopes = f"slopes of {kink[0]:.4g} and {kink[1]:.4g}"
    return with_causes(error, Explanation(Topic.KINK, f"The function has a kink here, with {slopes} on its two sides."))


def describe_entry(witness: Witness, trusted: str) -> list[str]:
    return [
        f"Jacobian mismatch for {witness.output.name} with respect to {witness.input.name}.",
        f"  output:     {witness.output}",
        f"  input:      {witness.input}",
        f"  analytic:   {witness.analytic:.9g}",
        f"  {trusted + ':':<12}{witness.numeric:.9g}",
    ]


def _modulus(sizes: Tensor, dim: int, coordinates: Tensor | list[int], layout: Layout) -> Tensor:
    """Gives both coordinates of each complex element the modulus of the two."""
    if 2 not in layout.widths:
        return sizes
    (real,) = layout.opens_pair[coordinates].nonzero().T
    both = torch.hypot(sizes.index_select(dim, real), sizes.index_select(dim, real + 1))
    return sizes.index_copy(dim, real, both).index_copy_(dim, real + 1, both)
