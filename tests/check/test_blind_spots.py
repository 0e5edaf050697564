"""Faults that a plain random probe passes and full mode fails."""

import pytest
import torch

from gradaudit.check import GradientMismatch, gradcheck
from gradaudit.check.differences.draws import Draws
from tests.check.kit import C128, F64, Counted, agreed, custom, rnd, spoil, unmaterialized

FORWARD = {"check_forward_ad": True, "check_backward_ad": False}
MODES = pytest.mark.parametrize("mode", [{}, FORWARD], ids=["rev", "fwd"])


def mix(x):
    return x + x.roll(1)


@MODES
@pytest.mark.parametrize(
    "rule",
    [
        lambda g: mix(g) * (g != 0),
        lambda g: mix(g * g / g),
        lambda g: mix(g.clamp(-0.99, 0.99)),
        lambda g: mix(g) * (2 if g.count_nonzero() == 1 else 1),
    ],
    ids=["gate", "quotient", "clamp", "one_hot_path"],
)
def test_rule_that_is_not_linear(rule, mode):
    function = custom(mix, lambda x, g: rule(g.flip(0)).flip(0), lambda x, t: rule(t))
    assert not agreed(function, rnd(60), check_undefined_grad=False, **mode)
    with pytest.raises(GradientMismatch, match="Jacobian mismatch"):
        gradcheck(function, rnd(60), **mode)


@MODES
@pytest.mark.parametrize("part", [torch.real, torch.imag])
def test_gate_on_one_part_of_a_complex_weight(part, mode):
    assert not agreed(spoil(lambda g: g * (part(g) != 0)), rnd(40, dtype=C128), **mode)


def test_backward_that_gives_up_when_one_cotangent_is_undefined():
    function = unmaterialized(lambda x: (2 * x, 3 * x), lambda a, b: None if None in (a, b) else 2 * a + 3 * b)
    assert not agreed(function, rnd(40))


@MODES
def test_nothing_differentiable(mode):
    assert not agreed(lambda x: x.detach() * 2, rnd(40), **mode)
    assert not agreed(lambda x: x.detach() * 1e-9, rnd(40), **mode)
    constant = Counted(torch.ones_like)
    assert gradcheck(constant, rnd(5000), **mode)
    assert constant.calls < 20


@pytest.mark.parametrize("size", [40, 41, 42])
@pytest.mark.parametrize("start", [rnd, lambda size: torch.zeros(size, dtype=F64, requires_grad=True)])
def test_branch_on_an_exact_value(start, size):
    function = custom(lambda x, y: torch.where(y == 0, x, x * y), lambda x, y, g: (g * y, g * x))
    assert not agreed(function, (start(size), torch.zeros(size, dtype=F64, requires_grad=True)))


def test_branch_on_an_exact_value_within_one_input():
    function = custom(
        lambda p: torch.where(p[1] == 0, p[0], p[0] * p[1]), lambda p, g: torch.stack([g * p[1], g * p[0]])
    )
    assert not agreed(function, torch.stack([rnd(40).detach(), torch.zeros(40)]).requires_grad_())


@MODES
def test_hidden_rounding(mode):
    x = torch.linspace(20, 30, 41, dtype=F64, requires_grad=True)
    assert not agreed(lambda x: x.detach().float().double() + 0 * x, x, **mode)


def test_narrow_feature_is_not_stepped_over():
    x = rnd(60)
    centre = x.detach().clone()

    def function(x):
        offset = (x.detach() - centre) / 2e-6
        return 1e3 * x + 1e-4 * offset * torch.exp(-(offset**2))

    assert not agreed(function, x)


def test_error_built_against_the_probes_of_one_point_shows_at_another(monkeypatch):
    drawn, weights = [], Draws.weights
    monkeypatch.setattr(Draws, "weights", lambda *args, **kind: drawn.append(weights(*args, **kind)) or drawn[-1])
    assert gradcheck(torch.clone, rnd(60))
    unseen = torch.linalg.svd(torch.stack(drawn)).Vh[-1]  # orthogonal to every direction that was used
    function = spoil(lambda g: g + g[0] * unseen)
    assert gradcheck(function, rnd(60), raise_exception=False)
    assert not agreed(function, rnd(60, seed=1))


def test_same_tensor_twice_needs_only_the_probe():
    x, function = rnd(3000), Counted(torch.mul)
    assert gradcheck(function, (x, x))
    assert function.calls < 20


def test_base_with_its_view_needs_only_the_probe():
    base = rnd(3000)
    function = Counted(lambda base, view: base[:1500] * view)
    assert gradcheck(function, (base, base[1500:]))
    assert function.calls < 20


def test_base_with_a_view_of_elements_that_both_use():
    base = rnd(40)
    assert not agreed(lambda base, view: base[:20] * view, (base, base[:20]))


@MODES
def test_branch_that_holds_while_any_element_is_zero(mode):
    def function(x):
        return x + x.detach() if (x == 0).any() else x.clone()

    one_zero = rnd(40)
    one_zero.data[7] = 0
    assert not agreed(function, torch.zeros(40, dtype=F64, requires_grad=True), **mode)
    assert not agreed(function, one_zero, **mode)


def test_branch_between_the_zeros_of_one_input():
    function = custom(
        lambda p: torch.where(p[1] == 0, p[0], p[0] * p[1]), lambda p, g: torch.stack([g * p[1], g * p[0]])
    )
    assert not agreed(function, torch.zeros(2, 40, dtype=F64, requires_grad=True))


@MODES
def test_huge_entry_does_not_swallow_a_wrong_one(mode):
    x = torch.zeros(40, dtype=F64, requires_grad=True)
    assert not agreed(lambda x: 2.0**70 * x[0] + x[1:].detach(), x, eps=2**-20, **mode)


def skipping(empty):
    """A square whose backward leaves out what `empty` takes to have no cotangent."""
    return custom(torch.square, lambda x, g: 2 * x * g * ~empty(g))


def blocks_by_first_row(g):
    return (g[::4] == 0).all(-1).repeat_interleave(4)[: len(g), None]


def skips_by_branching(x, g):
    return torch.stack([2 * a * b if b[:-1].any() else 0 * a for a, b in zip(x, g, strict=True)])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("shape", [(8, 33), (21, 70), (300, 129)])
@pytest.mark.parametrize(
    "function",
    [
        skipping(lambda g: ~g[:, :32].ne(0).any(-1, keepdim=True)),
        skipping(lambda g: g[:, : g.shape[1] // 16 * 16].abs().sum(-1, keepdim=True) == 0),
        skipping(lambda g: (g[:-1] == 0).all(0)),
        skipping(lambda g: (g[:, 1:] == 0).all(-1, keepdim=True)),
        skipping(lambda g: (g[:, ::2] == 0).all(-1, keepdim=True)),
        skipping(lambda g: g.flatten()[: g.numel() - 3].abs().max() == 0),
        skipping(blocks_by_first_row),
        custom(torch.square, skips_by_branching),
    ],
    ids=["first_tile", "whole_tiles", "columns", "head", "stride", "flat_tail", "blocks", "branch"],
)
def test_backward_that_skips_what_looks_empty(function, shape, seed):
    with pytest.raises(GradientMismatch, match="Jacobian mismatch"):
        gradcheck(function, rnd(*shape, seed=seed))


def test_backward_that_skips_only_what_is_empty_stays_cheap():
    function = Counted(skipping(lambda g: (g == 0).all(-1, keepdim=True)))
    assert gradcheck(function, rnd(300, 129))
    assert function.calls < 20


def test_hook_that_skips_is_noticed_too():
    def function(x):
        y = x.square()
        if y.requires_grad:
            y.register_hook(lambda g: g * g[:, :32].ne(0).any(-1, keepdim=True) if g is not None else None)
        return y

    assert not agreed(function, rnd(8, 33))


@pytest.mark.parametrize("row", [0, 17, 41, 59])
def test_rule_that_misbehaves_for_a_single_one_in_one_row(row):
    assert not agreed(spoil(lambda g: 2 * g if g[row] == 1 and g.count_nonzero() == 1 else g), rnd(60))


@pytest.mark.parametrize("value", [1.0, -0.5, 255.0, 0.1])
def test_branch_on_a_round_value_that_changes_only_the_slope(value):
    def forward(p):
        return torch.where(p[1] == value, p[0] + 2 * (p[0] - start), p[0])

    start = rnd(40).detach()
    function = custom(forward, lambda p, g: torch.stack([g, 0 * g]))
    assert not agreed(function, torch.stack([start, torch.full_like(start, value)]).requires_grad_())


def test_full_mode_shares_blindness_to_a_feature_narrower_than_its_step():
    x = rnd(60)
    centre = x.detach().clone()

    def function(x):
        offset = (x.detach() - centre) / 1e-8
        return x + 1e-9 * offset * torch.exp(-(offset**2))

    assert agreed(function, x)


def test_full_mode_shares_blindness_to_an_entry_lost_in_rounding():
    assert agreed(lambda x: 1e15 + 0 * x + 1e-3 * x.detach().flip(0), rnd(60))


def first_tile(x):
    return skipping(lambda g: (g[:, :16] == 0).all(-1, keepdim=True))(x)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x + first_tile(x) * (torch.arange(12) < 5)[:, None], (12, 20)),
        (lambda x: torch.cat([first_tile(x[:, :20]), x[:, 20:]], -1), (4, 160)),
        (lambda x: first_tile(x).roll(10, -1).tanh(), (30, 17)),
    ],
    ids=["padded", "fused", "rolled"],
)
def test_skipping_kernel_inside_a_larger_function(function, shape, seed):
    assert not agreed(function, rnd(*shape, seed=seed))


@pytest.mark.parametrize("seed", range(3))
def test_opaque_test_for_emptiness_with_tiles_of_any_size(seed):
    def empty(g):
        return torch.from_numpy(~g.detach().view(-1, 48)[:, :32].numpy().any(1)).repeat_interleave(48)

    assert not gradcheck(skipping(empty), rnd(48 * 40, seed=seed), raise_exception=False)


def test_jump_at_a_tie_that_joint_moves_hide():
    x, cotangent = torch.zeros(5, 5, dtype=C128, requires_grad=True), rnd()
    assert not agreed(lambda x: torch.linalg.norm(x, torch.inf), x, "gradgradcheck", grad_outputs=cotangent)


@pytest.mark.parametrize("size", [3, 200])
def test_wide_step_does_not_acquit_a_slope_on_a_flat_piece(size):
    x = rnd(size)
    x.data[1] = 3e-6
    assert not agreed(lambda x: x + (torch.nn.functional.softshrink(x, 2e-5) - x).detach(), x)
