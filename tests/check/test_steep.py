"""Right gradients whose finite differences are poor: they pass cheaply, and no wrong entry hides behind them."""

import importlib.util
import random
import re
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradaudit import GradientMismatch, WeakCheckWarning, gradcheck
from gradaudit.check.judges.doubting import MOST_CALLS
from tests.check.kit import F64, Counted, agreed, custom, rnd, spoil, val

spec = importlib.util.spec_from_file_location("cases", Path(__file__).parents[2] / "benchmarks/checker_cases.py")
spec.loader.exec_module(cases := importlib.util.module_from_spec(spec))

KINDS = [
    "long sum",
    "high frequencies",
    "a few huge outputs",
    "large outputs",
    "a few near singular",
    "ReLU net, 100,000 activations",
    "wide step",
    "near tie",
    "reciprocal",
    "huge product",
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fast_mode", [False, True])
@pytest.mark.parametrize("name", KINDS)
def test_exact_gradient_passes_strictly_in_few_calls(name, fast_mode):
    function, inputs, options = cases.build(cases.EXACT[name])
    counted = Counted(function)
    assert gradcheck(counted, inputs, fast_mode=fast_mode, **options)
    assert counted.calls < 200


@pytest.mark.parametrize(("zero", "fast_mode"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("name", KINDS)
def test_wrong_entry_in_the_noisiest_row_is_caught(name, zero, fast_mode):
    function, inputs, options = cases.build(cases.EXACT[name])
    row = cases.worst_row(function, inputs)
    wrong = cases.with_wrong_entry(function, inputs, options, row, random.Random(0), zero=zero)
    with pytest.raises(GradientMismatch) as caught:
        gradcheck(wrong, inputs, fast_mode=fast_mode, **options)
    assert caught.value.witness.output.index == tuple(
        map(int, torch.unravel_index(torch.tensor(row), wrong(*inputs).shape))
    )


@given(distance=st.floats(1e-9, 9e-7), side=st.sampled_from([-1, 1]), size=st.sampled_from([3, 40, 2000]))
def test_kink_inside_eps_fails_only_a_wrong_gradient(distance, side, size):
    x = rnd(size)
    x.data[1] = side * distance
    assert gradcheck(lambda x: x.abs().cumsum(0), x)
    flipped = spoil(lambda g: g * (1 - 2 * (torch.arange(size) == 1)))
    assert not gradcheck(lambda x: flipped(x).abs().cumsum(0), x, raise_exception=False)


@pytest.mark.parametrize("size", [2, 500])
def test_true_kink_fails_full_mode_and_is_named(size):
    x = rnd(size)
    x.data[1] = 0
    assert not agreed(torch.relu, x)
    with pytest.raises(GradientMismatch, match="a kink here, with slopes of 0 and 1"):
        gradcheck(torch.relu, x)


def test_true_kink_gets_fast_modes_verdict_in_fast_mode():
    x = rnd(4000)
    x.data[7] = 0
    with pytest.warns(WeakCheckWarning, match=r"a kink in input 0 at \[7\]") as caught:
        assert gradcheck(torch.relu, x, fast_mode=True)
    assert caught[0].filename == __file__
    with pytest.raises(GradientMismatch, match="torch's fast mode"):
        gradcheck(torch.relu, val([0.0, 0.0]), fast_mode=True)


def hidden_error(function, inputs, options):
    with pytest.warns(WeakCheckWarning, match="too noisy|noise") as caught:
        assert gradcheck(function, inputs, fast_mode=True, **options)
    (message,) = (str(each.message) for each in caught if each.category is WeakCheckWarning)
    return float(re.search(r"an error of up to (\S+) could have hidden", message)[1])


@pytest.mark.filterwarnings("ignore:Input #")
@pytest.mark.parametrize("name", cases.NOISY)
def test_noisy_entries_in_fast_mode_end_soon_and_say_what_could_hide(name):
    function, inputs, options = cases.build(cases.NOISY[name])
    counted = Counted(function)
    hidden = hidden_error(counted, inputs, options)
    assert counted.calls <= MOST_CALLS

    def leak(g):
        return g + 10 * hidden * (torch.arange(g.numel()) == 5).view(g.shape) * g.flatten()[0]

    with pytest.raises(GradientMismatch):
        gradcheck(lambda x, w: spoil(leak)(function(x, w)), inputs, fast_mode=True, **options)


def test_noisy_entries_that_are_few_are_settled_in_fast_mode():
    x = (500 * rnd(30, 3)).detach().requires_grad_()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert gradcheck(
            lambda x, m: (x @ m) / (1 + x @ m[:, :1] * 1e-4),
            (x, torch.eye(3, dtype=F64).requires_grad_()),
            fast_mode=True,
        )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [100, 120, 130])
def test_shortcuts_in_fast_mode_leave_the_calls_for_the_entries(size):
    assert gradcheck(lambda x: (4 * x).exp().cumsum(0), rnd(size), fast_mode=True)


def test_forward_mode_needs_no_backward():
    def refuse(x, g):
        raise ValueError("no backward")

    sin, weights = custom(torch.sin, refuse, lambda x, t: t * x.cos()), rnd(300, 300).detach()
    assert gradcheck(lambda x: (sin(x) @ weights) ** -2, rnd(300), check_forward_ad=True, check_backward_ad=False)
