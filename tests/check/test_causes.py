"""What a failure says about its cause."""

import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from gradaudit import GradientMismatch, Inconclusive, check_grads, gradcheck
from gradaudit.check.errors import Topic
from gradaudit.check.intercept import intercept
from tests.check.kit import BF16, C128, F32, F64, Counted, custom, halved, mismatch, rnd, scaled, spoil, val

MATRIX = rnd(6, 6, seed=3).detach()


def routed(function, inputs):
    with intercept(ours=True):
        torch.autograd.gradcheck(function, inputs)


ENTRANCES = pytest.mark.parametrize("entrance", [check_grads, gradcheck, routed])


def causes(entrance, function, *inputs):
    with pytest.raises((GradientMismatch, Inconclusive)) as caught:
        entrance(function, inputs)
    assert all(cause.text in str(caught.value) for cause in caught.value.causes)
    return {cause.topic: cause.text for cause in caught.value.causes}


def line_with(function, words):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(number for number, line in enumerate(lines) if words in line)}"


class Faulty(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)

    @staticmethod
    def backward(ctx, g):
        return 2.2 * g


@ENTRANCES
def test_backward_is_named_with_its_line(entrance):
    found = causes(entrance, lambda x: scaled(1)(Faulty.apply(scaled(1)(x).sin()) + x), rnd(20))
    assert f"The backward of Faulty is to blame, at {line_with(Faulty, 'def backward')}" in found[Topic.BACKWARD]


@settings(max_examples=4)
@given(st.integers(0, 19), st.sampled_from([F64, F32]))
def test_one_call_among_twenty_is_named(culprit, dtype):
    def model(x):
        for number in range(20):
            x = scaled(1.05 if number == culprit else 1)(x @ MATRIX.to(x.dtype) / 3).tanh() + x / 2
        return x

    assert f"call {culprit + 1} of 20" in causes(check_grads, model, rnd(2, 6, dtype=dtype))[Topic.BACKWARD]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_is_not_blamed_for_what_it_holds(reentrant):
    found = causes(check_grads, lambda x: checkpoint(Faulty.apply, x, use_reentrant=reentrant).sin(), rnd(20))
    assert "of Faulty" in found[Topic.BACKWARD]


def test_backward_of_a_library_op_is_named():
    @torch.library.custom_op("gradaudit_test::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    def backward(ctx, g):
        return g

    double.register_autograd(backward)
    assert line_with(backward, "def") in causes(check_grads, lambda x: double(x).sin(), rnd(20))[Topic.BACKWARD]


@ENTRANCES
def test_detach_is_named_and_a_harmless_one_is_not(entrance):
    def function(x):
        shifted = x - x.max().detach()
        return shifted.softmax(0) * x.std().detach()

    assert f"detach at {line_with(function, 'std')} " in causes(entrance, function, rnd(20))[Topic.DETACH]


PATTERNS = {
    "constant factor, 0.5 times": (halved, rnd(6, 6)),
    "wrong sign": (spoil(torch.neg), rnd(6, 6)),
    "all zeros": (scaled(0), rnd(6, 6)),
    "conjugate is missing": (custom(torch.sin, lambda x, g: g * x.cos()), rnd(6, dtype=C128)),
    "transpose of the right one": (custom(lambda x: x @ MATRIX, lambda x, g: MATRIX @ g.T), rnd(6, 6)),
    "transpose is missing": (custom(lambda x: x @ MATRIX, lambda x, g: g @ MATRIX), rnd(5, 6)),
    "last 3 of 35 along dim 0": (spoil(lambda g: torch.cat([g[:32], 0 * g[32:]])), rnd(35, 4)),
    "last 2 of 18 along dim 1": (spoil(lambda g: torch.cat([g[:, :16], -g[:, 16:]], 1)), rnd(4, 18)),
}


@pytest.mark.parametrize("entrance", [check_grads, gradcheck])
@pytest.mark.parametrize("words", PATTERNS)
def test_pattern(words, entrance):
    assert words in causes(entrance, *PATTERNS[words])[Topic.PATTERN]


def test_no_pattern_is_made_up():
    assert Topic.PATTERN not in causes(check_grads, custom(torch.exp, lambda x, g: -g), val([0.36, 0.4, 0.38]))
    assert Topic.PATTERN not in causes(check_grads, spoil(lambda g: g.roll(1)), rnd(40))


def test_nothing_is_spent_on_causes_that_nobody_reads():
    silent, raising = Counted(halved), Counted(halved)
    assert not gradcheck(silent, rnd(20), raise_exception=False)
    assert causes(gradcheck, raising, rnd(20)) and silent.calls < raising.calls


def test_nan_at_a_kink_is_wrong_and_its_op_is_named():
    def distance(a, b, least=0.0):
        squares = (a - b).square().sum(-1)
        return (squares + least).sqrt()

    points = val([[1.0, 2.0], [0.3, 0.1]]), val([[1.0, 2.0], [0.5, 0.7]])
    text = causes(check_grads, distance, *points)[Topic.NAN]
    assert f"made by PowBackward0 for the op at {line_with(distance, 'square()')}" in text
    assert f"infinity made by SqrtBackward0 for the op at {line_with(distance, 'sqrt()')}" in text
    assert check_grads(distance, (*points, 0.01))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_nan_that_only_the_short_dtype_makes_is_wrong(dtype):
    x = val([0.5, 100.0], dtype)
    message = str(mismatch(lambda x: torch.where(x.exp().isinf(), x, x.exp().log1p()), [x]))
    assert "args[0] at [1] is nan" in message and "ExpBackward0" in message
    assert check_grads(lambda x: torch.where(x > 20, x, x.clamp(max=20).exp().log1p()), [x])


@pytest.mark.parametrize("x", [rnd(8), rnd(5000), rnd(80, dtype=BF16)], ids=["tiny", "large", "short"])
def test_function_that_keeps_state_is_inconclusive(x):
    drift = Counted(lambda x: (x + drift.calls / 20).sin())
    with pytest.raises(Inconclusive, match="same inputs"):
        check_grads(drift, [x])
    assert drift.calls < 100


def test_gradcheck_fails_a_function_that_keeps_state_and_says_so():
    drift = Counted(lambda x: (x + drift.calls / 20).sin())
    assert list(causes(gradcheck, drift, rnd(8))) == [Topic.STATE]


def solver(tolerance, factor=1.0):
    """Finds the fixed point of z = tanh(z / 2 + b), and has the implicit gradient."""

    def solve(b):
        z, last = b.tanh(), b
        while (z - last).abs().max() > tolerance:
            z, last = (z / 2 + b).tanh(), z
        return z

    return custom(solve, lambda b, g: factor * g / (1 / (1 - solve(b) ** 2) - 0.5))


def test_solver_that_stops_early():
    x = (rnd(8) / 4).detach().requires_grad_()
    with pytest.raises(Inconclusive, match="solver's noise"):
        check_grads(solver(3e-3), [x])
    assert check_grads(solver(1e-12), [x])
    assert "1.02 times" in str(mismatch(solver(1e-12, 1.02), [x]))


@ENTRANCES
def test_noise_in_the_outputs(entrance):
    noisy = custom(lambda x: x.sin() + 1e-7 * (1e9 * x).sin(), lambda x, g: g * x.cos())
    assert "noise of about" in causes(entrance, noisy, rnd(20))[Topic.NOISE]


def covariance(dtype=F64):
    root = rnd(6, 6, dtype=dtype).detach()
    return (root @ root.mH + torch.eye(6)).requires_grad_()


def density(matrix):
    return torch.distributions.MultivariateNormal(torch.zeros(6, dtype=F64), matrix).log_prob(MATRIX[0])


@pytest.mark.parametrize(
    ("function", "dtype"), [(density, F64), (torch.linalg.cholesky, C128), (torch.linalg.eigvalsh, F32)]
)
def test_input_that_must_stay_symmetric(function, dtype):
    assert "must stay symmetric" in str(check_grads(function, [covariance(dtype)]))
    assert mismatch(lambda x: function(scaled(1.1)(x)), [covariance(dtype)])


def test_gradcheck_fails_such_an_input_and_says_so():
    assert list(causes(gradcheck, torch.linalg.cholesky, covariance())) == [Topic.SYMMETRY]


def test_symmetric_point_hides_no_transpose():
    assert mismatch(PATTERNS["transpose of the right one"][0], [covariance()])
    assert check_grads(lambda x: x @ MATRIX, [covariance()]).notes == ()
