"""Judges each case of two runs. A change counts only if it is both significant and large enough."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, count
from math import comb
from statistics import median

from gradaudit.bench.records import Bench, Row
from gradaudit.common.records import Outcome, TextEnum


class Verdict(TextEnum):
    """What became of a case. The table lists them in this order."""

    BROKEN = "broken"
    SLOWER = "slower"
    UNSURE = "unsure"
    FASTER = "faster"
    ADDED = "added"
    REMOVED = "removed"
    UNCHANGED = "unchanged"

    @property
    def regression(self) -> bool:
        return self in (Verdict.BROKEN, Verdict.SLOWER)


@dataclass(frozen=True)
class Comparison:
    before: Row | None
    after: Row | None
    verdict: Verdict
    note: str = ""
    ratio: float | None = None
    p: float | None = None

    @property
    def case(self) -> Row:
        row = self.after or self.before
        assert row
        return row


def judge(before: Bench, after: Bench, min_change: float) -> list[Comparison]:
    """Compares each case that was timed in either run."""
    old, new = ({row.key: row for row in bench.cases} for bench in (before, after))
    # Another Python runs the yardstick at another speed, on the same machine.
    same_yardstick = len({e.python for bench in (before, after) for e in bench.environments.values()}) == 1
    pairs = ((old.get(key), new.get(key)) for key in new | old)
    level = alpha(shared_cases(before, after))
    changes = [
        _judge(*pair, min_change, level, same_yardstick) for pair in pairs if any(row and row.timed for row in pair)
    ]
    moved = other_machines(before, after)
    for index, change in enumerate(changes):
        if change.case.device in moved and (change.verdict.regression or change.verdict is Verdict.FASTER):
            changes[index] = replace(change, verdict=Verdict.UNSURE, note=f"{change.verdict}, but on another machine")
    return sorted(changes, key=lambda change: list(Verdict).index(change.verdict))


def other_machines(before: Bench, after: Bench) -> list[str]:
    """Names the devices whose hardware or system differs between the runs."""
    pairs = ((device, old, after.environments.get(device)) for device, old in before.environments.items())
    return [device for device, old, new in pairs if new and (old.hardware, old.system) != (new.hardware, new.system)]


def alpha(cases: int) -> float:
    """Gives the p that one case must reach. Among many cases, some would reach 0.01 by chance."""
    return min(0.01, 0.05 / max(1, cases))


def enough_processes(cases: int) -> int:
    """Counts the fewest processes, on both sides, with which a change can be significant."""
    return next(n for n in count(1) if 1 / comb(2 * n, n) <= alpha(cases))


def can_tell(before: Row, after: Row, level: float) -> bool:
    """Whether samples that do not overlap at all would be significant."""
    return 1 / comb(len(before.seconds) + len(after.seconds), len(before.seconds)) <= level


def shared_cases(before: Bench, after: Bench) -> int:
    return len({row.key for row in before.cases if row.timed} & {row.key for row in after.cases if row.timed})


def _judge(before: Row | None, after: Row | None, min_change: float, level: float, same_yardstick: bool) -> Comparison:
    if before is None or not before.timed:
        return Comparison(before, after, Verdict.ADDED)
    if after is None or after.outcome is Outcome.SKIPPED:
        return Comparison(before, after, Verdict.REMOVED, after.message if after else "")
    if after.outcome in (Outcome.NOT_RUN, Outcome.PASS) and not after.timed:
        return Comparison(before, after, Verdict.UNSURE, "the run was interrupted")
    if not after.timed:
        return Comparison(before, after, Verdict.BROKEN, after.message)
    if before.inputs != after.inputs:
        return Comparison(before, after, Verdict.UNSURE, "the inputs differ")

    ratio, limit, machine = after.median / before.median, 1 + min_change, 1.0
    if same_yardstick and before.yardstick and after.yardstick and after.device == "cpu":
        machine = median(after.yardstick) / median(before.yardstick)
    verdict, sign = (Verdict.SLOWER, 1) if ratio > 1 else (Verdict.FASTER, -1)
    p = p_value(before.seconds, after.seconds) if ratio > 1 else p_value(after.seconds, before.seconds)
    note = f"kernel {before.kernel} is now {after.kernel}" if before.kernel != after.kernel else ""
    if ratio < limit <= min(ratio, 1) / machine:
        verdict, note = Verdict.UNSURE, "the machine itself was faster, which may hide a slowdown"
    elif ratio**sign < limit:
        verdict = Verdict.UNCHANGED
    elif p > level or (min(after.seconds) / min(before.seconds)) ** sign < limit:
        verdict, note = Verdict.UNSURE, "too noisy" if can_tell(before, after, level) else "too few processes"
    elif (ratio / machine) ** sign < limit:
        verdict, note = Verdict.UNSURE, f"the machine itself was {verdict} too"
    return Comparison(before, after, verdict, note, ratio, p)


def p_value(fast: Sequence[float], slow: Sequence[float]) -> float:
    """Does the exact one-sided Mann-Whitney test. A tie counts against a difference."""
    out_of_order = sum(a >= b for a in fast for b in slow)
    return _orders_up_to(len(fast), len(slow))[out_of_order] / comb(len(fast) + len(slow), len(fast))


@cache
def _orders_up_to(m: int, n: int) -> list[int]:
    """Counts, for each u, the interleavings of m and n values with at most u pairs out of order.

    Those with exactly u are the coefficients of the product of (1 - q^(n+i)) / (1 - q^i) over i = 1..m.
    """
    counts = [1] + [0] * (m * n)
    for i in range(1, m + 1):
        for u in range(m * n, n + i - 1, -1):
            counts[u] -= counts[u - n - i]
        for u in range(i, m * n + 1):
            counts[u] += counts[u - i]
    return list(accumulate(counts))
