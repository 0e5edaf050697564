"""Keeps steps wider than eps inside what may be the function's domain.

On the CPU a kernel refuses a value with an exception. On a GPU it asserts, and the process loses the device.
"""

import torch
from torch import Tensor

from gradaudit.check.differences.layout import Layout, part

_EDGES = (-1.0, 0.0, 1.0)


def refusal_is_fatal(device: torch.device) -> bool:
    return device.type != "cpu"


def safe_steps(position: Tensor, columns: Layout, eps: float) -> Tensor:
    """Gives each coordinate half the way to the nearest edge that its whole tensor keeps clear of; at least eps."""
    position = position.cpu()
    steps = torch.full_like(position, torch.inf)
    for span in filter(None, columns.spans):
        values = part(position, span)
        low, high = (end.item() for end in values.aminmax())
        for edge in _EDGES:
            if edge + eps <= low or high <= edge - eps:  # full mode's own step crosses a nearer one
                part(steps, span).clamp_(max=(values - edge).abs_().div_(2))
    return steps.clamp_(min=eps)
