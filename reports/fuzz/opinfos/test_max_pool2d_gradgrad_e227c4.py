"""nn.functional.max_pool2d: gradgrad raises on arguments that the op accepts.

Found by `gradaudit fuzz` with torch 2.13.0+cpu.
"""

import torch

x0 = torch.tensor([-0.4], dtype=torch.float64).view((1, 1, 1, 1))
inputs = [x.requires_grad_() for x in [x0]]


def function(x0):
    return torch.nn.functional.max_pool2d(x0, (1, 2), (1, 1), (0, 1), (1, 2))


def test_finding():
    torch.manual_seed(0)
    torch.autograd.gradgradcheck(function, inputs, nondet_tol=1e-8)
