"""Splits a scan across CI jobs."""

import heapq
from collections.abc import Collection, Mapping, Sequence
from statistics import median

from gradaudit.common.files import digest
from gradaudit.scan.decide import connected
from gradaudit.scan.records import MarkerRow, Shard


def take(
    markers: Sequence[MarkerRow], cases: Collection[str], index: int, count: int, seconds: Mapping[str, float]
) -> tuple[set[str], Shard]:
    """Picks shard `index` of `count`, counted from 1. The same arguments give the same split on any machine.

    A marker's cases stay together, so that a shard can stop at the first that does not fit.
    """
    groups = connected([marker for marker in markers if marker.candidate and not marker.calls])
    units = [sorted({case for marker in group for case in marker.covers if case in cases}) for group in groups]
    units += [[case] for case in set(cases).difference(*units)]
    usual = median(seconds.values()) if seconds else 1.0

    def cost(unit: list[str]) -> float:
        """Guesses the seconds. An earlier scan that stopped early at a marker will most likely stop there again."""
        known = [seconds[case] for case in unit if case in seconds]
        return sum(known) if known else usual * len(unit)

    loads = [(0.0, 0, number) for number in range(1, count + 1)]
    shard_of = {}
    for unit in sorted(filter(None, units), key=lambda unit: (-cost(unit), unit)):
        load, size, number = loads[0]
        heapq.heapreplace(loads, (load + cost(unit), size + 1, number))
        shard_of.update(dict.fromkeys(unit, number))
    split = digest(repr(sorted(shard_of.items())).encode())[:8]
    return {case for case, number in shard_of.items() if number == index}, Shard(split, index, count)
