"""nn.functional.max_unpool3d: grad disagrees with finite differences.

output:     output at [0, 0, 0, 0, 1]
input:      args[0] at [0, 0, 0, 0, 0]
analytic:   1
numeric:    0  (atol 1e-05, rtol 0.001)

Found by `gradaudit fuzz` with torch 2.13.0+cpu.
"""

import torch

x0 = torch.tensor([0.9401, 0.4156], dtype=torch.float64).view((1, 1, 1, 1, 2))
c0 = torch.tensor([1, 1], dtype=torch.int64).view((1, 1, 1, 1, 2))
inputs = [x.requires_grad_() for x in [x0]]


def function(x0):
    return torch.nn.functional.max_unpool3d(x0, c0, (1, 1, 2), (1, 1, 1), (0, 0, 0), output_size=(1, 1, 3))


def test_finding():
    torch.manual_seed(0)
    torch.autograd.gradcheck(function, inputs, nondet_tol=1e-8)
