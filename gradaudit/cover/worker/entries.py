"""Makes an op of the database from its replayed calls. Each sample is tried, and must behave as its call did."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from msgspec import structs

from gradaudit.cover.records import BackwardRow, CallResult, Entry, mention
from gradaudit.cover.worker.expressions import Expressions, Storing, evaluated, folders, named
from gradaudit.cover.worker.replay import Replayed, replayed
from gradaudit.cover.worker.rerun import Rerun
from gradaudit.ops import recorded
from gradaudit.ops.checking import check_op, our_samples
from gradaudit.ops.opinfo import DecorateInfo, OpInfo
from gradaudit.ops.samples import CI_SEED, SampleInput
from gradaudit.ops.signatures import argument_names
from gradaudit.source.literals import is_name, string
from gradaudit.tensors.structure import essential, structures
from gradaudit.tensors.trees import map_tensors, tensors_returned
from gradaudit.workers.serving import pulse

_MOST_SAMPLES = 4
_MOST_WRONG = 2
_MOST_TRIED = 8  # calls
_LONGEST_SAMPLE = 4000  # characters
_LARGEST_SIZE = 8  # that a dimension keeps if a smaller one will do
_FULL_MODE_NUMBERS = 500  # in a sample's inputs

Sample = tuple[str, ...]


def entry(_: object, name: str, results: Mapping[str, CallResult], row: BackwardRow) -> Entry | None:
    """Writes the op of the database for these replayed calls. None if no call can be written down."""
    calls = [replayed[file]._replace(result=found) for file, found in results.items() if file in replayed]
    calls = [call for call in calls if call.rerun]
    alike = [call for call in calls if call.result.replay == row.replay]
    right = [call for call in calls if call.result.replay == "agrees"]
    if row.replay == "differs":
        alike = alike[:_MOST_WRONG] + right
    elif row.replay == "inconclusive" and right and not any(call.in_tangent_space for call in row.calls):
        alike, row = right, structs.replace(row, replay="agrees")  # these calls make a test, and the others cannot
    for chosen in (alike or calls, map(_along_its_structures, alike or calls)):
        with suppress(Exception):  # such as an op with no name
            if found := _EntryWriter(row, list(chosen)).entry(name.rpartition("::")[2]):
                return found
    return None


def _along_its_structures(call: Replayed) -> Replayed:
    """Keeps its inputs on their structures. `check_grads` may have done so by itself; torch's checker will not."""
    assert call.rerun
    obeyed = {number: essential(structures(call.rerun.tensors[number])) for number in call.rerun.chosen}
    return call._replace(along={number: found[0] for number, found in obeyed.items() if found})


class _EntryWriter:
    def __init__(self, row: BackwardRow, calls: list[Replayed]) -> None:
        self._row = row
        calls = sorted(calls, key=lambda call: (call.result.replay != row.replay, not call.along))
        self._reruns = [call.rerun for call in calls if call.rerun]
        self._wrong = [call.rerun for call in calls if call.result.replay == "differs"]
        first = self._reruns[0]
        self._call = call = first.snapshot.given(first.tensors)
        self._in_double = all(x.dtype in (torch.float64, torch.complex128) for x in first.inputs)
        self._op = (mention(first.snapshot.module) if first.snapshot.module else "") + named(call.function)
        places = {id(value): place for place, value in enumerate(call.args)}
        if along := {places[id(first.tensors[n])]: tuple(s) for n, s in calls[0].along.items()}:
            self._op = f"{named(recorded.along)}({self._op}, {Expressions(set()).of(along)})"
        result = call.function(*map_tensors(call.args, torch.clone), **call.kwargs)
        returned = (result,) if isinstance(result, torch.Tensor) else result
        if first.kept and not (type(returned) is tuple and len(returned) == len(first.kept)):
            self._op = f"{named(recorded.outputs)}({self._op}, {list(first.kept)})"
        self._skip = (row.deliberate or row.note) if row.replay in ("surrogate", "inconclusive") else ""

    def entry(self, name: str) -> Entry | None:
        samples: list[Sample] = []
        outlines = set()
        for rerun in _varied_first(self._reruns)[:_MOST_TRIED]:
            if len(samples) < _MOST_SAMPLES and (outline := _outline(rerun)) not in outlines:
                behaves = partial(self._behaves, wrong=rerun in self._wrong, before=samples)
                found = next(filter(behaves, self._candidates(rerun)), None)
                if found and found not in samples:
                    samples.append(found)
                    outlines.add(outline)
        if not samples:
            return None
        names = argument_names(self._call.function, len(self._call.args))
        return Entry(
            name=name,
            op=self._op,
            samples=tuple(samples),
            arguments=tuple(names) if len(names) > 1 and any(map(is_name, names)) else (),
            options=tuple(self._options(samples)),
            folders=tuple(folders(" ".join([self._op, *(part for sample in samples for part in sample)]))),
        )

    def _options(self, samples: list[Sample]) -> Iterator[str]:
        checks = ["grad"]
        if self._row.replay == "agrees" and not self._skip:
            further = {("rev", "rev"): "gradgrad", ("fwd",): "forward_ad", ("rev", "fwd"): "fwgrad_bwgrad"}
            reached = (check for nesting, check in further.items() if nesting in self._row.derivatives)
            checks += (check for check in reached if self._failure(samples, check) is None)
        yield f"checks=[{', '.join(map(string, checks))}]"
        marker = mention("gradaudit", DecorateInfo.__name__)
        if self._skip:
            yield f'markers=[{marker}("skip", {string(self._skip)})]'
        elif self._is_large(samples):
            yield f'markers=[{marker}("fast_mode", "too slow in full mode")]'

    def _candidates(self, rerun: Rerun) -> Iterator[Sample]:
        """Goes from small and random to the recorded values themselves."""
        call = rerun.snapshot.given(rerun.tensors)
        differentiated = set(map(id, rerun.inputs))
        large = sorted({size for tensor in rerun.tensors for size in tensor.shape if size > _LARGEST_SIZE})
        used = {size for tensor in rerun.tensors for size in tensor.shape}
        smaller = dict(zip(large, (size for size in range(4, 100) if size not in used), strict=False))
        ways = [(Storing.EVIDENT, smaller), *((storing, {}) for storing in Storing)]
        if any(call.in_tangent_space for call in self._row.calls):  # random values would be off the manifold
            ways.insert(0, ways.pop())
        found = []
        for storing, sizes in ways:
            with suppress(Exception):
                found.append(Expressions(differentiated, storing, sizes, self._in_double).arguments(call))
        return (sample for sample in dict.fromkeys(found) if sum(map(len, sample)) <= _LONGEST_SAMPLE)

    def _behaves(self, sample: Sample, *, wrong: bool, before: list[Sample]) -> bool:
        """Whether it passes or fails as its call did. Tries several seeds, as a scan and the fuzzer will."""
        try:
            for seed in range(3):
                (call,) = our_samples(self._info([sample]), "cpu", "float64", seed)
                if not all(y.isfinite().all() for y in tensors_returned(call.run())):
                    return False
        except Exception:
            return False
        if self._skip:
            return True
        alone = self._failure([sample], seed=CI_SEED + 1)
        if wrong:
            return isinstance(alone, RuntimeError) and isinstance(self._failure([sample]), RuntimeError)
        return alone is None and (bool(self._wrong) or self._failure([*before, sample]) is None)

    def _failure(self, samples: list[Sample], check: str = "grad", seed: int = CI_SEED) -> Exception | None:
        try:
            check_op(self._info(samples), check, "cpu", "float64", fast=self._is_large(samples), seed=seed)
        except Exception as error:
            return error
        return None

    def _is_large(self, samples: list[Sample]) -> bool:
        calls = our_samples(self._info(samples), "cpu", "float64", CI_SEED)
        sizes = (sum(x.numel() for x in tensors_returned([c.args, c.kwargs]) if x.requires_grad) for c in calls)
        return max(sizes) > _FULL_MODE_NUMBERS

    def _info(self, samples: Sequence[Sample]) -> OpInfo:
        function = evaluated(self._op)
        listed = "[" + ", ".join(f"SampleInput({', '.join(sample)})" for sample in samples) + "]"

        def op(*args: Any, **kwargs: Any) -> Any:
            pulse()
            return function(*args, **kwargs)

        return OpInfo("op", lambda make: evaluated(listed, make=make, SampleInput=SampleInput), op=op)


def _outline(rerun: Rerun) -> object:
    return rerun.snapshot.skeleton, rerun.chosen, tuple(x.shape for x in rerun.tensors)


def _varied_first(reruns: list[Rerun]) -> list[Rerun]:
    """Puts one call of each rank first, and then one with each set of other arguments."""
    ranks = {tuple(x.ndim for x in rerun.inputs): rerun for rerun in reversed(reruns)}
    others = {rerun.snapshot.skeleton: rerun for rerun in reversed(reruns)}
    return sorted(reruns, key=lambda rerun: (rerun not in ranks.values(), rerun not in others.values()))
