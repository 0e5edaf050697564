"""torch's own OpInfos. These fail when torch changes the private names that gradaudit relies on."""

import hashlib
import shutil
from pathlib import Path

import pytest
import torch

from tests.databases import verdicts
from tests.helpers import git, gradaudit, notes, project, saved

TORCH_STYLE = """
    import time, unittest
    import torch
    from torch.testing._internal.common_dtype import floating_types
    from torch.testing._internal.common_utils import slowTest
    from torch.testing._internal.opinfo.core import DecorateInfo, OpInfo, SampleInput

    def samples(op, device, dtype, requires_grad, small_inputs_only=False, **kwargs):
        with open(f"{op.name}.log", "a") as log:
            print(small_inputs_only, torch.initial_seed(), file=log)
        size = 2 if small_inputs_only and op.name != "hidden" else 2000
        yield SampleInput(torch.rand(size, device=device, dtype=dtype, requires_grad=requires_grad))

    def plodding(x):
        time.sleep(0.005)
        return x.sin()

    class Wrong(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: plodding(x))
        backward = staticmethod(lambda ctx, g: g * 100)

    usual = dict(dtypes=floating_types(), sample_inputs_func=samples, supports_forward_ad=True, supports_fwgrad_bwgrad=True)
    op_db = [
        OpInfo("sin", **usual,
               # Runs very slowly on slow gradcheck
               gradcheck_fast_mode=True),
        OpInfo("cos", **usual, skips=(
            # takes 2 hours
            DecorateInfo(unittest.skip("Skipped!"), "TestBwdGradients", "test_fn_grad"),
        )),
        OpInfo("exp", **usual, decorators=[slowTest]),
        OpInfo("tanh", **usual, skips=(DecorateInfo(unittest.skip("too slow"), device_type="cpu"),)),
        OpInfo("hidden", op=Wrong.apply, **usual,
               # fast mode is needed for NaNs
               gradcheck_fast_mode=True,
               skips=(DecorateInfo(unittest.skip("too slow"), "TestBwdGradients", "test_fn_grad"),)),
    ]
"""


def test_a_users_list_runs_as_torchs_ci_would_run_it(tmp_path):
    project(tmp_path, {"db.py": TORCH_STYLE} | {f"{op}.log": "" for op in ("sin", "cos", "hidden")})
    gradaudit(
        "scan", "db.py:op_db", "--ci-devices", "cpu", "--budget", "8s", "--engine", "torch", cwd=tmp_path, status=1
    )
    results = saved(tmp_path)
    assert verdicts(results) == {
        "sin": "remove",
        "cos": "remove",
        "exp": "unproven",
        "tanh": "unproven",
        "hidden": "broken",
    }
    # A failed fast check is not stopped while it builds the full Jacobian for its message.
    skipped = [
        case for case in results["cases"] if case["id"] in ("grad-hidden-cpu-float64", "grad-hidden-cpu-float64-fast")
    ]
    assert {case["outcome"] for case in skipped} - {"not_run"} == {"fail"}
    assert len([case for case in results["cases"] if case["op"] == "sin" and case["outcome"] == "pass"]) == 7

    # A skip is measured in both jobs, once with CI's seed and twice with others.
    by_name = int.from_bytes(hashlib.sha256(b"TestBwdGradients.test_fn_grad").digest()[:4], "little")
    runs = {tuple(line.split()) for line in (tmp_path / "cos.log").read_text().splitlines()}
    assert {(small, seed) for small, seed in runs if seed in ("1", "2")} == {
        (s, n) for s in ("True", "False") for n in "12"
    }
    assert {seed for _, seed in runs} - {"1", "2"} in ({str(by_name)}, {"1234"})
    git("apply", "reports/gradaudit/unskip.patch", cwd=tmp_path)


def test_a_marker_on_a_class_that_the_project_has_extended_is_unproven(tmp_path):
    source = TORCH_STYLE.replace('"TestBwdGradients", "test_fn_grad"),\n', '"TestBwdGradients"),\n')
    project(tmp_path, {"db.py": source, "test_ops.py": "class TestBwdGradients:\n    def test_vmap(self): pass"})
    gradaudit("scan", "db.py:op_db", "--ops", "cos", "--check", "grad", "--ci-devices", "cpu", cwd=tmp_path)
    assert "also covers TestBwdGradients.test_vmap" in notes(tmp_path)["cos"]


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="counts the markers of torch 2.13")
def test_list_finds_the_markers_of_torch_2_13(tmp_path):
    lines = gradaudit("list", "torch", cwd=tmp_path).stdout.splitlines()
    assert "93 fast-mode pins: 53 about time (2 with a second reason), 40 for other reasons." in lines
    mixed = [line.split("time and more")[1].split()[0] for line in lines if "pin " in line and "time and more" in line]
    assert sorted(mixed) == ["linalg.lu", "linalg.lu_factor"]
    singular = "\n".join(line for line in lines if "linalg.pinv.singular" in line)
    assert all(reason in singular for reason in ("slowTest", "2 hours", "out of memory"))


def test_a_patch_of_op_db_applies_to_a_copy_of_torchs_sources(tmp_path):
    options = ["--ops", "nn.functional.max_unpool2d.grad", "--ci-devices", "cpu", "--budget", "60s"]
    gradaudit("scan", "torch", *options, cwd=tmp_path)
    name = "torch/testing/_internal/common_methods_invocations.py"
    (tmp_path / name).parent.mkdir(parents=True)
    before = Path(shutil.copy(Path(torch.__file__).parents[1] / name, tmp_path / name)).read_text()
    git("apply", "reports/gradaudit/unskip.patch", cwd=tmp_path)
    after = (tmp_path / name).read_text()
    for text in ("gradcheck_fast_mode=True", "Runs very slowly", "\n"):
        assert before.count(text) - after.count(text) == (2 if text == "\n" else 1)
