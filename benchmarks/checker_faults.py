"""Plants faults in right gradients, and counts how many the checker and torch's fast mode catch.

Each fault's size is known in closed form, so full mode is not needed to say which exceed torch's tolerance.
Exits with 1 if the checker misses one of those.
"""

import argparse
import random
import sys
from collections import Counter
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from checker_common import fast_mode, print_table
from torch import Tensor

import gradaudit
from gradaudit.check.differences.draws import LIGHT, Draws
from gradaudit.check.methods.bounds import BOUNDS, LOOSEST, MOST_DIRECTIONS

ATOL, RTOL = 1e-5, 1e-3
SHAPES = [(2, 3), (8, 12), (32, 48), (100, 100), (250, 400)]
Function = Callable[[Tensor], Tensor]
Spoiler = Callable[[Tensor, Tensor], Tensor]  # the cotangent and the right gradient, both flat -> a wrong one


def blur(x: Tensor) -> Tensor:
    kernel = torch.arange(1, 10, dtype=x.dtype).view(1, 1, 3, 3) / 45
    return F.conv2d(x[None], kernel, padding=1)[0]


OPS: dict[str, tuple[Function, torch.dtype]] = {
    "tanh": (torch.tanh, torch.float64),
    "softmax": (lambda x: x.softmax(-1), torch.float64),
    "layer_norm": (lambda x: F.layer_norm(x, x.shape[-1:]), torch.float64),
    "conv2d": (blur, torch.float64),
    "max_pool1d": (lambda x: F.max_pool1d(x, 2), torch.float64),
    "gram": (lambda x: x @ x.T / x.shape[1], torch.float64),
    "fft": (lambda x: torch.fft.fft(x, norm="ortho"), torch.complex128),
    "complex sin": (torch.sin, torch.complex128),
}
FAULTS = ["one entry", "one entry, barely", "two entries, barely", "swap", "edge", "scale", "sign", "conjugate", "zero"]
FAULTS += ["skips rows by their first tile", "skips blocks by their first row", "skips all by its whole tiles"]
PATTERNS = {  # of errors that cancel most easily
    "one entry": [[1]],
    "two opposite entries in a row": [[1, -1]],
    "two equal entries in a column": [[1], [1]],
    "two opposite entries, apart": [[1, 0], [0, -1]],
    "two rows that swap two entries": [[1, -1], [-1, 1]],
    "three entries in a row": [[1, 1, -2]],
    "three rows that rotate three entries": [[1, -1, 0], [0, 1, -1], [-1, 0, 1]],
}


def spoiled(function: Function, spoil: Spoiler) -> Function:
    class Spoiled(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            with torch.enable_grad():
                ctx.x = x.detach().requires_grad_()
                ctx.y = function(ctx.x)
            return ctx.y.detach()

        @staticmethod
        def backward(ctx: Any, g: Tensor) -> Tensor:
            (right,) = torch.autograd.grad(ctx.y, ctx.x, g, retain_graph=True)
            return spoil(g.flatten(), right.flatten()).view(right.shape)

    return Spoiled.apply


def skipping(kind: str, y: Tensor, x: Tensor) -> Spoiler:
    """Leaves out the cotangents that look empty to a test which misses the tail."""
    height, width = y.shape
    tile = 1 << (width - 1).bit_length() - 1 if width > 1 else 1

    def spoil(g: Tensor, right: Tensor) -> Tensor:
        g = g.view(y.shape)
        seen = {
            "skips rows by their first tile": g[:, :tile].ne(0).any(1, keepdim=True),
            "skips blocks by their first row": g[::2].ne(0).any(1).repeat_interleave(2)[:height, None],
            "skips all by its whole tiles": g[:, :tile].ne(0).any(),
        }
        return torch.autograd.grad(y, x, g * seen[kind], retain_graph=True)[0].flatten()

    return spoil


def plant(kind: str, function: Function, x: Tensor, rng: random.Random) -> tuple[Spoiler, bool]:
    """The fault, and whether it puts an entry of one chosen row outside the tolerance."""
    y = function(x)
    row = rng.randrange(y.numel())
    if kind == "edge" or kind.startswith("skips"):
        row = y.numel() - 1
    unit = torch.zeros(y.numel(), dtype=y.dtype)
    unit[row] = 1
    exact = torch.autograd.grad(y, x, unit.view(y.shape), retain_graph=True)[0].flatten()
    tolerance = ATOL + RTOL * exact.abs()
    here, there = rng.sample(range(x.numel()), 2)
    if kind == "swap":
        here = int(exact.abs().argmax())
    errors = torch.zeros_like(exact)
    errors[here] = tolerance[here] * (1.05 if "barely" in kind else 10 ** rng.uniform(0.5, 5))
    if kind == "two entries, barely":  # equal and opposite, so that they can cancel
        errors[here] = 1.05 * tolerance[[here, there]].max()
        errors[there] = -errors[here]
    order = torch.arange(x.numel())
    order[[here, there]] = order[[there, here]]
    inside = torch.ones(x.shape, dtype=torch.float64)
    inside[-1] = inside[:, -1] = 0
    scale = rng.choice([0.5, 0.99, 1.01, 2.0])
    spoilers: dict[str, Spoiler] = {
        "swap": lambda g, right: right[order],
        "edge": lambda g, right: right * inside.flatten(),
        "scale": lambda g, right: right * scale,
        "sign": lambda g, right: -right,
        "conjugate": lambda g, right: right.conj().resolve_conj(),
        "zero": lambda g, right: right * 0,
    }
    if kind.startswith("skips"):
        spoilers[kind] = skipping(kind, y, x)
    spoil = spoilers.get(kind, lambda g, right: right + g[row] * errors)
    return spoil, bool(((spoil(unit, exact) - exact).abs() > 1.01 * tolerance).any())


def misses(errors: Tensor, trials: int) -> int:
    """Counts the probes that pass a block of errors, given in `atol`, with the weights and bounds that are in use."""
    draws = Draws(int(torch.randint(2**31, ())), torch.device("cpu"))
    height, width = errors.shape
    directions, cotangents, passed = [], [], 0
    for count in range(1, MOST_DIRECTIONS + 1):
        for drawn, size in ((directions, width), (cotangents, height)):
            # Longer than any table, so that the trials are independent.
            drawn.append(draws.weights(max(trials * size, 2**18), light=count <= LIGHT)[: trials * size].view(-1, size))
        if count > 1 and count in BOUNDS:
            products = torch.stack(cotangents, 1) @ errors @ torch.stack(directions, 2)
            residuals = products.abs().amax((1, 2))
            passed += int((residuals <= BOUNDS[count]).sum())
            undecided = (residuals > BOUNDS[count]) & (residuals <= LOOSEST)
            directions, cotangents = ([each[undecided] for each in drawn] for drawn in (directions, cotangents))
            if not (trials := int(undecided.sum())):
                break
    return passed


def miss_rates(millions: int) -> None:
    rows = []
    for name, pattern in PATTERNS.items():
        errors = torch.tensor(pattern, dtype=torch.float64)
        rates = (sum(misses(size * errors, 10**6) for _ in range(millions)) / millions for size in (1, 3, 10))
        rows.append((name, *(f"{rate:.2f}" for rate in rates)))
    print_table(["Misses in a million, by each entry's error", "1 x atol", "3 x atol", "10 x atol"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--millions", type=int, default=30, help="of simulated probes, for each pattern and size")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    rng = random.Random(args.seed)
    planted: Counter[str] = Counter()
    ours: Counter[str] = Counter()
    fast: Counter[str] = Counter()
    for kind, shape, (function, dtype), _ in product(FAULTS, SHAPES, OPS.values(), range(args.repeats)):
        x = torch.randn(shape, dtype=dtype, requires_grad=True)
        spoil, exceeds = plant(kind, function, x, rng)
        if exceeds:
            wrong, groups = spoiled(function, spoil), [kind, f"{x.numel():,} elements", "all"]
            planted.update(groups)
            if not gradaudit.gradcheck(wrong, x, raise_exception=False):
                ours.update(groups)
            if not fast_mode(wrong, x):
                fast.update(groups)
    names = [*FAULTS, *(f"{a * b:,} elements" for a, b in SHAPES), "all"]
    print_table(["Faults", "Planted", "gradaudit", "Fast mode"], [(n, planted[n], ours[n], fast[n]) for n in names])
    miss_rates(args.millions)
    return int(ours["all"] < planted["all"])


if __name__ == "__main__":
    sys.exit(main())
