import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

from gradaudit.check import GradientMismatch, Inconclusive, check_grads
from tests.check.kit import C128, F64, custom, mismatch, rnd, shown, spoil, val

BOTH = ("rev", "fwd")


def test_every_nesting_is_checked():
    report = check_grads(lambda x, *, z: {"y": (x * z).sin()}, [rnd(4)], {"z": rnd(4, dtype=C128)}, order=3, modes=BOTH)
    assert len({derivative.modes for derivative in report.derivatives}) == 2 + 4 + 8
    assert (report.inputs, report.outputs) == (("args[0]", "kwargs['z']"), ("output['y']",))


def test_reverse_over_a_jvp_rule_that_works_in_place():
    assert check_grads(lambda x: x.softmax(0), [rnd(5)], order=2, modes=BOTH)


def test_report_reads_well():
    report = check_grads(torch.sin, [rnd(40, dtype=torch.float32)], order=2, seed=7)
    assert_expected_inline(
        str(report),
        """\
Checked output with respect to args[0] (seed 7)
  rev: probe, 15 calls, against float64
    each entry to atol 1e-05, rtol 0.001; scale to 0.0045% in the given dtypes
  rev over rev: probe, 14 calls, against float64
    each entry to atol 1e-05, rtol 0.001; scale to 0.0048% in the given dtypes""",
    )


@pytest.mark.parametrize("modes", [("rev", "rev"), ("rev", "fwd"), ("fwd", "rev"), ("rev", "rev", "rev")])
def test_fault_in_one_nesting_is_named(modes):
    def sine(depth):
        """Its derivatives are right, except along the path of `modes`."""
        if depth == len(modes):
            return lambda x: -torch.sin(x + depth * torch.pi / 2)

        def rule(mode):
            following = sine(depth + 1) if modes[depth] == mode else None
            return lambda x, w: w * (following(x) if following else torch.cos(x + depth * torch.pi / 2))

        return custom(lambda x: torch.sin(x + depth * torch.pi / 2), rule("rev"), rule("fwd"))

    error = mismatch(sine(0), [rnd(5)], order=len(modes), modes=modes)
    assert error.modes == modes


def test_failure_names_nested_tensors_and_the_seed():
    error = mismatch(lambda d: [d["a"][0], spoil(torch.conj)(d["a"][1])], [{"a": [rnd(2), rnd(1, dtype=C128)]}], seed=5)
    assert_expected_inline(
        shown(error),
        """\
Jacobian mismatch for output[1] with respect to args[0]['a'][1].
  output:     output[1] at [0], imag part
  input:      args[0]['a'][1] at [0], imag part
  analytic:   -1
  numeric:    1  (atol 1e-05, rtol 0.001)
  The backward of Op is to blame, at kit.py, called at test_check_grads.py.
  Pattern: a conjugate is missing, or one too many.
  derivative: rev (order 1), seed 5""",
    )
    assert error.seed == 5


def test_detached_output_gets_a_hint():
    assert "Was it detached?" in str(mismatch(lambda x: (x.sin(), x.detach().cos()), [rnd(30)]))


def test_module_is_left_as_it_was():
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    report = check_grads(module, [rnd(6, 3, dtype=torch.float32).detach()])
    assert report.inputs[0] == "parameters['0.weight']" and len(report.inputs) == 4
    assert all(torch.equal(tensor, before[name]) for name, tensor in module.state_dict().items())
    assert all(parameter.grad is None for parameter in module.parameters())


def test_generator_argument_is_replayed_and_restored():
    generator = torch.Generator().manual_seed(1)
    state = generator.get_state()
    assert check_grads(lambda x, g: x * torch.rand(20, generator=g), [rnd(20), generator])
    assert torch.equal(generator.get_state(), state)


def test_overlapping_inputs():
    base = rnd(12)
    assert check_grads(lambda a, b, c: a[:5] * b * c.sum(), [base, base[:5], base.unfold(0, 4, 2)], modes=BOTH)
    assert check_grads(lambda a, b: a * b * (a is b), [base, base]).inputs == ("args[0]",)


@pytest.mark.parametrize("view", [lambda x: x[::2, 1:], torch.t, torch.conj], ids=["gaps", "transposed", "conj"])
def test_strides_and_the_conjugate_bit_reach_the_function(view):
    x, seen = view(rnd(4, 5, dtype=C128)), set()
    check_grads(lambda y: seen.add((y.stride(), y.is_conj())) or y.sin(), [x], order=2, modes=BOTH)
    assert seen == {(x.stride(), x.is_conj())}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_input_is_checked_in_its_stored_values(layout):
    x = rnd(3, 4).detach().relu().to_sparse(layout=layout).requires_grad_()
    assert check_grads(lambda s: s.to_dense().sin(), [x])
    assert mismatch(lambda s: spoil(torch.neg)(s.to_dense()), [x]).witness.input.name == "args[0].values()"


def test_empty_input():
    assert check_grads(torch.sum, [rnd(0, 3)], order=2, modes=BOTH).derivatives[0].method == "empty"


def test_runs_under_no_grad():
    with torch.no_grad():
        assert check_grads(torch.sin, [rnd(3)])


@pytest.mark.parametrize("mode", BOTH)
def test_rule_that_is_right_only_for_positive_weights(mode):
    assert "not linear" in str(mismatch(spoil(torch.abs), [rnd(5)], modes=[mode]))


def test_unsupported_modes_raise_torchs_errors():
    with pytest.raises(NotImplementedError, match="jvp"):
        check_grads(custom(torch.clone, lambda x, g: g), [rnd(3)], modes=BOTH)
    with pytest.raises(RuntimeError, match="not implemented") as caught:
        check_grads(torch.special.zeta, [val([2.5]), val([1.5])])
    assert not isinstance(caught.value, GradientMismatch)

    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, g: g * 2))

    with pytest.raises(RuntimeError, match="once_differentiable"):
        check_grads(lambda x: Once.apply(x.sin()), [rnd(3)], order=2)


@pytest.mark.parametrize("mode", BOTH)
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (torch.abs, [0.0, 1.0]),
        (torch.abs, [0.0, *range(1, 200)]),
        (torch.median, [1.0, 1.0, 1.0]),
        (torch.amax, [2.0, 2.0, *range(-40, 0)]),
        (torch.floor, [102.0]),
        (torch.floor, [1e20]),
        (torch.sqrt, [0.0, 4.0]),
        (torch.sin, [torch.inf]),
        (custom(lambda x: x + 1e20, lambda x, g: 0 * g, lambda x, t: 0 * t), [1.0]),
    ],
    ids=["kink", "kink_among_many", "triple_tie", "tie", "jump", "staircase", "edge", "infinite", "absorbed"],
)
def test_inconclusive(function, x, mode):
    with pytest.raises(Inconclusive) as caught:
        check_grads(function, [val(x)], modes=[mode])
    assert caught.value.modes == (mode,)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (torch.relu, [9e-7, -1e-9]),
        (torch.log, [1e-7, 1e-30, 50.0]),
        (torch.exp, [46.0, -46.0]),
        (torch.square, [1e7, 3.0]),
    ],
    ids=["near_kink", "near_pole", "steep", "huge"],
)
def test_verdict_where_the_default_step_is_useless(function, x):
    assert check_grads(function, [val(x)], modes=BOTH)
    assert mismatch(lambda x: function(spoil(lambda g: g * 3)(x)), [val(x)]).witness


@pytest.mark.parametrize("size", [3, 40])
@pytest.mark.parametrize("lost", [0, 1, 2])
def test_zero_gradient_shows_at_every_magnitude_among_others(lost, size):
    keep = torch.ones(size, dtype=F64)
    keep[lost] = 0
    x = val([0.3, 1e100, 1e300, *[1.0] * (size - 3)])
    with pytest.raises((GradientMismatch, Inconclusive)):
        check_grads(lambda x: spoil(lambda g: g * keep)(torch.where(x < 1, x.tanh(), x)), [x])


def test_function_that_rounds_inside():
    x = val([20.0, 25.0, 30.0])
    assert check_grads(lambda x: x.float().double(), [x])
    with pytest.raises((GradientMismatch, Inconclusive)):
        check_grads(lambda x: x.detach().float().double() + 0 * x, [x])


def test_max_calls_refuses_a_long_comparison_but_not_a_probe():
    def rough(x):
        return spoil(lambda g: g * (1 + 1e-4))(x.cumsum(0))

    check_grads(torch.linalg.det, (rnd(12, 12) / 4,), max_calls=1)
    with pytest.raises(Inconclusive, match="Raise max_calls"):
        check_grads(rough, (rnd(144),), max_calls=100)
    assert check_grads(rough, (rnd(144),)).derivatives[0].method == "entries"


def test_wrong_entry_beside_a_kink_is_still_wrong():
    assert mismatch(lambda x: spoil(torch.neg)(x.relu()), [val([0.0, 0.0, 1.0])]).witness.input.index == (2,)


def test_nan_gradient_of_a_smooth_function_is_wrong():
    assert mismatch(lambda x: torch.where(x > 0, x.sqrt(), 0), [val([-1.0, 4.0])]).witness.numeric == 0


HOSTILE = st.sampled_from([0.0, 1.0, -1.0, 0.5, 1e-12, -1e-7, 1e-3, 30.0, 1e6, -1e9, 1e15]) | st.floats(-3, 3)


@settings(max_examples=100)
@given(
    st.sampled_from(
        [torch.tanh, torch.relu, torch.median, torch.amax, torch.sum, torch.log1p, F.softplus, torch.diff, torch.sin]
    ),
    st.lists(HOSTILE, min_size=2, max_size=6),
    st.sampled_from(BOTH),
)
def test_right_gradient_is_never_called_wrong(function, values, mode):
    try:
        assert len(check_grads(function, [val(values)], order=2, modes=[mode]).derivatives) == 2
    except Inconclusive as doubt:
        assert "another point" in str(doubt)


@settings(max_examples=60)
@given(st.lists(HOSTILE, min_size=1, max_size=20), st.sampled_from([0.0, 0.99, -1.0]))
def test_wrong_gradient_never_passes(values, factor):
    with pytest.raises((GradientMismatch, Inconclusive)):
        check_grads(lambda x: spoil(lambda g: g * factor)(x).cumsum(0), [val(values)])


@pytest.mark.parametrize(
    ("error", "message", "function", "args", "options"),
    [
        (TypeError, "tuple or list", torch.sin, rnd(2), {}),
        (ValueError, "requires grad", torch.sin, [torch.ones(2, dtype=F64)], {}),
        (ValueError, "order", torch.sin, [rnd(2)], {"order": 0}),
        (ValueError, "modes", torch.sin, [rnd(2)], {"modes": "rev"}),
        (ValueError, "time_limit", torch.sin, [rnd(2)], {"time_limit": 0}),
        (ValueError, "atol", torch.sin, [rnd(2)], {"atol": -1}),
        (ValueError, "nothing to check", torch.argmax, [rnd(2)], {}),
        (TypeError, "cannot look into", lambda x: (x, torch.distributions.Normal(x, 1)), [rnd(2)], {}),
    ],
)
def test_bad_input(error, message, function, args, options):
    with pytest.raises(error, match=message):
        check_grads(function, args, **options)


def test_function_that_ignores_its_argument_is_refused():
    x = rnd(3)
    with pytest.raises(ValueError, match=r"reads args\[0\] from somewhere"):
        check_grads(lambda _: x.sin(), [x])
