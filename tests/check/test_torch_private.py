"""When one of these fails, torch has changed a private name: mend gradaudit/check/torch_private.py."""

from itertools import accumulate

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from gradaudit.check import torch_private
from gradaudit.check.derivatives.handwritten import Watch
from gradaudit.check.function_calls import wrapping_functions
from tests.check.kit import Counted, rnd, spoil, unmaterialized


def test_backward_keeps_the_graph_and_allows_unused_inputs():
    x, unused = rnd(3), rnd(2)
    y = x.sin()
    for _ in range(2):
        gradient, nothing = torch_private.backward([y], (x, unused), [torch.ones_like(y)])
        assert torch.equal(gradient, x.cos()) and not gradient.requires_grad
        assert nothing is None and x.grad is None


def test_legacy_vmap_batches_a_backward():
    x = rnd(3)
    y = x.sin()
    (rows,) = torch_private.legacy_vmap(lambda v: torch.autograd.grad(y, x, v), torch.eye(3, dtype=x.dtype))
    assert torch.equal(rows, x.cos().diag())


def test_undefined_gradient_arrives_as_none():
    seen = []
    torch_private.with_undefined_gradient(unmaterialized(torch.clone, seen.append)(rnd(3))).sum().backward()
    assert seen == [None]


def test_coo_parts_share_memory_without_coalescing():
    tensor = torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (2,), check_invariants=True)
    indices, values = torch_private.coo_parts(tensor)
    values += 1
    assert (indices.tolist(), tensor.to_dense().tolist()) == ([[1, 1]], [0, 5])


def test_graph_edges_reach_used_tensors_only():
    x = rnd(2)
    used, unused = x.unbind()
    edges = torch_private.graph_edges([used.sin()])
    assert [torch_private.edge_of(tensor) in edges for tensor in (x, used, unused)] == [True, True, False]


def test_graph_edges_come_in_the_graphs_order():
    chain = list(accumulate(range(20), lambda y, _: y.sin(), initial=rnd(2)))
    assert torch_private.graph_edges(chain[-1:]) == [torch_private.edge_of(y) for y in reversed(chain)]


def test_once_differentiable_leaves_a_node_that_raises():
    gradient = torch.autograd.function.once_differentiable(lambda ctx, g: g * 2)(None, rnd(2))
    with pytest.raises(RuntimeError, match="once_differentiable"):
        torch_private.raise_if_once_differentiable([gradient.sin()])


def test_native_nodes_are_told_from_custom_ones():
    output = spoil(torch.neg)(rnd(2)).sin()
    assert [torch_private.is_native(node) for node in torch_private.graph_nodes([output])] == [True, False, True]


def test_mode_sees_the_python_code_of_a_backward():
    watch, x = Watch(), rnd(2)
    torch_private.backward([x.sin()], (x,), [x.detach()], mode=watch)
    assert not watch.saw_python
    torch_private.backward([spoil(torch.neg)(x)], (x,), [x.detach()], mode=watch)
    assert watch.saw_python


@pytest.mark.parametrize("forward", [False, True])
def test_fast_mode_gives_its_verdict_without_the_full_jacobian(forward):
    options = {"eps": 1e-6, "atol": 1e-5, "rtol": 1e-3, "nondet_tol": 0.0, "masked": False}
    wrong = Counted(spoil(lambda g: -100 * g))
    assert torch_private.fast_mode_passes(torch.sin, (rnd(50),), forward=forward, **options)
    assert not torch_private.fast_mode_passes(wrong, (rnd(50),), forward=forward, **options)
    assert wrong.calls < 10


def test_plain_backward_adds_to_grad_under_a_mode():
    watch, x = Watch(), rnd(2)
    torch_private.accumulate([spoil(torch.neg)(x)], [torch.ones_like(x)], watch)
    assert watch.saw_python and x.grad.tolist() == [-1, -1]


def test_graph_shows_its_leaves_and_the_dtypes_inside():
    x = rnd(2)
    outputs = [x.half().sin().double()]
    assert [leaf is x for leaf in torch_private.graph_leaves(outputs)] == [True]
    assert torch_private.graph_dtypes(outputs) == {torch.float64, torch.float16}


@pytest.mark.filterwarnings("ignore:Anomaly")
def test_node_knows_its_function_and_where_it_was_made():
    with torch.autograd.set_detect_anomaly(True, check_nan=False):
        node = (output := spoil(torch.neg)(rnd(2))).grad_fn
    assert torch_private.written_backward(torch_private.function_of(node)).__name__ == "backward"
    assert any(__file__ in frame for frame in torch_private.forward_stack(output.grad_fn))


def test_calls_of_functions_can_be_wrapped():
    seen, apply = [], spoil(torch.neg)

    def wrap(function, args, call):
        seen.append(torch_private.name_of(function))
        return (torch_private.checkpointed(function, args) or call)()

    with wrapping_functions(wrap):
        output = checkpoint(apply, rnd(2), use_reentrant=True)
    apply(rnd(2))
    assert seen == ["CheckpointFunction", "Op"] and output.grad_fn.name() == "OpBackward"


def test_module_keeps_its_tensors_in_tables():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    parameters, buffers, _ = torch_private.module_tables(torch_private.module_tables(module)[2]["0"])
    assert parameters["weight"] is module[0].weight and buffers["running_mean"] is module[0].running_mean


def test_compiled_module_keeps_its_names_but_for_a_prefix():
    ((name, _),) = torch.compile(torch.nn.Linear(1, 1, bias=False), backend="eager").named_parameters(prefix="self")
    assert torch_private.uncompiled_name(name) == "self.weight"


def test_change_of_a_saved_tensor_is_told_from_other_errors():
    with pytest.raises(RuntimeError) as caught:
        rnd(1).exp().add_(1).backward()
    assert torch_private.is_about_in_place_change(caught.value)
    assert not torch_private.is_about_in_place_change(RuntimeError("not implemented"))


def test_format_of_float32_products_follows_the_setting():
    torch.set_float32_matmul_precision("medium")
    try:
        assert torch_private.cpu_matmul_format() == "bf16"
    finally:
        torch.set_float32_matmul_precision("highest")
