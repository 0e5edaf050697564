"""Times the checker against torch's full and fast modes, on right and on wrong gradients."""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from checker_common import Capped, cpu_cap, print_table, with_fault
from torch import Tensor

import gradaudit

Shapes = list[tuple[int, ...]]


class Mish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x * F.softplus(x).tanh()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        gate = F.softplus(x).tanh()
        return g * (gate + x * x.sigmoid() * (1 - gate * gate))


def solve(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.solve(a + len(a) * torch.eye(len(a), dtype=a.dtype, device=a.device), b)


def image(n: int) -> tuple[int, ...]:
    channels = 3 if n > 12 else 1
    return (1, channels, *[math.ceil(math.sqrt(n / channels))] * 2)


def filters(n: int) -> Shapes:
    return [image(n), (4, 3, 3, 3), (4,)] if n > 12 else [image(n), (1, 1, 2, 2)]


def heads(n: int) -> tuple[int, ...]:
    """One of query, key and value: sequences of at most 128 tokens."""
    count = math.ceil(n / 6144)
    return (count, math.ceil(n / 48 / count), 16) if n > 100 else (1, 2, 1)


# name: the function, and its input shapes for about n elements
OPS: dict[str, tuple[Callable[..., Tensor], Callable[[int], Shapes]]] = {
    "rfft2": (torch.fft.rfft2, lambda n: [image(n)]),
    "max_pool2d": (partial(F.max_pool2d, kernel_size=2, ceil_mode=True), lambda n: [image(n)]),
    "conv2d": (partial(F.conv2d, padding=1), filters),
    "linalg.solve": (solve, lambda n: [(math.isqrt(n),) * 2, (math.isqrt(n), 2)]),
    "attention": (F.scaled_dot_product_attention, lambda n: [heads(n)] * 3),
    "custom Function": (Mish.apply, lambda n: [(n,)]),
}


def spoil(gradient: Tensor) -> Tensor:
    """Flips the sign of the gradient's last half, or of all of a tiny one."""
    flat = gradient.flatten()
    kept = len(flat) // 2 if len(flat) > 12 else 0
    return torch.cat([flat[:kept], -flat[kept:]]).view(gradient.shape)


def broken(function: Callable[..., Tensor], order: int) -> Callable[..., Tensor]:
    """The function with a fault in its derivative of this order."""
    if order == 1:
        return lambda x, *rest: function(with_fault(x, spoil), *rest)
    return lambda x, *rest: function(with_fault(x, lambda g: with_fault(g, spoil)), *rest)


def seconds(check: Callable[[], bool], expected: bool, args: argparse.Namespace) -> float:
    # The clock of the whole process moves in coarse ticks around a CPU cap; that of the thread does not.
    clock = time.thread_time if args.cpu_time else time.perf_counter
    wait = torch.cuda.synchronize if args.device.startswith("cuda") else lambda: None
    wait()
    start = clock()
    verdict = check()
    wait()
    if verdict != expected:
        raise SystemExit(f"A check that should give {expected} gave {verdict}.")
    return clock() - start


def row(name: str, size: int, order: int, right: bool, args: argparse.Namespace) -> tuple[str, ...]:
    function, shapes = OPS[name]
    torch.manual_seed(args.seed)
    make = partial(torch.randn, dtype=torch.float64, device=args.device, requires_grad=True)
    inputs = [make(shape) for shape in shapes(size)]
    function = function if right else broken(function, order)
    entry = "gradcheck" if order == 1 else "gradgradcheck"
    options = {"raise_exception": False, "nondet_tol": 0.0 if args.device == "cpu" else 1e-10}
    ours = partial(getattr(gradaudit, entry), function, inputs, **options)
    full = partial(getattr(torch.autograd, entry), function, inputs, **options)

    # Fast mode is timed on right gradients only: on wrong ones it passes, or falls back to full mode.
    rivals = [ours]
    if right:
        rivals.append(partial(full, fast_mode=True))
    if size < 100:
        rivals.append(full)
    rounds = max(3, min(100, int(0.3 / min(seconds(ours, right, args) for _ in range(2)))))
    runs = [[seconds(check, right, args) for check in rivals] for _ in range(rounds)]
    own, *others = map(statistics.median, zip(*runs, strict=True))
    if size < 100:
        gain = f"{others[-1] / own:.1f}x"
    else:
        start = time.process_time() if args.cpu_time else time.perf_counter()
        gain = "-"  # its Jacobians would not fit in memory
        if size <= 20_000:
            with suppress(Capped), cpu_cap(args.cap):
                gain = ""
                gain = f"{seconds(full, right, args) / own:,.0f}x"
            spent = (time.process_time() if args.cpu_time else time.perf_counter()) - start
            gain = gain or f"> {spent / own:,.0f}x"
    elements = f"{sum(x.numel() for x in inputs):,}"
    return elements, f"{own * 1e3:,.1f}", gain, f"{own / others[0]:.2f}x" if right else "-"


def rows(args: argparse.Namespace) -> Iterator[tuple[Any, ...]]:
    for name in OPS:
        if fnmatch(name, args.ops):
            for size in args.sizes:
                for order in (1, 2):
                    passing, failing = (row(name, size, order, right, args) for right in (True, False))
                    yield name, passing[0], order, *passing[1:], *failing[1:3]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sizes", type=int, nargs="+", default=[4, 1500, 6000, 50_000])
    parser.add_argument("--ops", default="*", metavar="GLOB")
    parser.add_argument("--cap", type=float, default=2.0, help="CPU seconds for full mode; beyond, '>' marks a bound")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, for a busy machine")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    header = ["Op", "Elements", "Order", "Right: ms", "Speed-up on full", "Time over fast"]
    table = list(rows(args))
    print_table([*header, "Wrong: ms", "Speed-up on full"], table)
    over_fast = [float(row[5].removesuffix("x")) for row in table]
    print(
        f"Time over fast mode: the median is {statistics.median(over_fast):.2f}x and the worst {max(over_fast):.2f}x.\n"
    )
    device = torch.cuda.get_device_name() if args.device.startswith("cuda") else "one CPU thread"
    print(f"torch {torch.__version__}, {device}")


if __name__ == "__main__":
    main()
