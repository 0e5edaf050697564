"""GPUs, Ray and torch's checkouts, through mocks."""

from types import SimpleNamespace

import pytest

from gradaudit.common.records import Outcome
from gradaudit.scan.records import Engine
from gradaudit.scan.worker import timing
from gradaudit.targets.endings import ending_of
from gradaudit.targets.records import Case
from gradaudit.workers.pool import visible_devices
from gradaudit.workers.slots import SlotLost
from opinfos import op_db
from tests.databases import verdicts
from tests.helpers import FAKE_CLOCK, ROOT, gradaudit, project, saved

# Stands in for a driver as torch is imported. Like torch, it counts once in a process.
DRIVER = f"""
    import functools, importlib.machinery, os, runpy

    runpy.run_path({str(ROOT / "tests/fake_clock/sitecustomize.py")!r})
    execute = importlib.machinery.SourceFileLoader.exec_module

    def exec_module(loader, module):
        execute(loader, module)
        if module.__name__ == "gradaudit.workers.hardware":
            import torch
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            torch.cuda.device_count = lambda: int(visible != "")
            torch.cuda.is_available = lambda: visible != "" and os.environ["DRIVER"] == "new"
            torch.cuda.get_device_name = lambda: "a mock"
            importlib.import_module("gradaudit.scan.worker.timing")._load_cuda_libraries = lambda: None

    importlib.machinery.SourceFileLoader.exec_module = exec_module
"""
TEST = """
    import pytest, torch

    @pytest.mark.skip(reason="too slow")
    def test_it():
        assert torch.autograd.gradcheck(torch.sin, torch.ones(2, dtype=torch.float64, requires_grad=True))
"""


def scan_with_a_gpu(folder, driver, files):
    project(folder, files | {"mock/sitecustomize.py": DRIVER})
    env = FAKE_CLOCK | {"PYTHONPATH": str(folder / "mock"), "DRIVER": driver, "CUDA_VISIBLE_DEVICES": "MIG-1234"}
    gradaudit("scan", ".", cwd=folder, env=env)
    return saved(folder)


def test_a_suite_that_loads_only_with_a_gpu_is_scanned_and_tried_on_one(tmp_path):
    conftest = "import os\nassert os.environ['CUDA_VISIBLE_DEVICES'] == 'MIG-1234'"
    results = scan_with_a_gpu(tmp_path, "new", {"conftest.py": conftest, "test_it.py": TEST})
    assert verdicts(results) == {"test_it": "remove"}
    assert {case["device"] for case in results["cases"]} == {"cuda"}


def test_a_gpu_under_too_old_a_driver_is_not_used(tmp_path):
    results = scan_with_a_gpu(tmp_path, "old", {"test_it.py": TEST})
    assert [(case["device"], case["outcome"]) for case in results["cases"]] == [("cpu", "pass")]


def test_rocms_variable_is_narrowed_and_hidden_too(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2, 5")
    assert visible_devices(1)["HIP_VISIBLE_DEVICES"] == "5"
    assert visible_devices(None) == {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}


def test_a_device_side_assert_before_a_time_out_is_an_error(monkeypatch, tmp_path):
    spoilt = []

    def synchronize():
        if spoilt:
            raise RuntimeError("CUDA error: device-side assert triggered")

    def run(case, repeat, alarm):
        spoilt.append(True)
        alarm._ring()

    monkeypatch.setattr(timing, "_synchronize", synchronize)
    case = Case(id="a", op="a", check="", device="cuda", dtype="")
    alarm = timing.Alarm()
    row = timing._time(
        SimpleNamespace(run=run), case, Engine.TORCH, 0, 1e6, alarm, timing.Pacer(alarm, 1e6, skims=False)
    )
    assert row.outcome is Outcome.ERROR and "device-side assert" in row.message  # after which its worker is replaced


@pytest.mark.parametrize(
    "message", ["CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate", "CUDA error: out of memory"]
)
def test_memory_errors_of_cuda_libraries_are_no_failures(message):
    assert ending_of(RuntimeError(message)).outcome is Outcome.OUT_OF_MEMORY


def test_faults_of_the_cpu_kernels_are_expected_only_there():
    ops = [op for op in op_db if op.name.endswith(("nearest_scale_factor", "bicubic_same_size"))]
    assert [list(marker.devices) for op in ops for marker in op.markers] == [["cpu"]] * 2


@pytest.mark.parametrize("name", ["OutOfMemoryError", "ActorUnschedulableError"])
def test_rays_other_ways_to_lose_an_actor(monkeypatch, name):
    ray = pytest.importorskip("ray")
    from gradaudit.workers import cluster

    def get(_):
        raise getattr(ray.exceptions, name)("gone")

    monkeypatch.setattr(ray, "get", get)
    with pytest.raises(SlotLost):
        cluster._RaySlot("cpu", SimpleNamespace(run=SimpleNamespace(remote=max))).run(1, 2)


def test_actors_clean_up_before_ray_stops(monkeypatch):
    ray = pytest.importorskip("ray")
    from gradaudit.workers import cluster

    calls = []
    actor = SimpleNamespace(close=SimpleNamespace(remote=lambda: calls.append("close")))
    for name in ("init", "wait", "shutdown"):
        monkeypatch.setattr(ray, name, lambda *_, name=name, **__: calls.append(name))
    monkeypatch.setattr(cluster, "_places", lambda *_: [])
    monkeypatch.setattr(cluster, "_start", lambda _: [cluster._RaySlot("cpu", actor)])
    with cluster.cluster_slots("unused", None, ()):
        assert calls == ["init"]
    assert calls == ["init", "close", "wait", "shutdown"]


def test_the_workflow_writes_the_job_summary():
    assert 'report.md >> "$GITHUB_STEP_SUMMARY"' in (ROOT / "docs/ci.md").read_text()


LATER_TORCH = """
    import torch
    from torch.testing._internal.common_dtype import floating_types
    from torch.testing._internal.opinfo.core import OpInfo, SampleInput
    from gradaudit.targets.database.torch_db import TorchDatabase

    torch.__version__ = type(torch.__version__)("2.14.1")
    TorchDatabase._is_torchs_own = lambda self, op: True

    def samples(op, device, dtype, requires_grad, **kwargs):
        yield SampleInput(torch.rand(2, device=device, dtype=dtype, requires_grad=requires_grad))

    class Wrong(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: 2 * g)

    usual = dict(dtypes=floating_types(), sample_inputs_func=samples, op=Wrong.apply)
    op_db = [
        OpInfo("known", **usual, variant_test_name="too",
               gradcheck_fast_mode=True),  # too slow
        OpInfo("new", **usual,
               gradcheck_fast_mode=True),  # too slow
    ]
"""
CHECKOUT = {
    "version.txt": "2.14.0a0",
    "test/test_ops_fwd_gradients.py": """
        class TestFwdGradients:
            @skipOps({skip("known", "too")})
            def test_fn_fwgrad_bwgrad(self): ...

            @skipOps({xfail("known", "too")})
            def test_forward_mode_AD(self): ...
    """,
    "test/test_ops_gradients.py": """
        shared = {xfail("known", variant_name="too", dtypes=(torch.double,))}

        class TestBwdGradients:
            @skipOps(shared | {skip("new", device_type="cuda")})
            def test_fn_grad(self): ...
    """,
}


@pytest.mark.parametrize(
    ("files", "status", "expected"),
    [({}, 0, {"known.too": "unproven", "new": "unproven"}), (CHECKOUT, 1, {"known.too": "remove", "new": "broken"})],
    ids=["wheel", "checkout"],
)
def test_known_failures_that_stand_in_torchs_test_files(tmp_path, files, status, expected):
    project(tmp_path, files | {"db.py": LATER_TORCH})
    gradaudit("scan", "db.py:op_db", "--ci-devices", "cpu", "--engine", "torch", cwd=tmp_path, status=status)
    assert verdicts(saved(tmp_path)) == expected
