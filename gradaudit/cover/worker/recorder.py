"""Chooses the few calls of each backward that are kept: those that show something new."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradaudit.common.records import storable
from gradaudit.cover.journal import Called, EventLog
from gradaudit.cover.worker.snapshot import Snapshot
from gradaudit.tensors.binding import requires_grad
from gradaudit.watch.inputs import named_arguments
from gradaudit.watch.taps import Form, Sighting, Tap
from gradaudit.watch.torch_private import is_traced

MOST_CALLS = 32  # of one backward
_MOST_VALUES = 4  # of one trait that count as new
_MOST_OPTIONS = 8  # of one argument
_MOST_LARGE = 2
_MOST_FAILURES = 4
_ALIKE = 8
_EXACT_GLANCES, _GLANCES = 256, 65_521
_SMALL = 4096  # numbers in a call


class Trait(NamedTuple):
    name: str
    value: Hashable
    most: int = _MOST_VALUES


@dataclass
class _Kept:
    seen: dict[str, set[Hashable]] = field(default_factory=lambda: defaultdict(set))
    glances: dict[int, int] = field(default_factory=dict)  # how often each was seen
    small: int = 0
    large: int = 0
    failures: int = 0
    traced: bool = False

    def is_routine(self, sighting: Sighting) -> bool:
        """Passes over ever more of the calls that look alike at a glance, which costs far less than their traits."""
        exact = len(self.glances) < _EXACT_GLANCES  # past that, some number differs in every call
        glance = hash(tuple([_glance(value, exact) for value in (*sighting.args, *sighting.kwargs.values())]))
        times = self.glances[glance % _GLANCES] = self.glances.get(glance % _GLANCES, 0) + 1
        return times > _ALIKE and times % (times // _ALIKE + 1) != 0

    def is_new(self, trait: Trait) -> bool:
        values = self.seen[trait.name]
        return len(values) < trait.most and trait.value not in values


class Recorder:
    """A listener of `Taps`. It holds no argument: what it keeps goes to disk at once."""

    def __init__(self, journal: EventLog) -> None:
        self.test = "collection"
        self._journal, self._numbers = journal, count()
        self._kept: dict[Tap, _Kept] = defaultdict(_Kept)

    def __call__(self, sighting: Sighting) -> None:
        kept = self._kept[sighting.tap]
        if kept.small + kept.large >= MOST_CALLS or kept.failures >= _MOST_FAILURES:
            return
        if kept.is_routine(sighting):
            return
        if is_traced():
            if not kept.traced:
                kept.traced = True
                self._write(sighting, why_not="It is called only under a transform or a tracer, such as vmap.")
            return
        arguments = named_arguments(sighting)
        size = sum(value.numel() for value in arguments.values() if isinstance(value, Tensor))
        traits = list(_options(arguments))
        if size <= _SMALL or kept.large < _MOST_LARGE:  # further large calls must take another path to be worth it
            traits += [Trait("test", self.test.partition("[")[0]), *_geometry(arguments, size)]
        if not any(map(kept.is_new, traits)):
            return
        file = self._journal.folder / f"{os.getpid()}-{next(self._numbers)}.call"
        try:
            Snapshot.of(sighting).save(file)
        except Exception as error:
            kept.failures += 1
            self._write(sighting, why_not=storable(f"Its arguments cannot be kept: {error}"))
            return
        for trait in filter(kept.is_new, traits):
            kept.seen[trait.name].add(trait.value)
        kept.large += size > _SMALL
        kept.small += size <= _SMALL
        self._write(sighting, file=file.name)

    def _write(self, sighting: Sighting, *, file: str = "", why_not: str = "") -> None:
        tap = sighting.tap
        assert tap.backward
        self._journal.write(Called(tap.backward, tap.name, self.test, tap.form is Form.COMPILED, file, why_not))


def _geometry(arguments: dict[str, Any], size: int) -> Iterator[Trait]:
    tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
    yield Trait("size", (size > 1) + (size > 16) + (size > _SMALL))
    yield Trait("shapes", tuple(tuple(tensor.shape) for tensor in tensors if not tensor.is_nested))
    yield Trait(f"at rank {min(tensors[0].ndim, 2) if tensors else 0}", tuple(map(_summary, arguments.values())))


def _options(arguments: dict[str, Any]) -> Iterator[Trait]:
    """Describes a call by what a backward may branch on."""
    yield Trait(
        "differentiated", tuple(requires_grad(value) and torch.is_grad_enabled() for value in arguments.values())
    )
    yield Trait("flags", tuple(value for value in arguments.values() if isinstance(value, bool)))
    for name, value in arguments.items():
        yield Trait(f"argument {name}", _summary(value), most=_MOST_OPTIONS)


def _glance(value: Any, exact: bool) -> Hashable:
    if isinstance(value, Tensor):
        return value.ndim, value.requires_grad, exact and value.numel().bit_length()
    if type(value) in (int, float):
        return exact and (value, value < 0)  # -1 and -2 have one hash
    return _summary(value)


def _summary(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        if value.is_cpu and not value.ndim and not value.requires_grad:  # an option, in all but its type
            return value.item()
        return value.ndim, value.is_complex(), value.layout is torch.strided and value.is_contiguous()
    if isinstance(value, str):
        return value[:100]
    if isinstance(value, int | float | Enum | torch.dtype | None):
        return value
    if isinstance(value, tuple | list):
        return tuple(item if isinstance(item, int) else type(item).__name__ for item in value[:8])
    return type(value).__name__, getattr(value, "training", None) is True
