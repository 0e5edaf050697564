"""Kernels, backends and findings of real ops. These tests also guard our use of torch's private profiler."""

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace

from benchmarks import bench_findings
from gradaudit import OpInfo, SampleInput
from gradaudit.bench import trace
from gradaudit.bench.findings import find
from gradaudit.bench.records import LARGEST, Row
from gradaudit.bench.trace import Allocation, Op
from gradaudit.bench.worker import cases
from gradaudit.bench.worker.points import build, list_points
from gradaudit.bench.worker.prepare import prepared
from gradaudit.bench.worker.torch_private import libraries, record
from gradaudit.common.records import Ending, Outcome
from gradaudit.ops.modes import MODES
from gradaudit.ops.samples import Call
from gradaudit.targets.selection import Selection
from opinfos import op_db
from tests.bench.rows import Database

needs_mkldnn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without MKL-DNN")
cuda = pytest.param("cuda", marks=pytest.mark.cuda)


class Eager(torch.autograd.Function):
    """Prepares its backward whether or not there will be one, and keeps the mask where no hook sees it."""

    @staticmethod
    def forward(ctx, x):
        ctx.mask = x > 0
        return x.clamp(min=0)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.mask


def on_matrix(name, function, *shape):
    return OpInfo(name, lambda make: [SampleInput(make(*shape or (64, 64)))], op=function)


DATABASE = Database(
    *op_db,
    *bench_findings.op_db,
    on_matrix("eager", Eager.apply),
    on_matrix("sort", torch.sort),  # returns its indices
    on_matrix("shuffle", lambda x: x.gather(1, x.argsort())),  # reads its indices
    on_matrix("gate", lambda x: torch.where(x > 0, x.exp(), x).sin()),  # reads all that it saves
    on_matrix("tiny_norm", lambda x: F.layer_norm(x, (2,)), 2, 2),
    on_matrix("argmax", torch.argmax),
    on_matrix("ctc", lambda x: F.ctc_loss(x, torch.ones(4, 6, dtype=torch.long), [20] * 4, [6] * 4), 20, 4, 5),
)


@pytest.fixture
def inspect(monkeypatch):
    def inspect(name, mode, device="cpu", **axes):
        name = name if name in DATABASE.ops else f"nn.functional.{name}"
        point = list_points(DATABASE, Selection((name,)), "short")[0].label
        case = Row(**{"op": name, "point": point, "device": device, "dtype": "float32", "mode": mode, **axes})
        monkeypatch.setattr(cases, "_call", build(DATABASE, case, "short"))
        return cases.inspect(DATABASE, case)

    return inspect


@pytest.fixture
def findings(inspect):
    def findings(name, **axes):
        answers = {mode: inspect(name, mode, **axes) for mode in MODES[:4]}
        return list(find(answers["plain"][0].setup, {mode: found for mode, (_, found) in answers.items()}))

    return findings


def test_the_profile_has_ops_addresses_and_allocations():
    x = torch.ones(100, requires_grad=True)
    found = record(lambda: x.exp(), "cpu")
    (address,) = found.outputs
    (op,) = found.events
    assert (op.name, op.reads, op.children[0]) == ("exp", {x.data_ptr()}, Allocation(address, 400))
    assert found.saved == {address: 100}


def test_libraries_are_switched_and_put_back():
    with libraries(mkldnn=False, nnpack=False, cudnn=False):
        assert not torch.backends.mkldnn.enabled and not torch.backends.cudnn.enabled
    assert torch.backends.mkldnn.enabled and torch.backends.cudnn.enabled


@pytest.mark.parametrize("device", ["cpu", cuda])
@pytest.mark.parametrize(
    ("name", "kernel", "wasted"),
    [
        ("max_pool2d", "max_pool2d_with_indices", 4 * 32 * 28 * 28 * 8),
        ("max_pool3d", "max_pool3d_with_indices", 2 * 16 * 4 * 14 * 14 * 8),
        ("eager", "gt", 64 * 64),
    ],
)
def test_finds_a_buffer_that_only_backward_reads(findings, name, kernel, wasted, device):
    (found,) = findings(name, device=device)
    assert (found.kind, found.modes, found.kernels, found.wasted) == ("unused_buffer", MODES[:3], (kernel,), wasted)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("attention.learned_mask", "_scaled_dot_product_attention_math"), ("softplus.trusting", "sigmoid")],
)
def test_finds_the_training_path_while_grad_is_off(findings, name, kernel):
    (found,) = findings(name)
    assert (found.kind, found.modes, found.kernels) == ("training_path", ("no_grad", "inference_mode"), (kernel,))
    assert found.wasted > 0


@pytest.mark.parametrize("device", ["cpu", cuda])
@pytest.mark.parametrize(
    "name",
    [
        "avg_pool2d",
        "lp_pool2d",
        "conv2d",
        "fft.rfft",
        "softplus.guarded",
        "sort",
        "shuffle",
        "gate",
        "tiny_norm",
        "ctc",
    ],
)
def test_ordinary_ops_give_no_finding(findings, name, device):
    assert findings(name, device=device) == []


def test_max_pool1d_and_attention_with_a_fixed_mask_are_clean(inspect, findings):
    assert findings("max_pool1d") == findings("attention.fixed_mask") == []
    kernels = [inspect("max_pool1d", mode)[0].kernel for mode in MODES]
    assert kernels == [*["max_pool1d"] * 3, "max_pool2d_with_indices", "max_pool2d_with_indices_backward"]


@needs_mkldnn
def test_mkldnn_pooling_gets_its_own_layout_and_keeps_indices_only_to_train(inspect, findings):
    off, train, backward = (inspect("max_pool2d", m, asked="mkldnn")[0] for m in ("no_grad", "train", "backward"))
    assert off.opaque and off.kernel == "mkldnn_max_pool2d [pooling forward_inference]"
    assert train.kernel == "mkldnn_max_pool2d [pooling forward_training]" and train.allocated > off.allocated
    assert backward.backend == "mkldnn"
    assert findings("max_pool2d", asked="mkldnn") == []


@needs_mkldnn
@pytest.mark.parametrize(("name", "mode"), [("conv2d", "train"), ("conv2d", "backward"), ("conv_transpose2d", "plain")])
def test_mkldnn_is_seen_even_where_no_op_is_named_after_it(inspect, name, mode):
    ran = [inspect(name, mode, asked=asked)[0].backend for asked in ("auto", "mkldnn", "native")]
    assert ran == ["mkldnn", "mkldnn", "native"]


def test_a_backend_that_did_not_run_gets_no_time(inspect):
    for name, mode in [("conv2d", "backward"), ("avg_pool2d", "train")]:  # NNPACK has only a forward convolution
        case, _ = inspect(name, mode, asked="nnpack")
        assert (case.outcome, case.backend, case.message) == ("skipped", "native", "torch ran native, not nnpack")


@pytest.mark.skipif(not torch.backends.nnpack.is_available(), reason="NNPACK does not run here")
def test_the_short_grid_reaches_nnpack(inspect):
    case, _ = inspect("conv2d", "no_grad", asked="nnpack")
    assert (case.backend, case.kernel) == ("nnpack", "_nnpack_spatial_convolution")


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["no_grad", "backward"])
@pytest.mark.parametrize("asked", ["cudnn", "native"])
def test_cudnn_is_told_from_native(inspect, mode, asked):
    case, _ = inspect("conv2d", mode, device="cuda", asked=asked)
    assert (case.backend, case.outcome) == (asked, Outcome.NOT_RUN) and case.allocated > 0


def test_a_backward_is_cudnns_only_if_it_is_the_convolutions():
    def of(*names):
        return trace.read(trace.Recording(tuple(map(Op, names)), {}, {}))

    forward = of("cudnn_convolution")
    assert [of(name).backend(forward) for name in ("convolution_backward", "sum")] == ["cudnn", "native"]
    assert of("cudnn_is_acceptable", "_nnpack_available", "sin").backend() == "native"


def test_what_cannot_run_is_skipped_not_failed(inspect):
    assert inspect("argmax", "backward") == Ending(Outcome.SKIPPED, "no output has a gradient")
    assert inspect("linalg.qr", "plain", dtype="bfloat16").outcome is Outcome.SKIPPED


@pytest.mark.parametrize("device", ["cpu", cuda])
def test_each_mode_sets_torch_as_it_says(device):
    seen = []

    def op(x, same):
        seen.append((x.requires_grad, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), (x @ x).dtype))
        assert x is same
        return 3 * x

    x = torch.ones(2, 2, device=device, requires_grad=True)
    case = Row(op="op", point=LARGEST, device=device, dtype="float32", autocast="bfloat16", mode="plain")
    for mode in MODES:
        with prepared(Call(op, (x, x), {}), replace(case, mode=mode)) as function:
            results = function(), function()
    states = [(False, True, False), (True, False, False), (True, False, True), (True, True, False)]
    # Twice in each forward mode, and once for any number of backwards.
    assert seen == [(*state, torch.bfloat16) for state in (*sorted(states * 2, key=states.index), states[-1])]
    assert torch.equal(results[0][0], results[1][0]) and x.grad is None
