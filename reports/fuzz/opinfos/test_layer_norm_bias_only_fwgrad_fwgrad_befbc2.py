"""nn.functional.layer_norm.bias_only: fwgrad_fwgrad disagrees with finite differences.

output:     the tangent of output at [0, 0]
input:      args[0] at [0, 0]
analytic:   1.69690821
numeric:    0.0791926243  (atol 1e-05, rtol 0.001)

Found by `gradaudit fuzz` with torch 2.13.0+cpu.
"""

import torch

x0 = torch.tensor([-1.0, 1.0, 0.6000000238418579, -0.6000000238418579, -0.19999998807907104, 0.19999998807907104],
    dtype=torch.float64).view((2, 3))  # fmt: skip
x1 = torch.tensor([-0.1998172917923724, -0.48370190455910356, -0.3568958960581574], dtype=torch.float64)
inputs = [x.requires_grad_() for x in [x0, x1]]


def function(x0, x1):
    return torch.nn.functional.layer_norm(x0, (3,), bias=x1)


def test_finding():
    torch.manual_seed(0)
    u, v = (tuple(torch.randn_like(x) for x in inputs) for _ in range(2))

    def slope(*xs):
        ys = torch.func.jvp(function, xs, u)[1]
        return ys if isinstance(ys, torch.Tensor) else torch.cat([y.flatten() for y in ys])

    ahead, behind = (slope(*(x + step * d for x, d in zip(inputs, v, strict=True))) for step in (1e-6, -1e-6))
    curvature = torch.func.jvp(slope, tuple(inputs), v)[1]
    torch.testing.assert_close(curvature, (ahead - behind) / 2e-6, rtol=1e-3, atol=1e-5)
