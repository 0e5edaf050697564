"""The judges that blame a derivative only where finite differences can be trusted."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit.check.differences.ladder import Direction
from gradaudit.check.differences.problem import OutOfCalls, Problem
from gradaudit.check.errors import with_advice
from gradaudit.check.judges.judge import Judge, mismatch
from gradaudit.check.judges.opinion import Conviction, SecondOpinion

MOST_CALLS = 400  # of the function and its derivative, for a call that asked for fast mode


class Doubt(NamedTuple):
    """An entry that is neither acquitted nor convicted."""

    column: int
    row: int
    at_kink: bool


class Unsettled(Exception):
    """Ends a check in fast mode that cannot be made strict. Its argument says why."""


class _DoubtingJudge(Judge):
    patience: int  # doubts, after which the hunt for a plainly wrong entry is given up

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._doubts: list[Doubt] = []

    @abstractmethod
    def _refusal(self, doubt: Doubt) -> Exception: ...

    def _conviction(self, opinion: SecondOpinion, among: Tensor) -> Conviction | None:
        return opinion.conviction(among)

    def rule(self, column: int, rows: Tensor, analytic: Tensor, numeric: Tensor) -> None:
        opinion = self._opinion_on(column, rows, analytic)
        doubtful = ~opinion.acquitted()
        if not doubtful.any():
            return
        if column not in self.unmoved_columns() and (found := self._conviction(opinion, doubtful)):
            raise mismatch(self.problem, column, int(rows[found.entry]), float(analytic[found.entry]), found.numeric)
        first = int(doubtful.nonzero()[0])
        self._doubts.append(Doubt(column, int(rows[first]), at_kink=opinion.kink(first) is not None))
        if len(self._doubts) >= self.patience:
            self.conclude()

    def conclude(self) -> None:
        if self._doubts:
            raise self._refusal(self._doubts[0])


class FastModeJudge(_DoubtingJudge):
    """For a `gradcheck` that asked for fast mode: as strict as it can be in a few hundred calls."""

    accepts_kinks = True
    patience = 1

    @property
    def spare_calls(self) -> float:
        return MOST_CALLS - self.problem.calls

    def admit(self, calls: int, entries: int) -> None:
        if calls > self.spare_calls:
            raise OutOfCalls
        super().admit(calls, entries)

    def rule(self, column: int, rows: Tensor, analytic: Tensor, numeric: Tensor) -> None:
        """Finishes a ruling past the limit: a wrong entry must not get off for want of the calls to prove it."""
        if self.spare_calls < 0:
            raise OutOfCalls
        with self.problem.allowing(math.inf):
            super().rule(column, rows, analytic, numeric)

    def _conviction(self, opinion: SecondOpinion, among: Tensor) -> Conviction | None:
        """Needs little margin, since full mode would fail these entries in any case."""
        return opinion.plain_conviction(among) or opinion.conviction(among)

    def _refusal(self, doubt: Doubt) -> Exception:
        what = "a kink" if doubt.at_kink else "a jump, a tie or noise"
        return Unsettled(f"it meets {what} in {self.problem.columns.place(doubt.column)}")


class CarefulJudge(_DoubtingJudge):
    """For `check_grads`: says that a point is inconclusive, rather than pass or fail it by a poor difference."""

    accepts_kinks = False
    patience = 12

    def __init__(self, problem: Problem, max_calls: float, give_up_early: Callable[[], None] = lambda: None) -> None:
        super().__init__(problem)
        self._max_calls, self._give_up_early = max_calls, give_up_early

    def probe_failed(self) -> None:
        self._give_up_early()

    @property
    def spare_calls(self) -> float:
        return self._max_calls

    def admit(self, calls: int, entries: int) -> None:
        seconds, in_time = self.problem.forecast(calls)
        if calls > self._max_calls or not in_time:
            self.conclude()
            limit = "max_calls" if calls > self._max_calls else "time_limit"
            doubt = self.options.inconclusive(self._news(calls, entries, seconds))
            raise with_advice(doubt, f"Raise {limit}, or use smaller inputs.")
        super().admit(calls, entries)

    def unmoved_columns(self) -> Sequence[int]:
        return list(self._wide_steps)

    def step_for(self, column: int) -> float:
        return self._wide_steps.get(column, self.options.eps)

    def numeric(self, direction: Tensor, step: float, span: range) -> Tensor:
        """Gives NaN where the two one-sided slopes disagree."""
        slope, bend = self.problem.measure(direction, step, span)
        return slope.masked_fill_(bend.abs() > self.options.tolerance(slope), torch.nan)

    def second_opinion(self, along: Direction, step: float, rows: Tensor, analytic: Tensor) -> SecondOpinion:
        return SecondOpinion(self.problem, along, step, rows, analytic, widen=True)

    @cached_property
    def _wide_steps(self) -> dict[int, float]:
        """Gives a step for each input so large that rounding would swallow eps."""
        precision = self.options.precision
        least = self.problem.position.abs() * (precision.unit / precision.rtol / 4)
        (lost,) = (least > self.options.eps).nonzero().T
        return dict(zip(lost.tolist(), least[lost].log2().ceil().exp2().tolist(), strict=True))

    def _equal(self, analytic: Tensor, numeric: Tensor) -> bool:
        return False

    def _refusal(self, doubt: Doubt) -> Exception:
        problem = self.problem
        return self.options.inconclusive(
            "Finite differences cannot be trusted here: a kink, a tie, the edge of a domain, or rounding. "
            "Check at another point.\n"
            f"  output:     {problem.rows.place(doubt.row)}\n"
            f"  input:      {problem.columns.place(doubt.column)}, which is {float(problem.position[doubt.column]):.9g}"
        )
