"""Runs `check_grads` on every sample of torch's `module_db`, in training and in evaluation."""

import argparse
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatch
from typing import Any

import torch
from checker_common import print_table
from torch.testing._internal.common_modules import module_db

from gradaudit import GradientMismatch, Inconclusive, check_grads
from gradaudit.tensors.trees import tensors_in

OUTCOMES = ("pass", "no gradient", "no kernel", "inconclusive", "mismatch", "error")


def calls(info: Any, dtype: torch.dtype) -> Iterator[tuple[str, torch.nn.Module, tuple[Any, ...], dict[str, Any]]]:
    for training in (True, False) if info.train_and_eval_differ else (True,):
        torch.manual_seed(0)
        samples = info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=True, training=training)
        for number, sample in enumerate(samples):
            if sample.forward_input is not None:
                made, given = sample.constructor_input, sample.forward_input
                module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
                yield f"{number} {sample.desc} {'train' if training else 'eval'}", module, given.args, given.kwargs


def outcome(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, str]:
    try:
        outputs = [y for y in tensors_in(module(*clone(args), **kwargs)) if y.requires_grad]
        if not outputs:
            return "no gradient", ""
        torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs], retain_graph=True)
    except RuntimeError:
        return "no kernel", ""
    try:
        check_grads(module, args, kwargs, time_limit=60)
    except GradientMismatch as error:
        return "mismatch", str(error)
    except Inconclusive as error:
        return "inconclusive", str(error)
    except Exception as error:
        return "error", repr(error)
    return "pass", ""


def clone(args: tuple[Any, ...]) -> list[Any]:
    return [each.clone() if isinstance(each, torch.Tensor) else each for each in args]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modules", nargs="+", default=["*"], help="patterns such as nn.Conv*")
    parser.add_argument("--dtypes", nargs="+", default=["float64", "float32", "bfloat16"])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    chosen = [info for info in module_db if any(fnmatch(info.name, pattern) for pattern in arguments.modules)]
    rows = []
    for dtype in arguments.dtypes:
        counts, started = Counter[str](), time.process_time()
        for info in chosen:
            for name, *call in calls(info, getattr(torch, dtype)):
                found, message = outcome(*call)
                counts[found] += 1
                if message:
                    print(f"{info.name} {name} {dtype}: {found}\n  {message}", flush=True)
        rows.append([dtype, len(chosen), *(counts[each] for each in OUTCOMES), f"{time.process_time() - started:.0f}"])
    print_table(["Dtype", "Modules", *(each.capitalize() for each in OUTCOMES), "CPU seconds"], rows)


if __name__ == "__main__":
    main()
