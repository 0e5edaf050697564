"""Plants one faulty backward among the custom Functions of a deep model, and counts how often the message names it."""

import argparse
import random
import re
from collections import Counter
from typing import Any

import torch
from checker_common import print_table
from torch import Tensor, nn

import gradaudit

FAULTS = {
    "5% too large": lambda g: g * 1.05,
    "halved": lambda g: g / 2,
    "negated": torch.neg,
    "last column lost": lambda g: torch.cat([g[:, :-1], 0 * g[:, -1:]], 1),
    "rolled": lambda g: g.roll(1, 0),
}


def activation(name: str, fault: Any, only: torch.dtype | None) -> type[torch.autograd.Function]:
    def forward(ctx: Any, x: Tensor) -> Tensor:
        if only not in (None, x.dtype):
            raise TypeError(f"{only} only")
        ctx.save_for_backward(x)
        return x + x.sin() / 2

    def backward(ctx: Any, g: Tensor) -> Tensor:
        return fault(g * (1 + ctx.saved_tensors[0].cos() / 2))

    return type(
        name, (torch.autograd.Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    )


class Layer(nn.Linear):
    def __init__(self, function: type[torch.autograd.Function]) -> None:
        super().__init__(16, 16)
        nn.init.orthogonal_(self.weight, 0.85)
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function.apply(super().forward(x))


def run(seed: int, entrance: str, dtype: torch.dtype, only: bool) -> str:
    choose = random.Random(seed)
    torch.manual_seed(seed)
    culprit, fault = choose.randrange(20), choose.choice(list(FAULTS.values()))
    faults = [fault if number == culprit else torch.clone for number in range(20)]
    layers = [Layer(activation(f"Layer{n}", each, dtype if only else None)) for n, each in enumerate(faults)]
    model, x = nn.Sequential(*layers).to(dtype), torch.randn(8, 16, dtype=dtype, requires_grad=True)
    try:
        getattr(gradaudit, entrance)(model, (x,))
    except gradaudit.GradientMismatch as error:
        named = set(re.findall(r"Layer\d+", str(error)))
        return "another" if named - {f"Layer{culprit}"} else "named" if named else "none"
    except gradaudit.Inconclusive:
        pass
    return "missed"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    runs = parser.parse_args().runs
    torch.set_num_threads(1)
    rows = []
    for entrance, dtype, only in [
        ("gradcheck", torch.float64, False),
        ("check_grads", torch.float64, False),
        ("check_grads", torch.float32, False),
        ("check_grads", torch.float32, True),
        ("check_grads", torch.bfloat16, False),
        ("check_grads", torch.bfloat16, True),
    ]:
        counts = Counter(run(seed, entrance, dtype, only) for seed in range(runs))
        kind = str(dtype).removeprefix("torch.") + (" only" if only else "")
        rows.append([f"`{entrance}`", kind, runs, *(counts[each] for each in ("named", "none", "another", "missed"))])
    print_table(["Entrance", "Dtype", "Runs", "Named it", "Named none", "Named another", "Not failed"], rows)
