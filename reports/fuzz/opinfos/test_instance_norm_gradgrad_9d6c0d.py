"""nn.functional.instance_norm: gradgrad disagrees with finite differences.

output:     the gradient of kwargs['bias'] at [0]
input:      the cotangent of output at [0, 0, 0]
analytic:   0
numeric:    1  (atol 1e-05, rtol 0.001)

Found by `gradaudit fuzz` with torch 2.13.0+cpu.
"""

import torch

x0 = torch.tensor([0.9401], dtype=torch.float64).view((1, 1, 1))
c0 = torch.tensor([0.9401], dtype=torch.float64)
c1 = torch.tensor([1.9431], dtype=torch.float64)
x1 = torch.tensor([0.9401], dtype=torch.float64)
inputs = [x.requires_grad_() for x in [x0, x1]]


def function(x0, x1):
    return torch.nn.functional.instance_norm(x0, c0, c1, bias=x1, use_input_stats=False)


def test_finding():
    torch.manual_seed(0)
    torch.autograd.gradgradcheck(function, inputs, nondet_tol=1e-8)
