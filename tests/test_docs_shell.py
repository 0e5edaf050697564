"""The manual's shell examples run, page by page and in order, in a small project."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.helpers import FAKE_CLOCK, NO_GPU, ROOT, project, run

# These install or test gradaudit itself, or need a cluster. test_scan_builtin.py and test_cluster.py do the like.
NOT_RUN = re.compile(r"^(pip install|make|cd) |--ray ")
# Less work than the page asks for, and the only device that is sure to be here.
SMALLER = {
    "--device cuda": "--device cpu",
    "'linalg.*'": "linalg.cross",
    "--ops nn.functional.max_pool2d": "--ops sin",
    "-k max_pool2d": "-k 'grad-sin-cpu-float64'",
    "--time 20s": "--time 5m",  # the count of examples ends it, however slow this machine is
}

LAYERS = """
    import torch

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, g: 2 * g)

    class Attention(torch.nn.Module):
        def forward(self, x):
            return x.softmax(0) * x
"""
TESTS = """
    import pytest, torch
    from my_package.layers import Attention, Double

    def ones():
        return torch.ones(3, dtype=torch.float64, requires_grad=True)

    def test_today():
        assert torch.autograd.gradcheck(Double.apply, ones(), fast_mode=False)
        Attention()(ones())

    @pytest.mark.skip(reason="too slow")
    def test_skipped():
        assert torch.autograd.gradcheck(Double.apply, ones())
"""
OPS = """
    from gradaudit import OpInfo, SampleInput

    op_db = [OpInfo("sin", lambda make: [SampleInput(make(3))])]
"""
SUITE = {
    "my_package/__init__.py": "",
    "my_package/layers.py": LAYERS,
    "my_ops.py": OPS,
    "tests/layers/test_layers.py": TESTS,
    "tests/nn/test_nn.py": "def test_download(): raise SystemExit",
    "tests/ops/test_ops.py": "def test_sum(): assert 1 + 1 == 2",
    "pytest.ini": "[pytest]\npythonpath = .\naddopts = -k 'not download'\nmarkers = slow",
}
LOG = "test_ops_gradients.py::TestBwdGradientsCPU::test_fn_grad_cos_cpu_float64 PASSED [0.0100s]"
SETTINGS = {
    "bench.md": '[tool.gradaudit]\ntarget = "my_ops.py:op_db"',
    "cover.md": "[tool.gradaudit.fuzz]\nexamples = 2",
    "fuzz.md": "[tool.gradaudit.fuzz]\nexamples = 1\nseed = 0",
}


def commands(page):
    lines = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", page.read_text())).splitlines()
    return [line for line in lines if not line.startswith("#") and not NOT_RUN.search(line)]


@pytest.mark.parametrize(
    "page",
    [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if commands(page)],
    ids=lambda p: p.name,
)
def test_commands_succeed(page, tmp_path):
    project(tmp_path, SUITE | {"pyproject.toml": SETTINGS.get(page.name, ""), "ci.log": LOG})
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for line in commands(page):
        for large, small in SMALLER.items():
            line = line.replace(large, small)
        env = FAKE_CLOCK if line.startswith("gradaudit scan") else NO_GPU
        done = run("sh", "-c", line, cwd=tmp_path, env=env | {"PATH": path})
        fine = (0, 1) if line.startswith("gradaudit compare") else (0,)  # its verdict is the real clock's
        assert done.returncode in fine and "Traceback" not in done.stderr, f"{line}\n{done.stdout}{done.stderr}"
