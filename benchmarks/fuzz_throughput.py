"""Valid examples per second from the built-in strategies, with our oracle and with torch's full mode.

    python benchmarks/fuzz_throughput.py

Both judge the same examples, and both are charged for drawing them. torch runs the four plain checks. Ours runs
those, and forward-over-forward and reverse-over-forward besides: below 30 elements, for one example in eight.
Times are of the processor.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from operator import truediv
from statistics import median
from typing import NamedTuple

import torch
from hypothesis import Phase, given, seed, settings

from gradaudit import OpInfo, SampleInput
from gradaudit.fuzz.worker.oracle import diagnose, refusal, worthwhile
from gradaudit.ops.checking import check_op
from gradaudit.ops.checks import NESTINGS, PLAIN_CHECKS
from gradaudit.ops.samples import Call
from gradaudit.strategies import arguments
from opinfos import op_db

# One op of each family, none of which has a fault that would end a check early.
OPS = ["fft.rfft2", "avg_pool2d", "conv2d", "interpolate.area", "pad.reflect", "rms_norm", "linalg.inv"]
CHECK_SECONDS = 3  # as in the fuzzer
DRAWS = 150  # of each op
# Differentiable elements in an example, and the seconds that torch gets for them.
BANDS = [(range(1, 30), 4), (range(30, 100), 6), (range(100, 300), 15), (range(300, 1000), 35)]


class Drawn(NamedTuple):
    call: Call
    elements: int
    seconds: float  # to draw it


def draw(op: OpInfo) -> list[Drawn]:
    samples: list[SampleInput] = []

    @seed(0)
    @settings(max_examples=DRAWS, database=None, deadline=None, phases=[Phase.generate])
    @given(arguments(op))
    def collect(sample: SampleInput) -> None:
        samples.append(sample)

    seconds = timed(collect)
    calls = [Call.of(op.function, sample) for sample in samples]
    valid = [call for call in calls if not refusal(call)]
    return [Drawn(call, elements(call), seconds / len(valid)) for call in valid]


def elements(call: Call) -> int:
    return sum(tensor.numel() for tensor in call.tensors if tensor.requires_grad)


def timed(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def full_mode(call: Call) -> None:
    sample = SampleInput(call.args[0], args=call.args[1:], kwargs=call.kwargs)
    op = OpInfo("example", lambda _: [sample], op=call.function)
    for check in PLAIN_CHECKS:
        with suppress(RuntimeError):  # a failure is a verdict too
            check_op(op, check, "cpu", "float64", fast=False)


def rows(by_op: list[list[Drawn]]) -> Iterator[str]:
    for band, allowance in BANDS:
        ours, theirs, open_ones = [], [], 0
        # A round has one example of each op that reaches the band.
        for examples in zip_longest(*([d for d in drawn if d.elements in band] for drawn in by_op)):
            for call, _, drawing in filter(None, examples):
                if sum(theirs) < allowance:
                    start = time.process_time()
                    checks = worthwhile(call, tuple(NESTINGS))
                    open_ones += diagnose(call, checks, CHECK_SECONDS).status == "inconclusive"
                    ours.append(drawing + time.process_time() - start)
                    theirs.append(drawing + timed(partial(full_mode, call)))
        count, typical = len(ours), median(map(truediv, theirs, ours))
        rates = f"{count / sum(ours):.1f}", f"{count / sum(theirs):.2f}"
        cells = f"{band.start} to {band.stop - 1}", count, open_ones, *rates
        yield f"| {' | '.join(map(str, cells))} | {sum(theirs) / sum(ours):.1f}x | {typical:.1f}x |"


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    ops = [op for op in op_db if op.name.removeprefix("nn.functional.") in OPS]
    first = draw(ops[0])[0].call  # first uses import half of torch and of Hypothesis
    diagnose(first, tuple(NESTINGS))
    full_mode(first)
    print(
        "| Elements | Examples | Inconclusive | gradaudit, per second | Full mode, per second | Ratio | Median ratio |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for row in rows([draw(op) for op in ops]):
        print(row, flush=True)


if __name__ == "__main__":
    main()
