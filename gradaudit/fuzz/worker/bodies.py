"""The tests that reproductions end in. Each is given `function`, and `inputs` to call it with."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradaudit.fuzz.records import Fault
from gradaudit.ops.checks import CHECKS

_FULL_MODE_LIMIT = 2048  # real numbers in the inputs, above which torch's own check takes too long

# The checks that torch's checker has no option for.
_BY_HAND = {
    "bwgrad_fwgrad": """\
tangents = tuple(torch.randn_like(x) for x in inputs)
torch.autograd.gradcheck(lambda *xs: torch.func.jvp(function, xs, tangents)[1], inputs, nondet_tol=1e-8)""",
    "fwgrad_fwgrad": """\
u, v = (tuple(torch.randn_like(x) for x in inputs) for _ in range(2))

def slope(*xs):
    ys = torch.func.jvp(function, xs, u)[1]
    return ys if isinstance(ys, torch.Tensor) else torch.cat([y.flatten() for y in ys])

ahead, behind = (slope(*(x + step * d for x, d in zip(inputs, v, strict=True))) for step in (1e-6, -1e-6))
curvature = torch.func.jvp(slope, tuple(inputs), v)[1]
torch.testing.assert_close(curvature, (ahead - behind) / 2e-6, rtol=1e-3, atol=1e-5)""",
}
_OUTPUTS = """\
outputs = function(*inputs)
outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
"""
_BACKWARD = f"""{_OUTPUTS}\
outputs = [y for y in outputs if y.requires_grad]
torch.autograd.grad(outputs, inputs, [torch.randn_like(y) for y in outputs], allow_unused=True)"""
_ON_BOTH_DEVICES = """\
def results(device):
    torch.manual_seed(0)
    xs = [x.to(device) for x in inputs]
    outputs = function(*xs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    outputs = [y for y in outputs if y.requires_grad]
    cotangents = [torch.randn(y.shape, dtype=y.dtype).to(device) for y in outputs]
    return outputs, torch.autograd.grad(outputs, xs, cotangents, materialize_grads=True)

torch.testing.assert_close(results("cuda"), results("cpu"), rtol=1e-6, atol=1e-6, check_device=False)"""
_APART = '''\
def {test}():
    """In a process of its own, which the fault ends."""
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


if __name__ == "__main__":
    torch.manual_seed(0)
    for _ in range({repeats}):
        faulthandler.dump_traceback_later({timeout:g}, exit=True)
{statements}'''


class Body(NamedTuple):
    statements: str
    repeats: int = 0  # in another process; a write out of bounds kills it only when the memory is used again

    def source(self, test: str, timeout: float) -> str:
        if not self.repeats:
            return f"def {test}():\n    torch.manual_seed(0)\n{textwrap.indent(self.statements, ' ' * 4)}"
        statements = textwrap.indent(self.statements, " " * 8)
        return _APART.format(test=test, repeats=self.repeats, timeout=timeout, statements=statements)


def candidates(
    fault: Fault, checks: Sequence[str], size: int, *, for_torch: bool = True, has_reference: bool = False
) -> Iterator[Body]:
    """Lists tests that may show the fault, the most self-contained first.

    `for_torch` says whether its checker can judge the example: in a short dtype it fails whatever it is given.
    """
    small = for_torch and size <= _FULL_MODE_LIMIT
    if fault.kind == "devices":
        yield Body(_ON_BOTH_DEVICES)
    elif fault.is_fatal:
        yield Body(_BACKWARD, repeats=500 if fault.kind == "crash" else 1)
        if small and fault.kind == "crash":
            yield from (Body(_in_torch(check), repeats=5) for check in checks)
        yield Body("\n".join(_ours(check, ", time_limit=1") for check in checks), repeats=5)
    else:
        if (fault.kind, fault.check) == ("error", "grad"):
            yield Body(_BACKWARD)
        if small:
            yield Body(_in_torch(fault.check))
        yield Body(_ours(fault.check, ", reference=reference" if has_reference else ""))


def summary(fault: Fault) -> str:
    return {
        "mismatch": f"{fault.check} disagrees with finite differences",
        "error": f"{fault.check} raises on arguments that the op accepts",
        "devices": "CUDA and the CPU give different results",
        "crash": "the process dies",
        "hang": "a call does not return",
    }[fault.kind]


def _in_torch(name: str) -> str:
    if name in _BY_HAND:
        return _BY_HAND[name]
    check = CHECKS[name]
    call = f"torch.autograd.{check.torch_function}(function, inputs, nondet_tol=1e-8"
    if not check.torch_options:
        return f"{call})"
    options = repr(dict(check.torch_options)).replace("'", '"')
    return f"modes = {options}\n{call}, **modes)"


def _ours(check: str, more: str = "") -> str:
    options = CHECKS[check].options
    modes = repr(options["modes"]).replace("'", '"')
    return f"gradaudit.check_grads(function, inputs, order={options['order']}, modes={modes}{more})"
