"""One run: which job a free slot gets, and what is made of its result."""

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from gradaudit.fuzz import hunt
from gradaudit.fuzz.hunt import Failure, Followed, Searched, Settings
from gradaudit.fuzz.ledger import Ledger
from gradaudit.fuzz.records import Batch, Tally
from gradaudit.workers.slots import LocalSlot, Slot, drain

# Every op gets a few examples early. Larger batches then cost less in workers and vary more.
_BATCH_SIZES = (6, 16, 32, 64)

Job = Callable[[LocalSlot], Searched | Followed]


class Session:
    def __init__(
        self, settings: Settings, chosen: Sequence[tuple[str, str]], ledger: Ledger, seed: int, most: int | None
    ) -> None:
        """Plans a search of the `chosen` pairs of op and device, each of which gets `most` examples at most."""
        share = settings.budget.seconds / (2 * len(chosen))
        self._settings = replace(settings, batch_seconds=max(1.0, share))
        self._ledger, self._seed, self._most = ledger, seed, most
        self.tallies = {pair: Tally(*pair) for pair in chosen}
        self.complaints: list[str] = []  # about strategies, which do not stop the other ops
        self._retired: set[tuple[str, str]] = set()
        self._failures: dict[str, deque[Job]] = {device: deque() for _, device in chosen}
        for failure in ledger.replays(set(chosen)):
            self._queue(failure)

    def run(self, slots: Sequence[Slot]) -> Iterator[bool]:
        """Searches, and yields now and then whether the findings have changed."""
        jobs = {device: self._jobs(device) for device in self._failures}
        for result in drain(slots, lambda slot, job: job(slot) if job else None, jobs):
            if isinstance(result, Followed):
                self._ledger.settle(result)
            yield isinstance(result, Followed) or (result is not None and self._count(result))

    def _jobs(self, device: str) -> Iterator[Job | None]:
        """Gives the next job, without end: a batch that is still running may bring a failure."""
        batches, failures = self._batches(device), self._failures[device]
        while True:
            if self._settings.budget.left <= 0:
                yield None
            elif failures:
                yield failures.popleft()
            else:
                batch = next(batches, None)
                yield partial(hunt.search, settings=self._settings, batch=batch) if batch else None

    def _batches(self, device: str) -> Iterator[Batch]:
        """Plans the batches. An op's depend on the seed and its name alone, not on other ops or the number of jobs."""
        ops, planned = [op for op, where in self.tallies if where == device], 0
        random.Random(self._seed).shuffle(ops)  # so that short runs do not always reach the same ops
        for round_ in count():
            size = _BATCH_SIZES[min(round_, len(_BATCH_SIZES) - 1)]
            size = size if self._most is None else min(size, self._most - planned)
            planned += size
            ops = [op for op in ops if (op, device) not in self._retired]
            if not (size and ops):
                return
            for op in ops:
                yield Batch(op, device, random.Random(f"{self._seed} {round_} {op}").getrandbits(64), size)

    def _count(self, searched: Searched) -> bool:
        pair = searched.batch.op, searched.batch.device
        tally = self.tallies[pair]
        if searched.problem:
            self._retired.add(pair)
            tally.note = searched.problem
            if searched.bad_input:
                self.complaints.append(searched.problem)
        for judgement in searched.judgements:
            tally.tried += 1
            tally.valid += judgement.status != "rejected"
            tally.inconclusive += judgement.status == "inconclusive"
            tally.failed += judgement.status == "failed"
            if pair not in self._retired:
                tally.note = "" if tally.valid > tally.inconclusive else judgement.message.partition("\n")[0]
        new = [failure for failure in searched.failures if self._ledger.note(failure)]
        for failure in new:
            self._queue(failure)
        return bool(new)

    def _queue(self, failure: Failure) -> None:
        fault = failure.judgement.fault
        assert fault
        write = failure.batch is not None or not self._ledger.has_file(fault)
        self._failures[fault.device].append(partial(hunt.follow, settings=self._settings, failure=failure, write=write))
