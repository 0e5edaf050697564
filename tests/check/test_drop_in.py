"""gradcheck and gradgradcheck against torch's full mode."""

import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

from gradaudit import check
from gradaudit.check import GradientMismatch, Place, gradcheck, gradgradcheck
from tests.check.kit import C128, F64, Counted, agreed, custom, rnd, shown, spoil, val


@pytest.mark.parametrize("name", ["gradcheck", "gradgradcheck"])
def test_signature_is_torchs(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(parameter.name, parameter.kind, parameter.default) for parameter in found]

    assert parameters(check) == parameters(torch.autograd)


@settings(max_examples=120)
@given(
    st.integers(1, 45),
    st.integers(1, 30),
    st.sampled_from([F64, C128]),
    st.sampled_from([0, 0.5, 0.9, 1.1, 3, 1e4]),
    st.booleans(),
    st.randoms(use_true_random=True),
)
def test_one_entry_fails_exactly_when_it_exceeds_the_tolerance(columns, rows, dtype, excess, forward, rng):
    seed = rng.randrange(1000)
    matrix = rnd(rows, columns, dtype=dtype, seed=seed).detach() * rng.choice([0, 1, 100])
    row, column = rng.randrange(rows), rng.randrange(columns)
    wrong = matrix.clone()
    phase = rng.choice([1, 1j, 0.6 - 0.8j]) if dtype is C128 else -1
    wrong[row, column] += phase * excess * (1e-5 + 1e-3 * matrix[row, column].abs())
    function = custom(lambda x: matrix @ x, lambda x, g: wrong.mH @ g, lambda x, t: wrong @ t)
    options = {"check_forward_ad": forward, "check_backward_ad": not forward}
    assert agreed(function, rnd(columns, dtype=dtype, seed=seed), **options) == (excess < 1)


def test_failure_names_its_witness():
    def halve_one(g):
        g = g.clone()
        g[20, 7] /= 2
        return g

    with pytest.raises(GradientMismatch) as caught:
        gradcheck(lambda n, x: (x > n, spoil(halve_one)(x).T), (1, torch.ones(30, 40, dtype=F64).requires_grad_()))
    assert_expected_inline(
        shown(caught.value),
        """\
Jacobian mismatch for output 1 with respect to input 1.
  output:     output 1 at [7, 20]
  input:      input 1 at [20, 7]
  analytic:   0.5
  numeric:    1  (atol 1e-05, rtol 0.001)
  The backward of Op is to blame, at kit.py, called at test_drop_in.py.
  derivative: rev (order 1), seed 167615159""",
    )
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.witness.input, copy.modes) == (Place("input 1", (20, 7)), ("rev",))


def test_fast_mode_is_as_strict():
    function, x = custom(lambda x: x.softmax(0), lambda x, g: g * 0), rnd(400)
    assert torch.autograd.gradcheck(function, x, fast_mode=True)
    assert not gradcheck(function, x, fast_mode=True, raise_exception=False)


def test_function_that_ignores_its_arguments():
    layer, x = torch.nn.Linear(6, 7, dtype=F64), rnd(5, 6)
    inputs = (x, *layer.parameters())
    assert agreed(lambda *_: layer(x).tanh(), inputs)
    assert agreed(lambda *_: layer(x).tanh(), inputs, "gradgradcheck")
    assert not agreed(lambda *_: F.linear(x, layer.weight.detach(), layer.bias), inputs)


@pytest.mark.parametrize(
    "view",
    [lambda x: x * 2, lambda x: x.T, lambda x: x[::2, 1:], torch.conj, lambda x: x.conj().imag, lambda x: x[:0]],
    ids=["not_leaf", "transposed", "gaps", "conjugate", "negative", "empty"],
)
def test_views(view):
    x = view(rnd(6, 5, dtype=C128))
    assert gradcheck(torch.sin, x, check_forward_ad=True)
    assert agreed(spoil(torch.neg), x) == (x.numel() == 0)


def test_output_that_is_a_view_of_the_input_or_a_reused_buffer():
    assert agreed(lambda x: (x, x[3:]), rnd(30))
    buffer = torch.empty(30, dtype=F64)
    assert agreed(custom(lambda x: torch.mul(x, 2, out=buffer).detach(), lambda x, g: g.mul_(2)), rnd(30))


def test_outputs_that_do_not_require_grad_are_ignored():
    assert agreed(lambda x: (x.sin(), x.detach().cos()), rnd(30))


def test_function_that_changes_its_input_on_the_first_call():
    weight = rnd(8, 4)
    before = weight.detach().clone()

    def function(weight):
        weight.data[0].clamp_(-0.1, 0.1) if function.first else None
        function.first = False
        return weight.sin()

    function.first = True
    assert gradcheck(function, weight)
    assert torch.equal(weight, before)


def test_default_dtype_and_device_do_not_matter():
    x = rnd(30)
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"):
            assert gradgradcheck(torch.sin, x, check_fwd_over_rev=True, check_batched_grad=True)
            assert not gradcheck(spoil(torch.neg), x, raise_exception=False)
            assert check.check_grads(torch.sin, (x,), order=2, modes=("rev", "fwd"))
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("masked_grad", [False, True])
@pytest.mark.parametrize("layout", ["coo", "hybrid", "repeated", "csr", "csc", "bsr", "bsc"])
def test_sparse_inputs(layout, masked_grad, masked):
    values = rnd(4, 6).detach()
    values[:2, :4] = values[3] = 0
    if layout == "repeated":
        x = torch.sparse_coo_tensor([[0, 1, 1], [2, 0, 0]], [1.0, 2.0, 3.0], (4, 6), dtype=F64)
    elif layout == "hybrid":
        x = values.to_sparse(1)
    else:
        x = values.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=(2, 2) if "b" in layout else None)
    x.requires_grad_()
    before = x.detach().to_dense()
    verdict = gradcheck(lambda s: s.to_dense(masked_grad=masked_grad).sin(), x, masked=masked, raise_exception=False)
    assert verdict == (masked == masked_grad)
    assert torch.equal(x.detach().to_dense(), before)


@pytest.mark.filterwarnings("ignore:Input #0")
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs MKLDNN")
def test_mkldnn_input():
    x = rnd(4, 5, dtype=torch.float32).detach().to_mkldnn().requires_grad_()
    assert agreed(lambda x: x.to_dense() * 2, x, eps=1e-2, atol=1e-2)
    assert not agreed(lambda x: spoil(torch.neg)(x.to_dense()), x, eps=1e-2, atol=1e-2)


def test_float32_warns_and_gets_full_modes_verdict():
    x = rnd(30, dtype=torch.float32)
    with pytest.warns(UserWarning, match="not a double precision"):
        assert not agreed(torch.sin, x)
        assert agreed(torch.sin, x, eps=1e-2, atol=1e-3)


def test_points_without_a_derivative_get_full_modes_verdict():
    x = torch.cat([rnd(80).detach(), torch.zeros(1)]).requires_grad_()
    assert not agreed(torch.relu, x)
    assert agreed(torch.abs, x)
    assert not agreed(torch.sqrt, x)
    assert not agreed(torch.amax, torch.ones(120, dtype=F64, requires_grad=True))


def test_function_that_refuses_a_joint_move():
    def on_the_simplex(p):
        if (p - 0.5).abs().sum() > 1.5e-6:
            raise ValueError("too far")
        return p.log()

    assert agreed(on_the_simplex, torch.full((60,), 0.5, dtype=F64, requires_grad=True))


def test_output_whose_shape_moves():
    with pytest.raises(AssertionError, match="outputs changed"):
        gradcheck(lambda x: x[x > 0], val([0.0, *range(1, 90)]))


@pytest.mark.parametrize("noncontiguous", [False, True])
def test_second_order(noncontiguous):
    options = {"gen_non_contig_grad_outputs": noncontiguous, "check_fwd_over_rev": True}
    assert agreed(lambda x, y: (x * y).sin(), (rnd(5, 4), rnd(4, dtype=C128)), "gradgradcheck", **options)
    seen = []
    cube = custom(lambda x: x**3, lambda x, g: seen.append(g.is_contiguous()) or 3 * g * x * x.detach())
    assert gradcheck(cube, rnd(30))
    seen.clear()
    with pytest.raises(GradientMismatch, match="the gradient of input 0 with respect to input 0") as caught:
        gradgradcheck(cube, rnd(30), **options)
    assert caught.value.modes == ("rev", "rev")
    assert seen[0] != noncontiguous


def test_given_grad_outputs_are_used():
    cube = custom(lambda x: x**3, lambda x, g: 3 * g * x * x.detach())
    assert agreed(cube, rnd(30), "gradgradcheck", grad_outputs=torch.zeros(30, dtype=F64))
    assert not agreed(cube, rnd(30), "gradgradcheck", grad_outputs=torch.ones(30, dtype=F64))


class Stop(BaseException):
    pass


@pytest.mark.parametrize("entry", [gradcheck, gradgradcheck, lambda f, inputs: check.check_grads(f, inputs)])
@pytest.mark.parametrize("last", [1, 2, 3, 5, None])
def test_inputs_and_generator_are_restored(entry, last):
    def body(x, counter):
        counter += 1
        torch.rand(3)
        if function.calls == last:
            raise Stop
        return x.sin()

    function, x, counter = Counted(body), rnd(30), torch.zeros(())
    before, state = x.detach().clone(), torch.get_rng_state()
    if last:
        with pytest.raises(Stop):
            entry(function, (x, counter))
    else:
        assert entry(function, (x, counter))
    assert torch.equal(x, before) and x.grad is None and x._version == 0
    assert counter == 0
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("error", "message", "function", "inputs", "options"),
    [
        (ValueError, "at least one input", torch.sin, torch.ones(2), {}),
        (RuntimeError, "stride 0", torch.sin, rnd(1).expand(3), {}),
        (ValueError, "cannot reach", lambda x, rest: x * rest[0], (rnd(2), [rnd(2)]), {}),
        (ValueError, "to_dense", torch.Tensor.to_sparse, rnd(2), {}),
        (TypeError, "is a dict", lambda x: {"y": x}, rnd(2), {}),
        (ValueError, "eps must be positive", torch.sin, rnd(2), {"eps": 0}),
        (AssertionError, "must be True", torch.sin, rnd(2), {"check_backward_ad": False}),
        (AssertionError, "needs check_forward_ad", torch.sin, rnd(2), {"check_batched_forward_grad": True}),
        (NotImplementedError, "jvp", custom(torch.clone, lambda x, g: g), rnd(20), {"check_forward_ad": True}),
    ],
)
def test_bad_input_is_an_error_and_not_a_verdict(error, message, function, inputs, options):
    with pytest.raises(error, match=message):
        gradcheck(function, inputs, raise_exception=False, **options)


def test_gradgradcheck_needs_a_gradient():
    with pytest.raises(ValueError, match="No output"):
        gradgradcheck(torch.Tensor.detach, rnd(2))
