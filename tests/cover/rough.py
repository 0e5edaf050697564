"""A project whose tests and backwards misbehave in every way that a run must survive."""

FILES = {
    "pyproject.toml": """
        [tool.pytest.ini_options]
        pythonpath = ["."]
        filterwarnings = ["error::UserWarning"]

        [tool.gradaudit]
        target = "opinfos"

        [tool.gradaudit.deliberate]
        "ops:Damped" = "tames the *gradient*"
        Dampd = "a slip"
    """,
    "ops.py": """
        import os, signal, threading
        import torch
        from torch.autograd import Function

        class Base(Function):
            @staticmethod
            def forward(ctx, x, *rest):
                ctx.rest = len(rest)
                return 2 * x

        class Crashes(Base):
            @staticmethod
            def backward(ctx, g):
                os.kill(os.getpid(), signal.SIGSEGV)

        class Hangs(Base):
            @staticmethod
            def backward(ctx, g):
                with open("stuck", "w") as file:  # for the fake clock
                    file.write(str(os.getpid()))
                threading.Event().wait()

        class Damped(Base):
            @staticmethod
            def backward(ctx, g):
                return g

        class Named(Base):
            @staticmethod
            def backward(ctx, g):
                return 2 * g, None

        class Unreached(Base):
            @staticmethod
            def backward(ctx, g):
                return 2 * g

        class Scaled(Function):
            @staticmethod
            def forward(ctx, x, weight, flip):
                ctx.save_for_backward(x, weight)
                return -x * weight if flip else x * weight

            @staticmethod
            def backward(ctx, g):
                x, weight = ctx.saved_tensors
                return g * weight, g * x, None

        class LogDet(Function):
            @staticmethod
            def forward(ctx, a):
                ctx.save_for_backward(a)
                return 2 * torch.linalg.cholesky(a).diagonal().log().sum()

            @staticmethod
            def backward(ctx, g):
                return g * ctx.saved_tensors[0].inverse()

        def leaky(x):
            return x * x.detach()

        class Layer(torch.nn.Linear):
            pass
    """,
    "unimported.py": """
        from ops import Base

        class Heir(Base):
            def backward(self, g):
                return g

        class Refuses(Base):
            def backward(self, g):
                raise NotImplementedError
    """,
    "tests/test_broken.py": "import nowhere",
    "tests/test_ops.py": """
        import os, pathlib
        import pytest, torch
        from torch.autograd import gradcheck, gradgradcheck
        from ops import *

        scaled = Scaled.apply
        TEXT = 'a" + str(1 / 0) + "\\n\\0 | <b>'

        def rnd(*shape):
            return torch.randn(*shape, dtype=torch.float64, requires_grad=True)

        def test_dies():
            Damped.apply(rnd(3))
            os._exit(3)

        def test_ends_the_session():
            pytest.exit("enough")

        def test_forward_only():
            pathlib.Path("litter.txt").write_text("")
            state = torch.get_rng_state()
            x = torch.linspace(-1, 2, 300).view(20, 15)
            Crashes.apply(x), Hangs.apply(x), Named.apply(x, TEXT), leaky(x), LogDet.apply(x.T @ x + torch.eye(15))
            assert torch.equal(state, torch.get_rng_state())
            Layer(15, 2)(x)

        def test_checks_one_input():
            weight = rnd(3)
            gradcheck(lambda x: scaled(x, weight, False) + Unreached.apply(weight), rnd(3))
            gradgradcheck(lambda x: scaled(x, weight.detach(), False), rnd(3))

        def test_many_calls():
            for size in range(1, 3000):
                scaled(torch.randn(size % 50 + 1), torch.randn(size % 50 + 1), False)

        def test_rare_flag():
            scaled(rnd(2), rnd(2), True)

        def test_fails():
            assert False
    """,
}
