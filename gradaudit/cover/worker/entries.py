"""Makes an op of the database from its replayed calls. Each sample is tried, and must behave as its call did."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.autograd.gradcheck import GradcheckError

from gradaudit.cover.records import Comparison, Entry, Row, mention
from gradaudit.cover.worker.expressions import Expressions, Storing, evaluated, folders, named
from gradaudit.cover.worker.replay import replayed
from gradaudit.cover.worker.trial import Trial
from gradaudit.ops import recorded
from gradaudit.ops.checking import check_op, our_samples
from gradaudit.ops.opinfo import DecorateInfo, OpInfo
from gradaudit.ops.samples import CI_SEED, SampleInput
from gradaudit.ops.signatures import argument_names
from gradaudit.source.literals import is_name, string
from gradaudit.tensors.trees import tensors_returned
from gradaudit.workers.serving import pulse

_MOST_SAMPLES = 4
_MOST_TRIED = 8  # calls
_LONGEST_SAMPLE = 4000  # characters
_LARGEST_SIZE = 8  # that a dimension keeps if a smaller one will do
_FULL_MODE_NUMBERS = 500  # in a sample's inputs

Sample = tuple[str, ...]


def entry(_: object, name: str, comparisons: Mapping[str, Comparison], row: Row) -> Entry | None:
    """Gives nothing if no call can be written down."""
    files = [file for file in comparisons if replayed[file].trial]
    files = [file for file in files if comparisons[file].replay == row.replay] or files
    with suppress(Exception):  # such as an op with no name
        return _Writer(row, files).entry(name.rpartition("::")[2]) if files else None
    return None


class _Writer:
    def __init__(self, row: Row, files: list[str]) -> None:
        self._row = row
        files = sorted(files, key=lambda file: not replayed[file].along)  # since the op will keep every sample to it
        self._trials = [trial for file in files if (trial := replayed[file].trial)]
        first = self._trials[0]
        self._call = call = first.snapshot.given(first.tensors)
        self._in_double = all(x.dtype in (torch.float64, torch.complex128) for x in first.inputs)
        self._op = (mention(first.snapshot.module) if first.snapshot.module else "") + named(call.function)
        places = {id(value): place for place, value in enumerate(call.args)}
        if along := {places[id(first.tensors[n])]: tuple(s) for n, s in replayed[files[0]].along.items()}:
            self._op = f"{named(recorded.along)}({self._op}, {Expressions(set()).of(along)})"
        self._skip = self._why_no_test()

    def entry(self, name: str) -> Entry | None:
        samples: list[Sample] = []
        outlines = set()
        for trial in _varied_first(self._trials)[:_MOST_TRIED]:
            if len(samples) < _MOST_SAMPLES and (outline := _outline(trial, shapes=True)) not in outlines:
                found = next((s for s in self._candidates(trial) if self._behaves(s, samples)), None)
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

    def _why_no_test(self) -> str:
        row = self._row
        if row.replay in ("surrogate", "inconclusive"):
            return row.deliberate or row.note
        return "" if self._in_double else "It has no float64 kernel."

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

    def _candidates(self, trial: Trial) -> Iterator[Sample]:
        """Goes from small and random to the recorded values themselves."""
        call = trial.snapshot.given(trial.tensors)
        differentiated = set(map(id, trial.inputs))
        large = sorted({size for tensor in trial.tensors for size in tensor.shape if size > _LARGEST_SIZE})
        used = {size for tensor in trial.tensors for size in tensor.shape}
        smaller = dict(zip(large, (size for size in range(4, 100) if size not in used), strict=False))
        ways = [(Storing.EVIDENT, smaller), *((storing, {}) for storing in Storing)]
        if self._row.replay == "inconclusive":  # nothing shows whether random values would be valid
            ways.insert(0, ways.pop())
        found = []
        for storing, sizes in ways:
            with suppress(Exception):
                found.append(Expressions(differentiated, storing, sizes, self._in_double).arguments(call))
        return (sample for sample in dict.fromkeys(found) if sum(map(len, sample)) <= _LONGEST_SAMPLE)

    def _behaves(self, sample: Sample, before: list[Sample]) -> bool:
        """Tries it at other seeds too, since a scan and the fuzzer will draw other values."""
        try:
            for seed in range(3):
                (call,) = our_samples(self._info([sample]), "cpu", "float64", seed)
                if not all(y.isfinite().all() for y in tensors_returned(call.function(*call.args, **call.kwargs))):
                    return False
        except Exception:
            return False
        if self._skip:
            return True
        if self._row.replay == "differs":
            return isinstance(self._failure([sample]), GradcheckError | RuntimeError)
        return self._failure([sample], seed=CI_SEED + 1) is None and self._failure([*before, sample]) is None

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


def _outline(trial: Trial, *, shapes: bool) -> object:
    return trial.snapshot.skeleton, trial.chosen, tuple(tuple(x.shape) if shapes else x.ndim for x in trial.tensors)


def _varied_first(trials: list[Trial]) -> list[Trial]:
    """Puts one call with each set of other arguments and ranks before those that differ only in their sizes."""
    firsts = {_outline(trial, shapes=False): trial for trial in reversed(trials)}
    return sorted(trials, key=lambda trial: trial not in firsts.values())
