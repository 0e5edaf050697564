import pytest
import torch
import torch.nn.functional as F

from gradaudit.check import GradientMismatch, Inconclusive, check_grads
from tests.check.kit import rnd, spoil, val

SHORT = [torch.float32, torch.bfloat16, torch.float16]
BOTH = ("rev", "fwd")


def only_in(dtype, function):
    def kernel(x):
        if x.dtype != dtype:
            raise TypeError("unsupported dtype")
        return function(x)

    return kernel


@pytest.mark.parametrize("dtype", [*SHORT, torch.complex64])
def test_right_gradient_is_checked_against_float64(dtype):
    inputs = [rnd(8, 16, dtype=dtype), rnd(16, 4, dtype=dtype)]
    report = check_grads(lambda x, w: (x @ w / 4).sin(), inputs, order=2, modes=BOTH)
    assert all(derivative.widened and derivative.atol == 1e-5 for derivative in report.derivatives)


@pytest.mark.parametrize("dtype", [*SHORT, torch.complex64])
def test_formula_that_is_off_by_less_than_the_format_resolves(dtype):
    with pytest.raises(GradientMismatch):
        check_grads(spoil(lambda g: g * 1.002), [rnd(50, dtype=dtype)])


@pytest.mark.parametrize("mode", BOTH)
@pytest.mark.parametrize("dtype", SHORT)
def test_fault_in_the_short_kernel_alone(dtype, mode):
    def drop_last(g):
        return g if g.dtype is torch.float64 else torch.cat([g[:-1], g[-1:] * 0])

    with pytest.raises(GradientMismatch) as caught:
        check_grads(spoil(drop_last), [rnd(200, dtype=dtype)], modes=[mode])
    witness = caught.value.witness
    assert (witness.input.index, witness.output.index, witness.analytic, witness.numeric) == ((199,), (199,), 0, 1)


@pytest.mark.parametrize("dtype", SHORT)
def test_kernel_without_float64(dtype):
    x = (rnd(30) / 2).detach().to(dtype).requires_grad_()
    assert not check_grads(only_in(dtype, torch.sin), [x], modes=BOTH).derivatives[0].widened
    with pytest.raises(GradientMismatch):
        check_grads(only_in(dtype, lambda x: spoil(torch.neg)(x.sin())), [x])


@pytest.mark.parametrize("mode", BOTH)
@pytest.mark.parametrize("dtype", SHORT)
def test_zero_gradient_does_not_hide_under_a_coarse_tolerance(dtype, mode):
    x = (rnd(20) / 4).detach().to(dtype).requires_grad_()
    assert check_grads(only_in(dtype, lambda x: x.sin() / 2048), [x], modes=[mode])
    with pytest.raises(GradientMismatch, match="all zeros"):
        check_grads(only_in(dtype, lambda x: spoil(lambda g: g * 0)(x).sin() / 2048), [x], modes=[mode])


def test_function_that_computes_in_float32_whatever_it_gets():
    def rms_norm(x):
        return F.rms_norm(x.float(), x.shape[-1:]).to(x.dtype)

    x = rnd(3, 8, dtype=torch.bfloat16)
    assert check_grads(rms_norm, [x]).derivatives[0].widened
    with pytest.raises(GradientMismatch):
        check_grads(lambda x: rms_norm(spoil(lambda g: g * 0.9)(x)), [x])


def test_gradient_that_cancels_to_zero():
    def biased_batch_norm(x, bias):
        return 100 * F.batch_norm(x + bias, None, None, training=True)

    assert check_grads(biased_batch_norm, [rnd(30, 4, dtype=torch.float32), rnd(4, dtype=torch.float32)])


def test_random_op_whose_draws_depend_on_the_dtype():
    assert check_grads(lambda x: x * torch.randn_like(x), [rnd(20, dtype=torch.float32)])


def test_output_that_takes_another_branch_in_float64():
    def pick(x):
        return torch.cat([x[:-2], x[-1:] if x.dtype is torch.float64 else x[-2:-1]])

    assert (
        "output at [2] was not compared" in check_grads(pick, [val([3.0, -2.0, 1.0, 1.125], torch.bfloat16)]).notes[0]
    )


def test_kink_and_overflow_are_inconclusive():
    with pytest.raises(Inconclusive, match="kink"):
        check_grads(torch.relu, [val([0.0, 1.0], torch.float32)])
    with pytest.raises(Inconclusive, match="overflow"):
        check_grads(torch.reciprocal, [val([1e-3], torch.float16)])


def test_small_input_that_rounds_onto_a_kink():
    image, grid = rnd(1, 3, 5, 5, dtype=torch.bfloat16), torch.tensor([[[[-0.46, -3e-4], [0.2, 0.6]]]])
    grid = grid.bfloat16().requires_grad_()
    with pytest.raises(Inconclusive, match="small input"):
        check_grads(F.grid_sample, (image, grid), {"align_corners": False})


def test_selection_that_float64_makes_elsewhere_for_many_outputs():
    def pick(x):
        return x[[0, 1, 2, 3] if x.dtype == torch.float64 else [0, 1, 4, 5]]

    x = val([8.0, 8.0625, 8.125, 8.1875, 8.25, 8.3125], torch.bfloat16)
    assert "another branch" in check_grads(pick, [x]).notes[0]
