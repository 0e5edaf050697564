"""Compares the checker's verdicts and CPU time with full mode's on the samples of torch's op_db.

Runs `grad` and `gradgrad` in float64 and complex128, with the options of torch's slow-gradcheck job.
Full mode's results are kept in the cache folder, so a second run pays only for the checker.
Exits with 1 if the checker fails a sample that full mode passes, or passes one that it fails at other steps too.
"""

import argparse
import gc
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from checker_common import Capped, cpu_cap, print_table
from torch.autograd.gradcheck import GradcheckError

import gradaudit
from gradaudit.tensors.trees import flatten

DTYPES = {"float64": torch.float64, "complex128": torch.complex128}
ENDED = ("pass", "fail", "error")
# Steps at which full mode is no longer misled by the rounding of large values, or by a kink close by.
EXCUSED = {eps: f"pass, as full mode does at eps={eps:g}" for eps in (1e-4, 1e-3, 1e-2, 1e-8)}

Case = tuple[str, str, str]  # op, dtype, check
Function = Callable[..., Any]
Tensors = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Result:
    outcome: str  # one of ENDED, or: capped, too_large, crash
    seconds: float = 0.0
    floor: float = 0.0  # for full mode: the calls it cannot avoid, at the speed of the fastest one timed
    message: str = ""


def samples(op: Any, dtype: torch.dtype) -> list[Any]:
    from torch.testing._internal.common_utils import set_rng_seed

    set_rng_seed(0)
    conjugated = op.test_conjugated_samples and dtype.is_complex
    return list(
        op.sample_inputs("cpu", dtype, requires_grad=True, include_conjugated_inputs=conjugated, small_inputs_only=True)
    )


def bind(op: Any, sample: Any) -> tuple[Function, Tensors]:
    """The sample as a function of its differentiable tensors."""
    leaves, nest = flatten(((sample.input, *sample.args), sample.kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    given = tuple(leaves[i] for i in places)
    original = nest(leaves)

    def function(*inputs: torch.Tensor) -> Any:
        args, kwargs = original
        if any(a is not b for a, b in zip(inputs, given, strict=True)):
            swapped = dict(zip(places, inputs, strict=True))
            args, kwargs = nest([swapped.get(i, leaf) for i, leaf in enumerate(leaves)])
        output = op.gradcheck_wrapper(op.get_op(), *args, **kwargs)
        return sample.output_process_fn_grad(output) if sample.output_process_fn_grad else output

    return function, given


def differentiable(output: Any) -> Tensors:
    return tuple(o for o in (output if isinstance(output, tuple | list) else [output]) if o.requires_grad)


def full_mode_floor(function: Function, inputs: Tensors, cotangents: Tensors | None) -> float:
    """Seconds for two forwards per input number and two backwards per output number."""

    def gradient(*_: torch.Tensor) -> Tensors:
        outputs = differentiable(function(*inputs))
        grads = torch.autograd.grad(outputs, inputs, cotangents, create_graph=True, allow_unused=True)
        return tuple(g for g in grads if g is not None)

    def fastest(call: Callable[[], object]) -> float:
        times = []
        for _ in range(3):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return min(times)

    def numbers(tensors: Tensors) -> int:
        return sum(t.numel() * (1 + t.is_complex()) for t in tensors)

    checked, leaves = (function, inputs) if cotangents is None else (gradient, inputs + cotangents)
    outputs = differentiable(checked(*inputs))
    passes = 1 + any(o.is_complex() for o in outputs)
    floor = 2 * passes * numbers(leaves) * fastest(lambda: checked(*inputs))
    for o in outputs:
        ones = torch.ones_like(o)
        floor += (2 * numbers((o,))) * fastest(
            lambda o=o, ones=ones: torch.autograd.grad(o, leaves, ones, retain_graph=True, allow_unused=True)
        )
    return floor


def cotangent(output: torch.Tensor, index: int, strided: bool) -> torch.Tensor:
    """The same values in either layout."""
    like = {"dtype": output.dtype, "device": "cpu", "noncontiguous": index % 2 == 1}
    values = torch.testing.make_tensor(output.shape, low=-1, high=1, **like).contiguous()
    if strided and values.numel() > 1:
        values = torch.stack([values, values], -1)[..., 0].detach()
    return values.requires_grad_()


def run_sample(engine: str, op: Any, check: str, index: int, sample: Any, cap: float) -> Result:
    """torch's suite runs gradgrad twice, with contiguous and with strided cotangents of the same values.

    So does the checker here. Full mode, which takes far longer, alternates between the two.
    """
    layouts = [index % 2 == 1] if engine == "full" or check == "grad" else [False, True]
    results = []
    for strided in layouts:
        results.append(run_check(engine, op, check, index, sample, strided, cap))
        if results[-1].outcome == "capped":
            break
    outcome = "/".join(dict.fromkeys(result.outcome for result in results))
    return replace(results[0], outcome=outcome, seconds=sum(result.seconds for result in results))


def run_check(
    engine: str, op: Any, check: str, index: int, sample: Any, strided: bool, cap: float, eps: float = 1e-6
) -> Result:
    module: Any = torch.autograd if engine == "full" else gradaudit
    options = {"check_grad_dtypes": True, "nondet_tol": op.gradcheck_nondet_tol, "eps": eps}
    batched = op.check_batched_grad if check == "grad" else op.check_batched_gradgrad
    start, floor, message = time.process_time(), 0.0, ""
    try:
        function, inputs = bind(op, sample)
        cotangents = None
        if check == "gradgrad":
            outputs = differentiable(function(*inputs))
            torch.manual_seed(index)
            cotangents = tuple(cotangent(output, index, strided) for output in outputs)
        if engine == "full" and (floor := full_mode_floor(function, inputs, cotangents)) > cap / 2:
            return Result("too_large", floor=floor)  # full mode's own bookkeeping doubles the floor
    except Exception:
        pass  # the check below meets the same error
    try:
        start = time.process_time()
        with cpu_cap(cap):
            if check == "grad":
                module.gradcheck(function, inputs, check_batched_grad=batched, **options)
            else:
                module.gradgradcheck(function, inputs, cotangents, check_batched_grad=batched, **options)
        outcome = "pass"
    except Capped:
        outcome = "capped"
    except Exception as error:
        outcome, message = "fail" if isinstance(error, GradcheckError) else "error", str(error)[:200]
    return Result(outcome, time.process_time() - start, floor, message)


def read(path: Path) -> dict[int, Result]:
    """A sample is written as a crash before it runs; its real result, written later, replaces that."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {index: Result(**result) for index, result in map(json.loads, lines)}


def result_file(cache: Path, case: Case, engine: str) -> Path:
    return cache / f"{'-'.join(case)}.{engine}"


def excuse(op: Any, check: str, index: int, sample: Any) -> str:
    """Says at which other step full mode passes a sample that it fails at its own."""
    for eps, outcome in EXCUSED.items():
        if run_check("full", op, check, index, sample, False, 60, eps).outcome == "pass":
            return outcome
    return "pass"


def run_case(op: Any, case: Case, cache: Path, args: argparse.Namespace) -> None:
    made = samples(op, DTYPES[case[1]])
    for engine, cap in (("full", args.cap), ("ours", max(3, args.cap))):
        path = result_file(cache, case, engine)
        done, full = read(path), read(result_file(cache, case, "full"))
        with path.open("a", buffering=1) as file:
            for index, sample in enumerate(made):
                if index not in done and (not args.slice or index in (0, 3, 8)):
                    print(json.dumps([index, {"outcome": "crash"}]), file=file)
                    result = run_sample(engine, op, case[2], index, sample, cap)
                    if engine == "ours" and result.outcome == "pass" and full[index].outcome == "fail":
                        result = replace(result, outcome=excuse(op, case[2], index, sample))
                    print(json.dumps([index, asdict(result)]), file=file)
                    if result.outcome == "capped" and engine == "full":
                        os._exit(2)  # full mode leaves an input perturbed, so the samples must be made anew


def run_cases(selected: list[tuple[Any, Case]], cache: Path, args: argparse.Namespace) -> None:
    """Runs them in a child, and in another from where that one died."""
    context = multiprocessing.get_context("fork")
    position = context.Value("i", 0, lock=False)

    def work() -> None:
        for op, case in selected[position.value :]:
            run_case(op, case, cache, args)
            position.value += 1

    while position.value < len(selected):
        child = context.Process(target=work)
        child.start()
        child.join()
        if child.exitcode == 1:
            raise SystemExit(f"Could not make the samples of {selected[position.value][1]}.")


def cases(patterns: list[str]) -> Iterator[tuple[Any, Case]]:
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        if op.supports_autograd and any(fnmatch(op.full_name, pattern) for pattern in patterns):
            for name, dtype in DTYPES.items():
                if dtype in op.supported_backward_dtypes("cpu"):
                    for check in ("grad", "gradgrad")[: 1 + op.supports_gradgrad]:
                        yield op, (op.full_name, name, check)


def summarise(pairs: dict[Case, list[tuple[Result, Result]]], pinned: set[Case]) -> int:
    """Prints the tables and returns the number of disagreements."""
    counts = Counter((full.outcome, ours.outcome) for rows in pairs.values() for full, ours in rows)
    print_table(["Full mode", "gradaudit", "Samples"], [(*key, f"{n:,}") for key, n in counts.most_common()])
    differing: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for (op, _, check), rows in pairs.items():
        for full, ours in rows:
            if full.outcome != ours.outcome and (full.outcome in ENDED or ours.outcome != "pass"):
                differing[full.outcome, ours.outcome, op][check] += 1
    print_table(
        ["Full mode", "gradaudit", "Op", "grad", "gradgrad"],
        [(*key, n["grad"], n["gradgrad"]) for key, n in sorted(differing.items())],
    )
    table = []
    for name, chosen in (("Pinned ops", pinned), ("All ops", set(pairs))):
        rows = [row for case in chosen for row in pairs[case]]
        spent = sum(ours.seconds for _, ours in rows)
        timed = sum(full.seconds for full, _ in rows)
        bound = timed + sum(full.floor for full, _ in rows if full.outcome == "too_large")
        second = [full for case in chosen if case[2] == "gradgrad" for full, _ in pairs[case]]
        bound += sum(full.floor for full in second)
        table.append(
            (name, len(chosen), f"{len(rows) + len(second):,}", *(f"{s:,.0f} s" for s in (spent, timed, bound)))
        )
    print_table(["", "Cases", "Checks", "gradaudit", "Full mode, timed", "Full mode, at least"], table)
    judged = [(full, ours) for full, ours in counts.elements() if full in ("pass", "fail")]
    return sum(ours != full and ours not in EXCUSED.values() for full, ours in judged)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", default=["*"], metavar="GLOB")
    parser.add_argument("--slice", type=int, metavar="N", help="N seeded cases, three samples of each at most")
    parser.add_argument("--cap", type=float, default=1.0, help="CPU seconds for full mode on one sample")
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "gradaudit-op-db")
    args = parser.parse_args()
    os.environ["PYTORCH_TEST_WITH_SLOW_GRADCHECK"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    selected = list(cases(args.ops))
    if args.slice:
        selected = random.Random(0).sample(selected, args.slice)
    for module in (torch.autograd, gradaudit):  # the first call imports much
        module.gradgradcheck(torch.sin, torch.ones(9, dtype=torch.float64, requires_grad=True))
    cache = args.cache / f"{torch.__version__}-cap-{args.cap}"
    cache.mkdir(parents=True, exist_ok=True)
    for _, case in selected:
        result_file(cache, case, "ours").unlink(missing_ok=True)
    gc.freeze()  # keeps collections from walking the database, in the timed checks
    run_cases(selected, cache, args)
    pairs = {}
    for _, case in selected:
        full, ours = (read(result_file(cache, case, engine)) for engine in ("full", "ours"))
        pairs[case] = [(full[index], result) for index, result in ours.items()]
    return int(summarise(pairs, {case for op, case in selected if op.gradcheck_fast_mode}) > 0)


if __name__ == "__main__":
    sys.exit(main())
