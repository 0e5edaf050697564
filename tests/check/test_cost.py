"""Which method settles which problem, in calls rather than seconds."""

import itertools
import logging
import time
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from gradaudit.check import GradientMismatch, Inconclusive, Place, check_grads, gradcheck
from gradaudit.check.derivatives import reverse
from gradaudit.check.methods import rows
from tests.check.kit import C128, F64, Counted, agreed, custom, rnd, spoil

MODES = pytest.mark.parametrize("mode", ["rev", "fwd"])
roughly = spoil(lambda g: g * (1 + 1e-4))  # within rtol, but far above what a probe can certify


def options(mode):
    return {"check_forward_ad": mode == "fwd", "check_backward_ad": mode == "rev"}


def calls(function, *inputs, **settings):
    counted = Counted(function)
    assert gradcheck(counted, inputs, **settings)
    return counted.calls


@pytest.mark.parametrize("function", [torch.tanh, partial(torch.fft.rfft, norm="ortho"), lambda x: x.softmax(0)])
@pytest.mark.parametrize("size", [100, 10_000])
def test_right_gradient_takes_a_few_calls_at_any_size(function, size):
    assert calls(function, rnd(size)) <= 7


@pytest.mark.parametrize(
    "function",
    [lambda x: 1e4 * x.sin(), lambda x: (x * 300).sin(), lambda x: x + 1e4, lambda x: (x + 600) - 600],
    ids=["large_slopes", "curved", "large_values", "cancelling"],
)
def test_rounding_and_curvature_are_probed_away(function):
    assert calls(lambda x: function(x.flip(0)), rnd(3000)) < 120


@MODES
def test_a_steep_function_of_several_inputs_is_probed_too(mode):
    x, y = rnd(30, 30), rnd(30, 30, seed=1)
    assert calls(lambda x, y: 300 * (x @ y).sin(), x, y, **options(mode)) < 200


def test_kinks_that_full_mode_accepts_are_isolated():
    x = rnd(20_000).detach()
    x[[5, 7000, 15_000, 19_999]] = 0
    assert calls(lambda x: x.abs().flip(0), x.requires_grad_()) < 1200


@MODES
def test_witness_takes_a_logarithmic_search(mode):
    weights = torch.ones(50_000, dtype=F64)
    weights[31_337] = 1.002
    function = Counted(spoil(lambda g: g * weights))
    with pytest.raises(GradientMismatch) as caught:
        gradcheck(function, rnd(50_000), **options(mode))
    assert caught.value.witness.input == Place("input 0", (31_337,))
    assert function.calls < 300


@MODES
@pytest.mark.parametrize("dtype", [F64, C128])
def test_elementwise_function_is_compared_in_one_pass(mode, dtype):
    x, y = rnd(3000, dtype=dtype), rnd(3000, seed=1)
    assert calls(lambda x, y: roughly(x.sin() * y), x, y, **options(mode)) < 1000

    weights = torch.ones(3000, dtype=F64)
    weights[1234] = 1.002
    x.data[1234] = 0.02  # so that this entry is not among the largest residuals
    with pytest.raises(GradientMismatch) as caught:
        gradcheck(lambda x: roughly(spoil(lambda g: g * weights)(x * x)), x, **options(mode))
    assert caught.value.witness.input.index == caught.value.witness.output.index == (1234,)


@MODES
def test_entry_off_the_diagonal_is_not_taken_for_one(mode):
    def leak(g):
        g = g * (1 + 5e-4)
        g[3] += 2e-5 * g[67]
        return g

    assert not agreed(spoil(leak), rnd(128), **options(mode))


@MODES
@pytest.mark.parametrize("error", [0, 2e-5])
def test_entries_are_streamed_in_blocks(mode, error, monkeypatch):
    monkeypatch.setattr(reverse, "BLOCK", 500)

    def function(a, z):
        leak = custom(torch.zeros_like, lambda x, g: error * g, lambda x, t: error * t)
        return roughly(torch.cat([z.flip(0), a, leak(z[-1:])]))

    assert agreed(function, (rnd(3), rnd(20, dtype=C128)), **options(mode)) == (error == 0)


def test_zero_atol_compares_entries():
    assert agreed(torch.exp, rnd(30), atol=0)
    assert not agreed(spoil(lambda g: g + 1e-20 * g.roll(1)), rnd(30), atol=0)


@pytest.fixture
def slow_clock(monkeypatch):
    """Each look at the clock takes a second. The plugin is kept from showing the notices."""
    monkeypatch.setattr(logging.getLogger("gradaudit"), "handlers", [])
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)


def test_long_comparison_is_announced(slow_clock, caplog):
    with caplog.at_level(logging.WARNING, "gradaudit"):
        assert gradcheck(lambda x: roughly(x.flip(0)), rnd(40))
    assert "entries one by one takes 120 calls, about" in caplog.text


@pytest.mark.parametrize(("limit", "message"), [(5, "time limit ran out"), (700, "calls, about")])
def test_time_limit(slow_clock, limit, message):
    with pytest.raises(Inconclusive, match=message):
        check_grads(lambda x: roughly(x.flip(0)), (rnd(400),), time_limit=limit)


def test_no_tensor_is_much_larger_than_the_problem_or_a_fixed_size(monkeypatch):
    monkeypatch.setattr(rows, "_ENTRIES", 100_000)

    class Largest(torch.overrides.TorchFunctionMode):
        size = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
            return result

    x = rnd(1, 3, 64, 64)
    with Largest() as largest:
        assert gradcheck(lambda x: F.avg_pool2d(x, 2).unbind(2), x)
        assert not gradcheck(spoil(torch.neg), x, raise_exception=False)
    assert x.numel() <= largest.size <= 12 * x.numel()


def test_long_probe_says_so_once(slow_clock, caplog):
    with caplog.at_level(logging.WARNING, "gradaudit"):
        assert gradcheck(lambda x: (x.flip(0) * 300).sin(), rnd(3000))
    assert caplog.messages == ["A gradient check has run for 11 s, and goes on."]


def test_full_mode_on_noisy_entries_costs_little_more_than_torchs():
    ours, theirs = (Counted(lambda x: roughly(x.cumsum(0))) for _ in range(2))
    assert gradcheck(ours, rnd(300)) and torch.autograd.gradcheck(theirs, rnd(300))
    assert ours.calls <= 1.5 * theirs.calls


@MODES
def test_entry_off_a_huge_diagonal_is_found_by_halving(mode):
    leak = custom(
        torch.zeros_like,
        lambda x, g: 2e-5 * g.roll(77) * (torch.arange(5000) == 99),
        lambda x, t: 2e-5 * t.roll(-77) * (torch.arange(5000) == 22),
    )
    function = Counted(lambda x: 1e8 * x.sin() + leak(x))
    with pytest.raises(GradientMismatch) as caught:
        gradcheck(function, rnd(5000), **options(mode))
    assert (caught.value.witness.output.index, caught.value.witness.input.index) == ((22,), (99,))
    assert function.calls < 200


def test_probe_reads_few_values_back(monkeypatch):
    """Each read would make a GPU wait."""
    inputs, reads = [rnd(500, seed=seed) for seed in range(10)], []

    def watch(owner, name):
        read = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: reads.append(name) or read(*args))

    for name in ("item", "tolist", "nonzero", "unique", "__bool__", "__int__", "__float__"):
        watch(torch.Tensor, name)
    watch(torch, "equal")
    assert gradcheck(lambda *xs: tuple(x.sin() for x in xs), inputs)
    assert 0 < len(reads) <= 12
