"""nn.functional.instance_norm: fwgrad_fwgrad disagrees with finite differences.

output:     the tangent of output at [0, 0, 1]
input:      args[0] at [0, 0, 1]
analytic:   -3.96197988
numeric:    -0.000575994221  (atol 1e-05, rtol 0.001)

Found by `gradaudit fuzz` with torch 2.13.0+cpu.
"""

import torch

x0 = torch.tensor([0.9401, 0.4156], dtype=torch.float64).view((1, 1, 2))
inputs = [x.requires_grad_() for x in [x0]]


def function(x0):
    return torch.nn.functional.instance_norm(x0, None, None, use_input_stats=True)


def test_finding():
    torch.manual_seed(0)
    u, v = (tuple(torch.randn_like(x) for x in inputs) for _ in range(2))

    def slope(*xs):
        ys = torch.func.jvp(function, xs, u)[1]
        return ys if isinstance(ys, torch.Tensor) else torch.cat([y.flatten() for y in ys])

    ahead, behind = (slope(*(x + step * d for x, d in zip(inputs, v, strict=True))) for step in (1e-6, -1e-6))
    curvature = torch.func.jvp(slope, tuple(inputs), v)[1]
    torch.testing.assert_close(curvature, (ahead - behind) / 2e-6, rtol=1e-3, atol=1e-5)
