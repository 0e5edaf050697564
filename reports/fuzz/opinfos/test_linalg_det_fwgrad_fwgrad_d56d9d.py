"""linalg.det: fwgrad_fwgrad disagrees with finite differences.

output:     the tangent of output
input:      args[0] at [0, 0]
analytic:   0.228991006
numeric:    8.8817842e-16  (atol 1e-05, rtol 0.001)

Found by `gradaudit fuzz` with torch 2.13.0+cpu.
"""

import torch

x0 = torch.tensor([2.9401], dtype=torch.float64).view((1, 1))
inputs = [x.requires_grad_() for x in [x0]]


def function(x0):
    return torch.linalg.det(x0)


def test_finding():
    torch.manual_seed(0)
    u, v = (tuple(torch.randn_like(x) for x in inputs) for _ in range(2))

    def slope(*xs):
        ys = torch.func.jvp(function, xs, u)[1]
        return ys if isinstance(ys, torch.Tensor) else torch.cat([y.flatten() for y in ys])

    ahead, behind = (slope(*(x + step * d for x, d in zip(inputs, v, strict=True))) for step in (1e-6, -1e-6))
    curvature = torch.func.jvp(slope, tuple(inputs), v)[1]
    torch.testing.assert_close(curvature, (ahead - behind) / 2e-6, rtol=1e-3, atol=1e-5)
