"""linalg.det: grad disagrees with finite differences.

output:     output
input:      args[0] at [1, 1]
analytic:   0
numeric:    0.9401  (atol 1e-05, rtol 0.001)

Found by `gradaudit fuzz` with torch 2.13.0+cpu.
"""

import torch

x0 = torch.tensor([0.9401, 0.4156, 0.0, 0.0], dtype=torch.float64).view((2, 2))
inputs = [x.requires_grad_() for x in [x0]]


def function(x0):
    return torch.linalg.det(x0)


def test_finding():
    torch.manual_seed(0)
    torch.autograd.gradcheck(function, inputs, nondet_tol=1e-8)
