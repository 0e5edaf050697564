"""nn.functional.interpolate.lanczos: gradgrad disagrees with finite differences.

output:     the gradient of args[0] at [0, 0, 2, 0]
input:      the cotangent of output at [0, 0, 1, 0]
analytic:   -0.0722089919
numeric:    0.653840436  (atol 1e-05, rtol 0.001)

Found by `gradaudit fuzz` with torch 2.13.0+cpu.
"""

import torch

x0 = torch.tensor([0.9401, 0.4156, -0.0812, 0.8415, 0.29, 0.5823], dtype=torch.float64).view((1, 2, 3, 1))
x0 = x0.new_empty_strided((1, 2, 3, 1), (6, 1, 2, 2)).copy_(x0)
inputs = [x.requires_grad_() for x in [x0]]


def function(x0):
    return torch.nn.functional.interpolate(x0, size=(2, 1), mode="lanczos", antialias=True)


def test_finding():
    torch.manual_seed(0)
    torch.autograd.gradgradcheck(function, inputs, nondet_tol=1e-8)
