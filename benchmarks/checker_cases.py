"""Right gradients whose finite differences are poor, and a way to make one of their entries wrong.

Each case is a function that builds a call: the function to check, its inputs, and options for `gradcheck`.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

F64 = torch.float64


def normal(*shape, scale=1.0, shift=0.0, dtype=F64):
    return (scale * torch.randn(*shape, dtype=dtype) + shift).requires_grad_()


def uniform(*shape):
    return torch.rand(*shape, dtype=F64, requires_grad=True)


def call(function, *inputs, **options):
    return function, inputs, options


def module_call(module, x, **options):
    module.double()
    return call(lambda x, *_: module(x), x, *module.parameters(), **options)


def relu_net(depth, width):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())))


def smooth_net(width):
    return nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU())


def conv_net(channels):
    stages = [(nn.Conv2d(before, channels, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for before in (3, channels)]
    return nn.Sequential(*(layer for stage in stages for layer in stage))


class Residual(nn.Module):
    def __init__(self, depth, width):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(relu_net(1, width), nn.Linear(width, width)) for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


class NeuralOde(nn.Module):
    def __init__(self):
        super().__init__()
        self.field = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))

    def forward(self, y):
        path = [y]
        for _ in range(40):
            path.append(path[-1] + 0.1 * self.field(path[-1] + 0.05 * self.field(path[-1])))
        return torch.stack(path)


def encode(x, octaves):
    return (x[..., None] * 2.0 ** torch.arange(octaves) * torch.pi).sin()


def almost_tied():
    values = torch.randn(100, 100, dtype=F64)
    values[::10, 1] = values[::10, 0] + 3e-7
    return values.requires_grad_()


def cloud():
    return torch.randn(100, 100, dtype=F64, generator=torch.Generator().manual_seed(0)).requires_grad_()


EXACT = {
    "long sum": lambda: call(lambda x: x.cumsum(0), normal(100_000)),
    "high frequencies": lambda: call(lambda x: encode(x, 10), normal(1000, 3)),
    "a few huge outputs": lambda: call(lambda a, b: (a @ b).exp(), normal(64, 16), normal(16, 64)),
    "large outputs": lambda: call(lambda a, b: 1e4 * (a @ b).tanh(), *(normal(64, 64, scale=0.3) for _ in "ab")),
    "a few near singular": lambda: call(torch.inverse, normal(200, 4, 4)),
    "ReLU net, 100,000 activations": lambda: module_call(relu_net(3, 256), normal(128, 256)),
    "wide step": lambda: module_call(smooth_net(64), normal(64, 64), eps=1e-2, atol=1e-2),
    "near tie": lambda: call(lambda x: x.sort()[0], cloud()),
    "ReLU net, 800,000 activations": lambda: module_call(relu_net(6, 256), normal(512, 256)),
    "ReLU net, 1,000,000 activations": lambda: module_call(relu_net(8, 128), normal(1024, 128)),
    "ReLU net, 24 layers": lambda: module_call(relu_net(24, 64), normal(64, 64)),
    "ReLU net with a mean": lambda: module_call(
        nn.Sequential(relu_net(3, 128), nn.AdaptiveAvgPool1d(1)), normal(256, 128)
    ),
    "residual net, 260,000 activations": lambda: module_call(Residual(8, 128), normal(256, 128)),
    "residual net, 1,000,000 activations": lambda: module_call(Residual(16, 64), normal(1024, 64)),
    "convolutions and pooling": lambda: module_call(conv_net(16), normal(8, 3, 32, 32)),
    "neural ODE": lambda: module_call(NeuralOde(), normal(32, 8)),
    "transformer layer": lambda: module_call(nn.TransformerEncoderLayer(64, 4, 256, dropout=0), normal(64, 8, 64)),
    "sort, 50,000": lambda: call(lambda x: x.sort()[0], normal(50_000)),
    "sort, planted ties": lambda: call(lambda x: x.sort()[0], almost_tied()),
    "top k": lambda: call(lambda x: x.topk(500)[0], uniform(20, 2000)),
    "sorted sums": lambda: call(lambda x: x.sort()[0].cumsum(-1), normal(10, 2000)),
    "pointwise ReLU": lambda: call(torch.relu, normal(1_000_000)),
    "long sum of positives": lambda: call(lambda x: x.cumsum(0), uniform(20_000)),
    "sum of squares": lambda: call(lambda x: x.square().sum(), normal(300_000)),
    "integral image": lambda: call(lambda x: x.cumsum(0).cumsum(1), normal(300, 300)),
    "logcumsumexp": lambda: call(lambda x: x.logcumsumexp(0), normal(50_000, scale=5)),
    "long product": lambda: call(lambda x: x.cumprod(0), normal(5000, scale=0.03, shift=1)),
    "huge product": lambda: call(torch.prod, normal(2000, scale=0.003, shift=1.009)),
    "determinant": lambda: call(torch.linalg.det, normal(18, 18)),
    "reciprocal": lambda: call(torch.reciprocal, normal(20_000)),
    "tangent": lambda: call(torch.tan, normal(20_000, scale=3)),
    "logarithm near zero": lambda: call(torch.log, uniform(50_000)),
    "inverse distances": lambda: call(lambda a, b: 1 / (a[:, None] - b).norm(dim=-1), uniform(100, 2), uniform(100, 2)),
    "batched solve": lambda: call(torch.linalg.solve, normal(300, 5, 5), normal(300, 5, 2)),
    "exponentials to 1e8": lambda: call(lambda a, b: (a @ b).exp(), normal(64, 16, scale=1.15), normal(16, 64)),
    "pointwise 1e8": lambda: call(lambda x: 1e8 * x.sin(), normal(20_000)),
    "offset 1e6": lambda: call(lambda x: x.roll(1).tanh() + x + 1e6, normal(5000)),
    "transform of large values": lambda: call(torch.fft.rfft2, normal(128, 128, scale=255)),
    "sharp softmax": lambda: call(lambda a, b: (100 * a @ b).softmax(-1), normal(128, 8), normal(8, 128)),
    "twelve octaves": lambda: call(lambda x: encode(x, 12).flatten(1), normal(500, 3)),
    "wide step, ReLU": lambda: module_call(relu_net(2, 64), normal(64, 64), eps=1e-3, atol=1e-3),
    "wide step, softmax": lambda: call(lambda x: (5 * x).softmax(-1), normal(100, 100), eps=1e-2),
    "wide step, grid_sample": lambda: call(
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        uniform(2, 3, 32, 32),
        normal(2, 32, 32, 2),
        eps=1e-3,
    ),
}


def fixed_point(step, start):
    """Iterates until nothing moves by 1e-6."""
    while (step(start) - start).abs().max() >= 1e-6:
        start = step(start)
    return step(start)


class Equilibrium(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        z = fixed_point(lambda z: torch.tanh(z @ w + x), torch.zeros_like(x))
        ctx.save_for_backward(z, w)
        return z

    @staticmethod
    def backward(ctx, g):
        z, w = ctx.saved_tensors
        slope = 1 - z * z
        inner = slope * fixed_point(lambda u: g + (u * slope) @ w.T, g)
        return inner, z.T @ inner


# Many entries really are off, though within the tolerance.
NOISY = {
    "solver to 1e-6": lambda: call(Equilibrium.apply, normal(16, 40), normal(40, 40, scale=0.06)),
    "float32": lambda: call(
        F.conv2d,
        normal(2, 4, 16, 16, dtype=torch.float32),
        normal(4, 4, 3, 3, dtype=torch.float32),
        eps=1e-3,
        atol=1e-2,
    ),
}


def build(case, seed=0):
    torch.manual_seed(seed)
    return case()


def with_wrong_entry(function, inputs, options, row, rng, *, zero):
    """Puts an entry of this row off by 1.2 times its tolerance: any one or, unless `zero`, one that is not zero."""
    output = function(*inputs)
    which = rng.randrange(len(inputs))
    (line,) = torch.autograd.grad(output.flatten()[row].real, inputs[which], materialize_grads=True)
    live = [] if zero else line.flatten().nonzero().flatten().tolist()
    column = rng.choice(live or range(line.numel()))
    entry, x, eps = line.flatten()[column].item(), inputs[which].data.view(-1), options.get("eps", 1e-6)
    origin, ends = x[column].item(), []
    for step in (eps, -eps, 0):
        x[column] = origin + step
        ends.append(function(*inputs).flatten()[row].real.item())
    # It points away from full mode's own error, so that full mode would fail it too.
    away = entry - (ends[0] - ends[1]) / (2 * eps)
    error = math.copysign(1.2 * (options.get("atol", 1e-5) + 1e-3 * abs(entry)), away)

    class Leak(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y, x):
            return y.clone()

        @staticmethod
        def backward(ctx, g):
            leak = torch.zeros(line.numel(), dtype=line.dtype)
            leak[column] = error * g.flatten()[row].real
            return g, leak.view(line.shape)

    return lambda *xs: Leak.apply(function(*xs), xs[which])


def worst_row(function, inputs):
    """Finds the output whose central difference is poorest, which a probe is the likeliest to set aside."""
    directions = [torch.randn_like(x) for x in inputs]
    origins = [x.detach().clone() for x in inputs]

    def at(step):
        for x, origin, direction in zip(inputs, origins, directions, strict=True):
            x.data.copy_(origin + step * direction)
        return function(*inputs).detach().flatten()

    wide, fine = ((at(step) - at(-step)) / step for step in (1e-6, 1e-7))
    at(0)
    return int((wide - fine).abs().nan_to_num(torch.inf).argmax())
