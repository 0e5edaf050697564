"""What counts as a finding, and whether torch alone can show it."""

import pytest
import torch
import torch.nn.functional as F

import gradaudit
from gradaudit.fuzz.records import Fault
from gradaudit.fuzz.worker import bodies
from gradaudit.fuzz.worker.oracle import compare, diagnose
from gradaudit.ops.checks import NESTINGS, PLAIN_CHECKS
from gradaudit.ops.samples import Call
from gradaudit.targets.database import torch_disclaimers

ALL = tuple(NESTINGS)


def call(function, *values):
    x = torch.tensor(values or [0.3, -0.8, 1.1], dtype=torch.float64, requires_grad=True)
    return Call(function, (x,), {})


def cube(backward=lambda x, g: 3 * x * x * g, jvp=lambda x, t: 3 * x * x * t):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return x**3

        @staticmethod
        def backward(ctx, g):
            return backward(*ctx.saved_tensors, g)

        @staticmethod
        def jvp(ctx, t):
            return jvp(*ctx.saved_tensors, t)

    return Cube.apply


def raising(error):
    def rule(*_):
        raise error

    return rule


def detached(x, g):
    return 3 * x.detach() ** 2 * g


@pytest.mark.parametrize(
    ("example", "checks", "expected"),
    [
        (call(torch.sin), ALL, ("passed", "")),
        (call(cube()), ALL, ("passed", "")),  # torch.func refuses it, but nobody claimed the nestings that need that
        (call(lambda x: x.view(2)), ALL, ("rejected", "")),
        (call(torch.relu, 0.0, 1.0), ALL, ("inconclusive", "")),
        (call(torch.sqrt), ALL, ("inconclusive", "")),
        (call(lambda x: F.binary_cross_entropy(x, torch.ones_like(x)), 1.0), ALL, ("inconclusive", "")),
        (call(cube(jvp=raising(NotImplementedError()))), ALL, ("inconclusive", "")),
        (call(cube(lambda x, g: g)), ALL, ("mismatch", "grad")),
        (call(cube(detached)), ALL, ("mismatch", "gradgrad")),
        (call(cube(detached)), ["grad"], ("passed", "")),
        (call(cube(jvp=lambda x, t: t)), ALL, ("mismatch", "forward_ad")),
        (call(cube(detached, jvp=lambda x, t: t)), ALL, ("mismatch", "gradgrad")),  # the jvp's fault hides nothing
        (call(cube(raising(IndexError()))), ALL, ("error", "grad")),
        (call(cube(raising(IndexError())), float("inf")), ALL, ("error", "grad")),  # where the checker does not look
        (call(lambda x: cube(raising(IndexError()))(x[:0])), ["grad"], ("error", "grad")),
    ],
)
def test_diagnoses(example, checks, expected):
    diagnosis = diagnose(example, checks)
    assert (diagnosis.status, diagnosis.check) == expected, diagnosis.message


@pytest.mark.skipif(not "2.11" <= torch.__version__ < "2.14", reason="a later torch may have repaired it")
def test_tries_forward_over_forward_only_where_all_plain_checks_are_claimed():
    example = call(lambda x: F.layer_norm(x, (3,)))
    assert diagnose(example, ALL).check == "fwgrad_fwgrad"
    assert diagnose(example, PLAIN_CHECKS).status != "mismatch"


@pytest.mark.parametrize(
    ("name", "promised", "disclaimed"),
    [
        ("to_sparse", [torch.ones(2)], [torch.eye(2)]),
        ("scatter_add", [None, 0, torch.ones(2), torch.ones(2)], [None, 0, torch.ones(1), torch.ones(2)]),
        ("linalg.svd", [torch.tensor([[2.0, 0], [0, 1]])], [torch.eye(2)]),
        ("linalg.qr", [torch.eye(2, 3)], [torch.ones(2, 3)]),
        ("linalg.cholesky_ex", [torch.eye(2)], [-torch.eye(2)]),
    ],
)
def test_passes_over_only_what_torch_disclaims(name, promised, disclaimed):
    assert not torch_disclaimers.disclaimed(name, Call(torch.linalg.cholesky_ex, promised, {}))
    assert torch_disclaimers.disclaimed(name, Call(torch.linalg.cholesky_ex, disclaimed, {}))


def test_compares_with_the_call_on_another_device():
    assert compare(call(torch.sin), call(torch.sin), ALL).status == "passed"
    assert compare(call(lambda x: x.sin() + 1e-3), call(torch.sin), ALL).status == "devices"
    assert compare(call(torch.sin), call(raising(RuntimeError())), ALL).status == "passed"
    assert compare(call(torch.sin), call(F.dropout), ALL).status == "passed"
    assert compare(call(lambda x: x, 0.0), call(torch.relu, 0.0), ALL).status == "inconclusive"


@pytest.mark.parametrize("check", ALL)
def test_each_body_passes_a_right_op_and_fails_a_wrong_one(check):
    def wrong(x):
        return x * x.detach().sin() * x

    for body in bodies.candidates(Fault("op", "cpu", "mismatch", check), ALL, 3):
        scope = {"torch": torch, "gradaudit": gradaudit, "inputs": list(call(None).args)}
        exec(body.source("test", 1), scope)
        scope["function"] = torch.sin
        scope["test"]()
        scope["function"] = wrong
        with pytest.raises((AssertionError, RuntimeError), match=r"mismatch|not close"):
            scope["test"]()
