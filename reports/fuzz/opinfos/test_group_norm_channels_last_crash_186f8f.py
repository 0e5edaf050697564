"""nn.functional.group_norm.channels_last: the process dies.

Found by `gradaudit fuzz` with torch 2.13.0+cpu.
"""

import faulthandler
import subprocess
import sys

import torch

c0 = torch.tensor([-0.5999999642372131, -0.8666666746139526, -0.3333333134651184, 0.46666663885116577,
    0.8666666746139526, 0.7333333492279053, -0.0666666179895401, -0.46666663885116577, 0.3333333134651184,
    0.19999995827674866, -0.19999995827674866, 1.0, -1.0, 0.5999999642372131, -0.7333333492279053, 0.0666666179895401],
    dtype=torch.float64).view((1, 4, 2, 2))  # fmt: skip
c0 = c0.new_empty_strided((1, 4, 2, 2), (16, 1, 8, 4)).copy_(c0)
x0 = torch.tensor([-0.30943000958020805, 0.7113415145120783, 0.953065055230413, 0.08074373690502035],
    dtype=torch.float64)  # fmt: skip
c1 = torch.tensor([0.28958179650147264, 0.7975563189143573, 0.8673317571216692, 0.2172839872681489],
    dtype=torch.float64)  # fmt: skip
inputs = [x.requires_grad_() for x in [x0]]


def function(x0):
    return torch.nn.functional.group_norm(c0, 2, x0, c1)


def test_finding():
    """In a process of its own, which the fault ends."""
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


if __name__ == "__main__":
    torch.manual_seed(0)
    for _ in range(500):
        faulthandler.dump_traceback_later(10, exit=True)
        outputs = function(*inputs)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        outputs = [y for y in outputs if y.requires_grad]
        torch.autograd.grad(outputs, inputs, [torch.randn_like(y) for y in outputs], allow_unused=True)
