"""From the journal to a row for each backward. Each is replayed in a worker of its own."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from gradaudit.common import clock
from gradaudit.common.records import Outcome
from gradaudit.cover.journal import Called, CheckRan, Defined, Event
from gradaudit.cover.records import BackwardRow, CallResult, Entry
from gradaudit.cover.suite import WatchedLoading
from gradaudit.source.backwards import Backward
from gradaudit.workers.pool import Recipe
from gradaudit.workers.process import Limits, Worker, WorkerLost
from gradaudit.workers.remote import RemoteModule
from gradaudit.workers.slots import LocalSlot

if TYPE_CHECKING:
    from gradaudit.cover.worker import entries, replay
    from gradaudit.cover.worker.session import WatchedSuite
else:
    entries = RemoteModule("gradaudit.cover.worker.entries")
    replay = RemoteModule("gradaudit.cover.worker.replay")

_SECONDS_EACH = 30.0  # for the calls of one callable. Those that are left then are passed over


@dataclass
class Seen:
    """What the suite did with one backward."""

    checks: list[CheckRan] = field(default_factory=list)
    calls: list[Called] = field(default_factory=list)

    @property
    def derivatives(self) -> list[tuple[str, ...]]:
        found = {nesting for check in self.checks for nesting in check.nestings}
        return sorted(found, key=lambda nesting: (len(nesting), nesting.count("fwd"), nesting))


class Settled(NamedTuple):
    backward: Backward
    row: BackwardRow | None  # None for a compiled op that has no backward of its own
    entries: list[Entry]


def by_backward(events: Iterable[Event]) -> dict[Backward, Seen]:
    found: dict[Backward, Seen] = defaultdict(Seen)
    for event in events:
        if isinstance(event, Called):
            found[event.backward].calls.append(event)
        elif isinstance(event, CheckRan):
            found[event.backward].checks.append(event)
        elif isinstance(event, Defined):
            found.setdefault(event.backward, Seen())
    return dict(found)


@dataclass(frozen=True)
class Replayer:
    loading: WatchedLoading
    limits: Limits
    deliberate: Mapping[str, str]
    seen: Mapping[Backward, Seen]

    def settle(self, slot: LocalSlot, backward: Backward) -> Settled:
        seen = self.seen.get(backward, Seen())
        reason = self._reason(backward)
        groups: dict[str, list[Called]] = defaultdict(list)
        for call in seen.calls:
            if call.file:
                groups[call.through].append(call)
        results, served, written = list[CallResult](), list[str](), list[Entry]()
        for name, calls in groups.items():
            with slot.lease(Recipe(self.loading, replay.warm)) as worker:
                found = self._replay(worker, calls, served)
                results += found.values()
                if found and worker.alive:
                    row = _row(backward, seen, list(found.values()), served, reason)
                    written += self._entry(worker, name, found, row)
        if not (results or seen.checks) and any(call.compiled for call in seen.calls):
            return Settled(backward, row=None, entries=[])
        return Settled(backward, _row(backward, seen, results, served, reason), written)

    def unsettled(self, backward: Backward) -> Settled:
        """Gives what the tests alone have shown, for a run that was interrupted."""
        seen = self.seen.get(backward, Seen())
        if not seen.checks and any(call.compiled for call in seen.calls):  # only a replay tells if it has a backward
            return Settled(backward, row=None, entries=[])
        row = _row(backward, seen, [], [], self._reason(backward))
        return Settled(backward, replace(row, replay="not_replayed", note=""), [])

    def _reason(self, backward: Backward) -> str:
        return next(filter(None, map(self.deliberate.get, names_of(backward))), "")

    def _replay(self, worker: "Worker[WatchedSuite]", calls: list[Called], served: list[str]) -> dict[str, CallResult]:
        """Compares the calls by turn and by size, and adds the inputs that get a gradient to `served`."""
        found, began = {}, clock.now()
        for call in sorted(calls, key=lambda call: (call.turn, (self.loading.folder / call.file).stat().st_size)):
            if clock.now() - began > _SECONDS_EACH:
                found[call.file] = CallResult("inconclusive", "The time for its replay ran out.", test=call.test)
                continue
            try:
                answer = worker.call(replay.replay, self.limits, self.loading.folder / call.file)
            except WorkerLost as lost:
                what = {Outcome.TIMEOUT: "hung, or needs a longer --timeout", Outcome.CRASH: "crashed"}.get(
                    lost.outcome, "ran out of memory"
                )
                found[call.file] = CallResult("inconclusive", f"It {what}: {lost.message}", test=call.test, lost=True)
                break
            if answer:
                found[call.file] = replace(answer[0], test=call.test)
                served += answer[1]
        return _under_one_convention(found)

    def _entry(
        self, worker: "Worker[WatchedSuite]", name: str, found: dict[str, CallResult], row: BackwardRow
    ) -> list[Entry]:
        try:
            entry = worker.call(entries.entry, self.limits, name, found, row)
        except WorkerLost:
            return []
        return [entry] if entry else []


def names_of(backward: Backward) -> tuple[str, ...]:
    """Gives the names by which a user may declare it: with its file, with its module, or alone."""
    parts = backward.file.removesuffix(".py").removesuffix("/__init__").split("/")
    modules = [".".join(parts[start:]) for start in range(len(parts))]
    return *(f"{place}:{backward.name}" for place in (backward.file, *modules)), backward.name


def _under_one_convention(found: dict[str, CallResult]) -> dict[str, CallResult]:
    """Extends a tangent space to the input's other calls, which may have left the manifold by rounding or by design."""
    notes = {name: each.note for each in found.values() for name in each.in_tangent_space}
    return {
        file: replace(each, replay="inconclusive", note=notes[each.about], excused=True)
        if each.about in notes and each.replay in ("differs", "surrogate")
        else each
        for file, each in found.items()
    }


def _weight(result: CallResult) -> tuple[int, bool]:
    """Ranks a backward's calls, the most telling first.

    One that agrees outweighs one that shows nothing, but not one with a difference that may be meant.
    """
    if result.replay == "inconclusive":
        return 2 if result.lost or result.excused else 4, False
    return {"differs": 0, "surrogate": 1, "agrees": 3}[result.replay], not result.note


def _row(backward: Backward, seen: Seen, results: list[CallResult], served: list[str], reason: str) -> BackwardRow:
    unkept = CallResult("inconclusive", seen.calls[-1].why_not) if seen.calls else CallResult("not_called")
    verdict = min(results, key=_weight, default=unkept)
    checks = [check for check in seen.checks if any("rev" in nesting for nesting in check.nestings)]
    inputs = dict.fromkeys(name for check in checks for name in check.inputs)
    is_meant = bool(reason) and verdict.replay in ("differs", "inconclusive")
    return BackwardRow(
        name=backward.name,
        file=backward.file,
        line=backward.line,
        checked=bool(checks),
        replay="surrogate" if is_meant else verdict.replay,
        note=verdict.note,
        deliberate=reason,
        inputs=tuple(inputs),
        unchecked_inputs=tuple(name for name in dict.fromkeys(served) if name not in inputs),
        derivatives=tuple(seen.derivatives),
        checked_by=checks[0].test if checks else "",
        calls=tuple(sorted(results, key=_weight)),
    )
