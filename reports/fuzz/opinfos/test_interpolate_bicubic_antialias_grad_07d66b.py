"""nn.functional.interpolate.bicubic_antialias: grad disagrees with finite differences.

output:     output at [0, 0, 0, 1]
input:      args[0] at [0, 0, 0, 0]
analytic:   0.007804866
numeric:    0  (atol 1e-05, rtol 0.001)

Found by `gradaudit fuzz` with torch 2.13.0+cpu.
"""

import torch

x0 = torch.tensor([0.9401, 0.4156], dtype=torch.float64).view((1, 1, 1, 2))
inputs = [x.requires_grad_() for x in [x0]]


def function(x0):
    return torch.nn.functional.interpolate(x0, scale_factor=1.01, mode="bicubic", antialias=True)


def test_finding():
    torch.manual_seed(0)
    torch.autograd.gradcheck(function, inputs, nondet_tol=1e-8)
