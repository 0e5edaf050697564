"""Adds up results from several scans of the same code."""

from collections.abc import Iterable
from itertools import combinations, starmap

from msgspec.structs import replace

from gradaudit.common.errors import InputError
from gradaudit.common.files import is_compiled
from gradaudit.common.records import Outcome
from gradaudit.scan.observed import observed
from gradaudit.scan.records import Engine, MarkerRow, Results, Shard
from gradaudit.source.parsed import Span
from gradaudit.targets.records import Lift, Watched

_OTHER_CALLERS = "the scans saw different tests call it; scan the same paths in each"


def mismatch(a: Results, b: Results) -> str:
    """Says why two sets of results are not about the same code; empty if they are."""
    if a.torch != b.torch:
        return f"they come from different torch releases, {a.torch} and {b.torch}"
    shared = a.sources.keys() & b.sources.keys()
    identities = {each.target_kind.identity(each.target) for each in (a, b)} - {None}
    if a.kind != b.kind or not shared or len(identities) > 1:
        return f"they come from different targets, {a.target.label} and {b.target.label}"
    if changed := sorted(path for path in _differing(a, b) if not is_compiled(path)):
        return f"they come from different sources: {changed[0]} differs"
    return ""


def _differing(a: Results, b: Results) -> set[str]:
    return {path for path in a.sources.keys() & b.sources.keys() if a.sources[path] != b.sources[path]}


def merge(files: dict[str, Results]) -> Results:
    """Merges them, and keeps every measurement: deciding takes the worst. The first file gives the policy."""
    named = list(files.items())
    for index, (name, results) in enumerate(named):
        for earlier_name, earlier in named[:index]:
            if why := mismatch(earlier, results):
                raise InputError(f"Cannot merge {earlier_name} and {name}: {why}.")
    parts = list(files.values())
    first = parts[0]
    rebuilt = set().union(*starmap(_differing, combinations(parts, 2)))  # each machine has its own build
    devices = first.target_kind.merged_ci_devices([part.policy.ci_devices for part in parts])
    merged = replace(
        first,
        policy=replace(first.policy, ci_devices=devices),
        sources={path: sha for part in parts for path, sha in part.sources.items() if path not in rebuilt},
        commands=tuple(dict.fromkeys(command for part in parts for command in part.commands)),
        engines=tuple(engine for engine in Engine if any(engine in part.engines for part in parts)),
        complete=all(part.complete for part in parts),
        shards=tuple(sorted({shard for part in parts for shard in part.shards})),
        problems=tuple(dict.fromkeys(problem for part in parts for problem in part.problems)),
        environments={key: value for part in parts for key, value in part.environments.items()},
        markers=merge_markers([marker for part in parts for marker in part.markers]),
        config=first.config if all(part.config for part in parts) else "",
        uncollected=tuple(file for file in first.uncollected if all(file in part.uncollected for part in parts)),
        absences=tuple(dict.fromkeys(absence for part in parts for absence in part.absences)),
        tests=merge_tests([test for part in parts for test in part.tests]),
    )
    return observed(merged.with_measurements([row for part in parts[1:] for row in part.cases]))


def merge_tests(tests: Iterable[Watched]) -> list[Watched]:
    """Keeps, for each test, the first run of it."""
    merged: dict[tuple[str, Lift], Watched] = {}
    for test in tests:
        if merged.setdefault((test.id, test.lift), test).outcome is Outcome.NOT_RUN:
            merged[test.id, test.lift] = test
    return list(merged.values())


def merge_markers(markers: list[MarkerRow]) -> list[MarkerRow]:
    """Lets each marker cover whatever any machine saw it cover: a GPU machine may collect more."""
    merged: dict[tuple[str, Span], MarkerRow] = {}
    for marker in markers:
        first = merged.setdefault(marker.key, marker)
        if first is marker or not marker.covers:
            continue
        if not first.covers:
            first = marker
        covers = first.covers | marker.covers
        axes = first.axes if first.axes == marker.axes else ()
        merged[marker.key] = replace(
            first,
            covers=covers if axes else dict.fromkeys(covers, ()),
            axes=axes,
            gradients=first.gradients or marker.gradients,
            obstacle=first.obstacle or marker.obstacle or ("" if first.calls == marker.calls else _OTHER_CALLERS),
            unfreeable=first.unfreeable | marker.unfreeable,
            in_scope=first.in_scope or marker.in_scope,
        )
    return list(merged.values())


def missing_shards(results: Results) -> list[str]:
    splits = sorted({(shard.split, shard.count) for shard in results.shards})
    here = set(results.shards)
    return [f"{i}/{n}" for split, n in splits for i in range(1, n + 1) if Shard(split, i, n) not in here]
