"""Plants faults in kernels that take one short dtype only, and checks each beside its right twin."""

import argparse
import random
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from checker_common import print_table
from torch import Tensor

from gradaudit import GradientMismatch, Inconclusive, check_grads

Formula = Callable[..., Tensor]
Spoil = Callable[[Tensor], Tensor]
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FAULTS = ("scale", "missing term", "last tile")


class Op(NamedTuple):
    """`formula(cut, ...)` passes one of its terms through `cut`, which may detach it."""

    formula: Formula
    shapes: Callable[[int, int], Sequence[tuple[int, ...]]]  # for so many rows and columns


def layer_norm(cut: Spoil, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    centred = x - cut(x.mean(-1, keepdim=True))
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * (1 + weight / 4) + bias


def attention(cut: Spoil, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return (scores - cut(scores.logsumexp(-1, keepdim=True))).exp() @ v


def rotary(cut: Spoil, x: Tensor) -> Tensor:
    angles = torch.arange(x.numel()).view(x.shape)
    return x * angles.cos() + cut(x.roll(x.shape[-1] // 2, -1)) * angles.sin()


def matrix(rows: int, columns: int) -> list[tuple[int, ...]]:
    return [(rows, columns)]


OPS = {
    "silu": Op(lambda cut, x: x * cut(x.sigmoid()), matrix),
    "swiglu": Op(lambda cut, a, b: a * cut(a.sigmoid()) * b, lambda r, c: [(r, c)] * 2),
    "squared relu": Op(lambda cut, x: x.relu() * cut(x.relu()), matrix),
    "rotary": Op(rotary, matrix),
    "softmax": Op(lambda cut, x: (x - cut(x.logsumexp(-1, keepdim=True))).exp(), matrix),
    "rms norm": Op(
        lambda cut, x, w: x * cut(x.square().mean(-1, keepdim=True)).rsqrt() * w, lambda r, c: [(r, c), (c,)]
    ),
    "layer norm": Op(layer_norm, lambda r, c: [(r, c), (c,), (c,)]),
    "linear and gelu": Op(
        lambda cut, x, w: (z := x @ w / len(w) ** 0.5) * cut(torch.special.ndtr(z)), lambda r, c: [(r, c), (c, 48)]
    ),
    "linear and relu": Op(lambda cut, x, w: (x @ w / len(w) ** 0.5).relu() + cut(x), lambda r, c: [(r, c), (c, c)]),
    "convolution": Op(
        lambda cut, x, w: F.conv1d(x, w, padding=1, groups=len(w)) + cut(x), lambda r, c: [(2, r, c), (r, 1, 3)]
    ),
    "running sum": Op(lambda cut, x: x.cumsum(-1) * cut(x.sigmoid()), matrix),
    "cross entropy": Op(lambda cut, x: cut(x.logsumexp(-1)) - x[:, -1], matrix),
    "attention": Op(attention, lambda r, c: [(2, r, min(c, 64))] * 3),
}


def kernel(
    dtype: torch.dtype, op: Op, *, cut: Spoil = lambda t: t, index: int = 0, spoil: Spoil = lambda g: g
) -> Formula:
    """Takes this dtype only and adds up in float32. `spoil` changes the gradient of input `index`."""

    class Kernel(torch.autograd.Function):
        passes = 0

        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> Tensor:
            Kernel.passes += 1
            if inputs[0].dtype != dtype:
                raise TypeError(f"{dtype} only")
            ctx.save_for_backward(*inputs)
            return op.formula(cut, *(x.float() for x in inputs)).to(dtype)

        @staticmethod
        def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, ...]:
            Kernel.passes += 1
            with torch.enable_grad():
                wide = [x.detach().float().requires_grad_() for x in ctx.saved_tensors]
                gradients = list(torch.autograd.grad(op.formula(cut, *wide), wide, cotangent.float()))
            gradients[index] = spoil(gradients[index].contiguous())
            return tuple(gradient.to(dtype) for gradient in gradients)

    return Kernel.apply


def planted(fault: str, shapes: Sequence[tuple[int, ...]], choose: random.Random) -> dict[str, Any]:
    if fault == "missing term":
        return {"cut": Tensor.detach}
    index = choose.randrange(len(shapes))
    if fault == "scale":
        factor = choose.choice([0.95, 1.05, 0.95, 1.05, 0.9, 1.1, 1.3, 0.5, 2.0])
        return {"index": index, "spoil": lambda g: g * factor}
    axis = choose.choice([None, *(axis for axis, size in enumerate(shapes[index]) if size > 16)])
    tile, factor = choose.choice([8, 16, 32]), choose.choice([0.0, 0.0, -1.0, 0.5, 2.0])

    def spoil(gradient: Tensor) -> Tensor:
        gradient = gradient.clone()
        along = gradient.view(-1) if axis is None else gradient.movedim(axis, 0)
        along[-(len(along) % tile or tile) :] *= factor
        return gradient

    return {"index": index, "spoil": spoil}


def verdict(function: Formula, inputs: Sequence[Tensor], **options: Any) -> str:
    try:
        check_grads(function, inputs, **options)
    except GradientMismatch:
        return "wrong"
    except Inconclusive:
        return "inconclusive"
    return "right"


def sweep(count: int, seed: int, with_reference: bool) -> None:
    tally: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    passes, seconds = [], []
    for number in range(count):
        choose = random.Random(f"{seed} {number}")
        torch.manual_seed(choose.getrandbits(32))
        name, dtype, fault = choose.choice(list(OPS)), DTYPES[number % 3], FAULTS[number // 3 % 3]
        op = OPS[name]
        shapes = op.shapes(choose.choice([4, 17, 64, 130]), choose.choice([16, 33, 100, 256]))
        inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
        options = {"reference": lambda *xs, op=op: op.formula(lambda t: t, *xs)} if with_reference else {}
        twin, started = kernel(dtype, op), time.process_time()
        right = verdict(twin, inputs, **options)
        seconds.append(time.process_time() - started)
        passes.append(twin.__self__.passes)
        wrong = verdict(kernel(dtype, op, **planted(fault, shapes, choose)), inputs, **options)
        for key in ((str(dtype).removeprefix("torch."), fault), ("all", "")):
            tally[key].update(["planted", f"fault {wrong}", f"twin {right}"])
        if (right, wrong) != ("right", "wrong"):
            print(f"{number}: {name} {shapes} {dtype} {fault}: the fault is {wrong}, its twin {right}")
    columns = ["planted", "fault wrong", "fault inconclusive", "twin wrong", "twin inconclusive"]
    header = ["Dtype", "Fault", "Planted", "Caught", "Inconclusive", "False alarms", "Twins inconclusive"]
    print_table(header, [[*key, *(counts[column] for column in columns)] for key, counts in sorted(tally.items())])
    milliseconds = 1000 * statistics.median(seconds)
    print(f"A right kernel takes a median of {statistics.median(passes):g} passes and {milliseconds:.0f} ms.\n")


def real_size() -> None:
    op = Op(lambda _, q, k, v: F.scaled_dot_product_attention(q, k, v), lambda *_: [])
    inputs = [torch.randn(4, 8, 512, 64).bfloat16().requires_grad_() for _ in range(3)]
    rows = []
    for reference in (None, F.scaled_dot_product_attention):
        for factor in (1.0, 1.05):
            function, started = (
                kernel(torch.bfloat16, op, spoil=lambda g, factor=factor: g * factor),
                time.process_time(),
            )
            found = verdict(function, inputs, reference=reference)
            seconds = f"{time.process_time() - started:.1f}"
            rows.append(["yes" if reference else "no", factor, found, function.__self__.passes, seconds])
    print_table(["Reference", "Factor on dq", "Verdict", "Passes", "CPU seconds"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--reference", action="store_true", help="check against the plain formula")
    parser.add_argument("--attention", action="store_true", help="count the passes for bfloat16 attention instead")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(arguments.seed)
    if arguments.attention:
        real_size()
    else:
        sweep(arguments.count, arguments.seed, arguments.reference)
