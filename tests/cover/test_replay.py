"""Planted backwards, each recorded and replayed in this process: the wrong, the deliberate and the conventional."""

import pickle
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradaudit.cover.worker import conventions, rerun
from gradaudit.cover.worker.replay import compared
from gradaudit.cover.worker.snapshot import MOST_BYTES, Snapshot, TooLarge
from gradaudit.tensors.structure import PATTERNS, Structure, structures
from gradaudit.watch.taps import Form, Sighting, Tap


def function(forward, backward):
    """`backward` gets the cotangents, and then the arguments."""

    class Planted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            ctx.args = [x.detach() if torch.is_tensor(x) else x for x in args]
            return forward(*args)

        @staticmethod
        def backward(ctx, *cotangents):
            return backward(*cotangents, *ctx.args)

    return Planted


def snapshot(subject, *args):
    taken = Snapshot.of(Sighting(Tap(Form.FUNCTION, "planted", None), subject, args, {}))
    return pickle.loads(pickle.dumps(taken))


def rnd(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def obeying(pattern, *shape):
    return Structure(pattern).imposed(rnd(*shape))


def drop(x):
    return x * (torch.rand(x.shape) < 0.5) * 2


def dropout(scale):
    class Dropout(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mask = torch.rand(x.shape) < 0.5
            return x * ctx.mask * 2

        @staticmethod
        def backward(ctx, g):
            return g * ctx.mask * scale

    return Dropout


def half_padded(g, q):
    return torch.cat([g * 2, torch.zeros_like(q[..., :1])], -1)


def root_backward(g, a):
    return g @ torch.linalg.cholesky(a).inverse() / 2


def solved(g):
    """Drops a right-hand side below its tolerance, where no tracer sees it."""
    return g * bool(abs(g.numpy()).max() > 1e-8)


def rough_root(x):
    """Stops some 3% short of the square root."""
    y = 0 * x
    while (y * y < 0.94 * x).any():
        y = y + 0.1 * (x.sqrt() - y)
    return y


X, SPD = rnd(3, 4), obeying("positive definite", 3, 3)
SPIKES = (X > 0).float()
CASES = {
    "right": (torch.sin, lambda g, x: g * x.cos(), [X], "agrees", ""),
    "halved": (torch.sin, lambda g, x: g * x.cos() / 2, [X], "differs", "finite differences"),
    "two percent off": (torch.sin, lambda g, x: g * x.cos() * 1.02, [X], "differs", ""),
    "negated": (lambda x: 2 * x, lambda g, x: -2 * g, [X], "differs", ""),
    "hands on what it should scale": (lambda x: 2 * x, lambda g, x: g, [X], "differs", ""),
    "forgets the cotangent": (torch.square, lambda g, x: 2 * x, [X], "differs", ""),
    "right only at ones": (torch.square, lambda g, x: 2 * g * x * x, [torch.ones(4)], "differs", ""),
    "wrong, and called at a kink": (torch.relu, lambda g, x: 2 * g * (x > 0), [torch.zeros(4)], "differs", ""),
    "wrong, and the identity here": (torch.relu, lambda g, x: 2 * g * (x > 0), [X.abs()], "differs", ""),
    "wrong through float32": (lambda x: x.float().exp().to(x.dtype), lambda g, x: g, [X], "differs", ""),
    "wrong on the simplex too": (torch.exp, lambda g, x: g * x, [obeying("simplex", 3, 4)], "differs", ""),
    "too few gradients": (torch.mul, lambda g, x, y: g * y, [X, X + 1], "differs", "Autograd refuses"),
    "none for a constant": (torch.mul, lambda g, x, y: (g * y, None), [X, X + 1], "agrees", ""),
    "zeros for a constant": (torch.mul, lambda g, x, y: (g * y, 0 * g), [X, X + 1], "inconclusive", "stand for None"),
    "zeros": (torch.sin, lambda g, x: 0 * g, [X], "differs", ""),
    "stop": (torch.clone, lambda g, x: 0 * g, [X], "surrogate", "stops"),
    "none for a weight": (torch.mul, lambda g, x, y: (g * y, None), [X, (X + 1).requires_grad_()], "differs", ""),
    "wrong for a constant": (torch.mul, lambda g, x, y: (g * y, g), [X, X + 1], "differs", "args[1]"),
    "none at all": (torch.sin, lambda g, x: None, [X], "inconclusive", "no input"),
    "backward raises": (torch.sin, lambda g, x: 1 / 0, [X], "inconclusive", "ZeroDivisionError"),
    "sign": (torch.sign, lambda g, x: g * (x.abs() < 1), [X], "surrogate", "flat"),
    "step at its jump": (lambda x: (x > 0).to(x), lambda g, x: g / (1 + x * x), [torch.zeros(3)], "surrogate", ""),
    "quantiser with a learnt scale": (
        lambda x, s: (x / s).round() * s,
        lambda g, x, s: (g, (g * ((x / s).round() - x / s)).sum()),
        [X, torch.tensor(0.3)],
        "surrogate",
        "flat",
    ),
    "reversal": (torch.clone, lambda g, x: -0.5 * g, [X], "surrogate", "reverses"),
    "clipping": (torch.clone, lambda g, x: g.clamp(-0.1, 0.1), [X], "surrogate", "identity"),
    "spikes": (lambda x: x + (x != 0), lambda g, x: -g, [SPIKES], "surrogate", "0 and 1"),
    "clamp": (lambda x: x.clamp(-1, 1), lambda g, x: g, [X], "inconclusive", "straight-through"),
    "symmetric": (
        lambda a: torch.linalg.cholesky(a).diagonal().log().sum() * 2,
        lambda g, a: g * a.inverse(),
        [SPD],
        "agrees",
        "",
    ),
    "transposed": (torch.square, lambda g, a: 2 * (g * a).T, [SPD], "inconclusive", "transpose"),
    "triangular": (
        torch.square,
        lambda g, a: 2 * g * a + g.triu(1),
        [obeying("lower triangular", 3, 3)],
        "agrees",
        "triangular",
    ),
    "unit norm": (
        lambda x: x * x.square().sum(-1, True),
        lambda g, x: g,
        [obeying("unit norm", 2, 20)],
        "agrees",
        "unit norm",
    ),
    "simplex": (
        lambda p: (p * p.log()).sum(),
        lambda g, p: g * p.log(),
        [obeying("simplex", 3, 4)],
        "agrees",
        "simplex",
    ),
    "quaternion": (lambda q: q[..., :3] * 1, half_padded, [obeying("unit norm", 5, 4)], "inconclusive", "tangent"),
    "root": (torch.linalg.cholesky, root_backward, [SPD], "inconclusive", "rotated"),
    "natural": (
        lambda x, y: (x * 3 + 1, y * 2),
        lambda g, h, x, y: (6 * g + 2 * h, 3 * g + 4 * h),
        [X, X + 1],
        "inconclusive",
        "metric",
    ),
    "solver": (
        lambda x, y: x * y.sin(),
        lambda g, x, y: (solved(g) * y.sin(), solved(g) * x * y.cos()),
        [X, X + 1],
        "inconclusive",
        "tiny",
    ),
    "rounding solver": (torch.sin, lambda g, x: (g + 1e-4 * g.abs().max()) * x.cos(), [X], "inconclusive", ""),
    "wrong solver": (torch.sin, lambda g, x: solved(g) * x.cos() * 1.1, [X], "differs", ""),
    "exact, and called at a jump": (
        lambda x: x.sin() + (x > 0),
        lambda g, x: g * x.cos(),
        [torch.zeros(1)],
        "inconclusive",
        "jumps",
    ),
    "unconverged": (rough_root, lambda g, x: g / x.sqrt() / 2, [X.abs() + 1], "inconclusive", "converging"),
    "unconverged and wrong": (rough_root, lambda g, x: g / x.sqrt(), [X.abs() + 1], "differs", ""),
    "reads a copy": (
        lambda x, copy: torch.tensor(copy, dtype=x.dtype).sin(),
        lambda g, x, copy: (g * x.cos(), None),
        [X, X.tolist()],
        "inconclusive",
        "does not read",
    ),
    "vast sparse constant": (
        lambda x, m: (m @ x.repeat(1000, 1))[:3],
        lambda g, x, m: (g * torch.tensor([[2], [0], [0]]), None),
        [X, torch.sparse_coo_tensor([[0], [0]], [2.0], (3000, 3000), check_invariants=True)],
        "agrees",
        "",
    ),
    "swapped": (torch.matmul, lambda g, a, b: (a.T @ g, g @ b.T), [rnd(3, 3), rnd(3, 3, seed=1)], "differs", ""),
    "no projection": (lambda x: x / x.norm(), lambda g, x: g / x.norm(), [X], "differs", ""),
    "masked": (torch.exp, lambda g, x: g * x.exp(), [X.masked_fill(X < 0, -torch.inf)], "agrees", ""),
    "views its cotangent": (lambda x: 2 * x, lambda g, x: 2 * g.view(-1).view(x.shape), [X], "differs", "contiguous"),
    "clamp on the simplex": (
        lambda x: x.clamp(max=0.3),
        lambda g, x: g,
        [obeying("simplex", 3, 4)],
        "inconclusive",
        "",
    ),
    "by-product": (lambda x: (x.sin(), x.sum()), lambda g, _, x: g * x.cos(), [X], "inconclusive", "ignores"),
    "penalty": (torch.sin, lambda g, x: g * x.cos() + 0.1 * x, [X], "inconclusive", "adds a term"),
    "unbiased": (drop, lambda g, x: g, [X], "inconclusive", "random"),
    "series": (torch.exp, lambda g, x: g * x.exp() * 1.004, [X], "inconclusive", "under 1%"),
}


@pytest.mark.parametrize("name", CASES)
def test_each_planted_backward_gets_its_answer(name):
    forward, backward, args, answer, word = CASES[name]
    found = compared(snapshot(function(forward, backward), *args)).result
    assert found.replay == answer and word in found.note, found


@pytest.mark.parametrize(("scale", "answer"), [(2, "agrees"), (1, "differs")])
def test_randomness_excuses_no_bias(scale, answer):
    assert compared(snapshot(dropout(scale), rnd(6, 8))).result.replay == answer


@pytest.mark.parametrize(("limit", "value"), [("time_limit", 1e-12), ("max_calls", 1)])
def test_a_note_names_no_argument_of_the_checker(monkeypatch, limit, value):
    monkeypatch.setitem(rerun._LIMITS, limit, value)
    found = compared(snapshot(function(torch.sin, lambda g, x: g * x.cos() * (1 + 1e-3 * x.sign())), rnd(40))).result
    assert found.replay == "inconclusive" and found.note and limit not in found.note, found


def test_a_replay_has_the_default_dtype_of_its_call():
    def forward(x):
        return x * (1 + torch.finfo(torch.get_default_dtype()).bits)

    torch.set_default_dtype(torch.float64)
    try:
        taken = snapshot(function(forward, lambda g, x: g * 65), X)
    finally:
        torch.set_default_dtype(torch.float32)
    assert compared(taken).result.replay == "agrees" and torch.get_default_dtype() is torch.float32


@pytest.mark.parametrize(("factor", "answer"), [(1, "agrees"), (2, "differs")])
def test_a_replay_has_the_autocast_of_its_call(factor, answer):
    def forward(x, w):  # refuses float64, and without autocast its mixed dtypes
        assert x.dtype is torch.float32
        return x @ w

    def backward(g, x, w):
        return factor * (g @ w.T).float(), x.T.to(g) @ g

    with torch.autocast("cpu"):
        taken = snapshot(function(forward, backward), X, rnd(4, 2).bfloat16())
    assert compared(taken).result.replay == answer


def test_the_gradient_itself_is_no_natural_gradient():
    def backward(g, x, y):  # y has next to no effect, and a solver's noise for a gradient
        return g * x.cos(), 1e-7 * g.flip(0)

    taken = snapshot(function(lambda x, y: x.sin() + y * 1e-3, backward), X.double(), X.double() + 1)
    assert not conventions.natural_gradient(rerun.Rerun(taken, taken.tensors, (0, 1)))


def moved_length(factor):
    """Gives |R t|^2 / 2, with a backward that counts on R to keep lengths."""

    def backward(g, pose):
        size, gradient = pose.shape[-1] - 1, torch.zeros_like(pose)
        gradient[..., :size, size] = factor * g * pose[..., :size, size]
        return gradient

    def forward(pose):
        size = pose.shape[-1] - 1
        return (pose[..., :size, :size] @ pose[..., :size, size:]).square().sum() / 2

    return forward, backward


@pytest.mark.parametrize("shape", [(2, 3), (3, 3), (3, 4), (4, 4)])
@pytest.mark.parametrize(("factor", "answer"), [(1, "agrees"), (2, "differs")])
def test_a_backward_may_count_on_a_rigid_transform(shape, factor, answer):
    forward, backward = moved_length(factor)
    pose = obeying("rigid", 2, *shape)
    assert compared(snapshot(function(forward, backward), pose)).result.replay == answer
    transposed = function(lambda x: forward(x.mT), lambda g, x: backward(g, x.mT).mT)
    assert compared(snapshot(transposed, pose.mT)).result.replay == answer


@pytest.mark.parametrize("shape", [(3, 4), (4, 4)])
def test_a_pose_of_only_zeros_and_ones_is_no_difference(shape):
    pose = torch.eye(*shape)
    pose[0, 3] = 1
    assert compared(snapshot(function(*moved_length(1)), pose)).result.replay != "differs"


def test_a_snapshot_exchanges_a_tensor_wherever_it_stands_and_forgets_what_a_call_did():
    layer, log, lock = torch.nn.Linear(4, 2), [], threading.Lock()

    def closure(x):
        with lock:
            log.append(1)
        return layer(x) * len(log)

    taken = snapshot(function(None, None), X, layer.weight, closure)
    with torch.no_grad():
        layer.weight.zero_()
    for _ in range(2):
        x, weight, copy = taken.given([2 * tensor for tensor in taken.tensors]).args
        assert weight.any() and torch.allclose(copy(x), x @ weight.T + 2 * layer.bias)
    assert taken.differentiated == {1} and not log


def test_a_call_past_the_limit_is_refused_before_it_is_copied():
    with pytest.raises(TooLarge, match="32 MB"):
        snapshot(function(None, None), torch.zeros(1).expand(1000 * MOST_BYTES))


@settings(max_examples=40)
@given(st.sampled_from(PATTERNS), st.integers(2, 5), st.integers(0, 99))
def test_an_imposed_structure_is_seen_and_kept_and_random_values_have_none(pattern, size, seed):
    x, structure = rnd(2, size, size + (pattern == "rigid"), seed=seed).double(), Structure(pattern)
    y = structure.imposed(x)
    assert structures(x) == [] and structure in structures(y)
    assert torch.allclose(structure.along(y), y) and structure.holds(structure.along(y + 1e-4 * x))
