"""linalg.slogdet: bwgrad_fwgrad disagrees with finite differences.

output:     the tangent of output[1]
input:      args[0] at [0, 0]
analytic:   0
numeric:    -0.0778854481  (atol 1e-05, rtol 0.001)

Found by `gradaudit fuzz` with torch 2.13.0+cpu.
"""

import torch

x0 = torch.tensor([2.9401], dtype=torch.float64).view((1, 1))
inputs = [x.requires_grad_() for x in [x0]]


def function(x0):
    return torch.linalg.slogdet(x0)


def test_finding():
    torch.manual_seed(0)
    tangents = tuple(torch.randn_like(x) for x in inputs)
    torch.autograd.gradcheck(lambda *xs: torch.func.jvp(function, xs, tangents)[1], inputs, nondet_tol=1e-8)
