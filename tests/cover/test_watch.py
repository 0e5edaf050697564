"""What the source shows, and the private names of torch that watching rests on."""

import torch

from gradaudit.source.backwards import Backwards
from gradaudit.watch import torch_private
from tests.helpers import project

SOURCE = """
    import torch
    from torch.autograd import Function as F

    class Plain(F):
        def backward(self, g):
            return g

    class Optimiser:
        def backward(self, loss):
            loss.backward()

    def factory():
        class Made(Plain):
            vjp = staticmethod(abs)

    torch.library.register_autograd("space::op", abs)

    def test_it():
        class Mine(F):
            def backward(ctx, g):
                return g
"""


def test_the_source_shows_backwards_that_nothing_imports(tmp_path):
    files = {"a.py": SOURCE, "broken.py": "def backward(", "env/pyvenv.cfg": "", "env/lib/b.py": SOURCE}
    found = Backwards(project(tmp_path, files).resolve()).listed()
    assert [(each.file, each.line, each.name) for each in found] == [
        ("a.py", 4, "Plain"),
        ("a.py", 13, "Made"),
        ("a.py", 16, "op"),
    ]


def test_autograd_tells_which_gradients_a_pass_wants():
    x, y = (torch.ones(1, requires_grad=True) * 2 for _ in range(2))
    product, seen = x * y, []
    product.grad_fn.register_hook(
        lambda *_: seen.extend([torch_private.in_backward(), *(torch_private.is_wanted(t.grad_fn) for t in (x, y))])
    )
    torch.autograd.grad(product, x)
    assert seen == [True, True, False] and not torch_private.in_backward()


def test_transforms_ops_and_cpp_nodes_are_known():
    seen = []
    torch.vmap(lambda x: seen.append(torch_private.is_traced()) or x)(torch.ones(2))
    assert seen == [True] and not torch_private.is_traced()
    assert torch_private.op_name(torch.ops.aten.sin.default) == torch_private.op_name("aten::sin.out") == "aten::sin"
    x = torch.ones(1, requires_grad=True)
    assert not torch_private.has_cpp_backward([x.sin()], [x])


def test_an_error_of_autograd_itself_is_told_from_one_of_the_backward():
    class Wrong(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: g[:2] if g[0] else 1 / 0)

    x, raised = torch.ones(3, requires_grad=True), []
    for cotangent in (torch.ones(3), torch.zeros(3)):
        try:
            Wrong.apply(x).backward(cotangent)
        except (RuntimeError, ZeroDivisionError) as error:
            raised.append(torch_private.is_from_the_engine(error))
    assert raised == [True, False]
