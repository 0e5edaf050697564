"""Times the checker against fast mode where finite differences are poor, and plants a wrong entry in each case.

Exits with 1 if a right gradient fails or a wrong one passes.
"""

import argparse
import random
import statistics
import sys
import time
import warnings
from fnmatch import fnmatch
from functools import partial

import torch
from checker_cases import EXACT, NOISY, build, with_wrong_entry, worst_row
from checker_common import Capped, cpu_cap, fast_mode, print_table

import gradaudit


def timed(check):
    start = time.thread_time()
    verdict = check()
    return time.thread_time() - start, verdict


def planted(function, inputs, options, seed):
    """Gives four wrong twins: in a random row and in the noisiest, at a random entry and at one that is not zero."""
    rng = random.Random(seed)
    for row in (rng.randrange(function(*inputs).numel()), worst_row(function, inputs)):
        for zero in (True, False):
            yield with_wrong_entry(function, inputs, options, row, rng, zero=zero)


def measure(case, seed, args, **mode):
    function, inputs, options = build(case, seed)
    calls = []

    def check(function):
        try:
            with cpu_cap(args.cap):
                return gradaudit.gradcheck(function, inputs, raise_exception=False, **options, **mode)
        except Capped:
            return None

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        verdict = check(lambda *xs: calls.append(1) or function(*xs))
        weak = any(warning.category is gradaudit.check.WeakCheckWarning for warning in caught)
        rivals = partial(check, function), partial(fast_mode, function, inputs, **options)
        runs = [[timed(rival)[0] for rival in rivals] for _ in range(args.repeats if verdict else 1)]
        twins = [check(twin) for twin in planted(function, inputs, options, seed)] if args.faults else []
    ours, fast = map(statistics.median, zip(*runs, strict=True))
    result = {True: "weak pass" if weak else "pass", False: "fail", None: "stopped"}[verdict]
    return result, len(calls), ours, ours / fast, twins.count(False), len(twins)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", default="*", metavar="GLOB")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cap", type=float, default=120, help="CPU seconds for one check")
    parser.add_argument("--fast-mode", action="store_true", help="have the exact cases ask for fast mode too")
    parser.add_argument("--no-faults", dest="faults", action="store_false")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for check in (gradaudit.gradcheck, fast_mode):  # the first call imports much
        check(torch.sin, torch.randn(99, dtype=torch.float64, requires_grad=True))
    header = ["Case", "Verdict", "Forward calls", "ms", "Time over fast", "Wrong entries caught"]
    results = {}

    def rows(cases, **mode):
        for name in (name for name in cases if fnmatch(name, args.cases)):
            verdict, calls, seconds, ratio, caught, faults = results[name] = measure(
                cases[name], args.seed, args, **mode
            )
            yield name, verdict, calls, f"{seconds * 1e3:,.0f}", f"{ratio:.1f}x", f"{caught} of {faults}"

    print_table(header, rows(EXACT, fast_mode=args.fast_mode))
    exact = list(results.values())
    if ratios := [row[3] for row in exact]:
        print(f"Time over fast mode: the median is {statistics.median(ratios):.1f}x, the worst {max(ratios):.1f}x.\n")
    print_table(header, rows(NOISY, fast_mode=True))
    return int(any(verdict != "pass" or caught < faults for verdict, *_, caught, faults in exact))


if __name__ == "__main__":
    sys.exit(main())
