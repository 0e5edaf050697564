"""Chooses the few calls of each backward that are kept: those with a new trait, or a new pair of traits."""

import os
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import combinations, count

import torch

from gradaudit.common.records import storable
from gradaudit.cover.journal import Called, EventLog
from gradaudit.cover.worker import traits
from gradaudit.cover.worker.settings import CallSettings
from gradaudit.cover.worker.snapshot import Snapshot
from gradaudit.cover.worker.traits import SMALL, TRIVIAL, Trait
from gradaudit.watch.inputs import named_arguments, named_tensors
from gradaudit.watch.taps import Form, Sighting, Tap
from gradaudit.watch.torch_private import is_any_autocast_enabled, is_traced

_MOST_LARGE = 2  # calls that are kept for their geometry
_NUMBERS_IN_PAIRS = 1 << 22  # in all the calls that are kept for a pair
_MOST_PAIRED = 24  # traits of a call
_MOST_FAILURES = 4
_MOST_OUTLINES = 4096
_ALIKE = 8
_EXACT_GLANCES, _GLANCES = 256, 65_521


@dataclass
class _Places:
    """The room for calls, and what those in it show. Pairs have their own, so that they crowd out no late option."""

    for_traits: int
    for_pairs: int
    numbers: int = _NUMBERS_IN_PAIRS
    seen: dict[str, set[Hashable]] = field(default_factory=lambda: defaultdict(set))
    pairs: set[tuple[Trait, Trait]] = field(default_factory=set)

    def wants_one(self, found: list[Trait]) -> bool:
        return self.for_traits > 0 and any(self._counts(t) and t.value not in self.seen[t.name] for t in found)

    def wants_a_pair(self, found: list[Trait], size: int) -> bool:
        has_room = self.for_pairs > 0 and size <= self.numbers
        return has_room and not self.pairs.issuperset(combinations(filter(self._counts, found), 2))

    def take(self, alone: list[Trait], paired: list[Trait], size: int, *, for_a_pair: bool) -> None:
        for trait in filter(self._counts, [*alone, *paired]):
            self.seen[trait.name].add(trait.value)
        self.pairs.update(combinations(paired, 2))
        if for_a_pair:
            self.for_pairs -= 1
            self.numbers -= size
        else:
            self.for_traits -= 1

    def _counts(self, trait: Trait) -> bool:
        values = self.seen[trait.name]
        return len(values) < trait.most or trait.value in values


@dataclass
class _Kept:
    # What was seen only at a trivial size is still new at another.
    trivial: _Places = field(default_factory=lambda: _Places(for_traits=16, for_pairs=16))
    others: _Places = field(default_factory=lambda: _Places(for_traits=32, for_pairs=64))
    glances: dict[int, int] = field(default_factory=dict)  # how often each was seen
    outlines: set[Hashable] = field(default_factory=set)
    large: int = 0
    failures: int = 0
    traced: bool = False

    def is_routine(self, sighting: Sighting) -> bool:
        """Passes over ever more of the calls that look alike at a glance, which costs far less than their traits."""
        exact = len(self.glances) < _EXACT_GLANCES  # past that, some number differs in every call
        values = (*sighting.args, *sighting.kwargs.values())
        settings = torch.get_default_dtype(), is_any_autocast_enabled()
        glance = hash((settings, *[traits.glance(value, exact) for value in values])) % _GLANCES
        times = self.glances[glance] = self.glances.get(glance, 0) + 1
        return times > _ALIKE and times % (times // _ALIKE + 1) != 0

    def is_repeat(self, sighting: Sighting, test: str) -> bool:
        outlines = map(traits.outline, (*sighting.args, *sighting.kwargs.values()))
        outline = test, CallSettings.now(), torch.is_grad_enabled(), *sighting.kwargs, *outlines
        if outline in self.outlines:
            return True
        if len(self.outlines) < _MOST_OUTLINES:
            self.outlines.add(outline)
        return False


class Recorder:
    """A listener of `Taps`. It holds no argument: what it keeps goes to disk at once."""

    def __init__(self, journal: EventLog) -> None:
        self.test = "collection"
        self._journal, self._numbers = journal, count()
        self._kept: dict[Tap, _Kept] = defaultdict(_Kept)

    def __call__(self, sighting: Sighting) -> None:
        kept = self._kept[sighting.tap]
        if kept.failures >= _MOST_FAILURES or kept.is_routine(sighting):
            return
        if not is_traced():
            self._consider(sighting, kept)
        elif not kept.traced:
            kept.traced = True
            self._write(sighting, why_not="It is called only under a transform or a tracer, such as vmap.")

    def _consider(self, sighting: Sighting, kept: _Kept) -> None:
        if kept.is_repeat(sighting, test := self.test.partition("[")[0]):
            return
        arguments, tensors = named_arguments(sighting), named_tensors(sighting)
        numbers = [tensor.numel() for tensor in tensors.values()]
        size, trivial = sum(numbers), max(numbers, default=0) <= TRIVIAL
        places, options = kept.trivial if trivial else kept.others, list(traits.options(arguments))
        alone, paired = [*options, *traits.switches(arguments)], [*options, *traits.sizes(tensors)][:_MOST_PAIRED]
        if size <= SMALL or kept.large < _MOST_LARGE:  # further large calls must take another path to be worth it
            alone += [Trait("test", test), *traits.geometry(arguments, size)]
        for_a_pair = not places.wants_one(alone)
        if for_a_pair and not places.wants_a_pair(paired, size):
            return
        file = self._journal.folder / f"{os.getpid()}-{next(self._numbers)}.call"
        try:
            Snapshot.of(sighting).save(file)
        except Exception as error:
            kept.failures += 1
            self._write(sighting, why_not=storable(f"Its arguments cannot be kept: {error}"))
            return
        places.take(alone, paired, size, for_a_pair=for_a_pair)
        kept.large += size > SMALL
        self._write(sighting, file=file.name, turn=(trivial, for_a_pair))

    def _write(
        self, sighting: Sighting, *, file: str = "", why_not: str = "", turn: tuple[bool, bool] = (False, False)
    ) -> None:
        tap = sighting.tap
        assert tap.backward
        self._journal.write(Called(tap.backward, tap.name, self.test, tap.form is Form.COMPILED, file, why_not, turn))
