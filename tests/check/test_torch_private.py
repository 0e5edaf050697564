"""When one of these fails, torch has changed a private name: mend gradaudit/check/torch_private.py."""

import pytest
import torch

from gradaudit.check import torch_private
from tests.check.kit import rnd, unmaterialized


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


def test_once_differentiable_leaves_a_node_that_raises():
    gradient = torch.autograd.function.once_differentiable(lambda ctx, g: g * 2)(None, rnd(2))
    with pytest.raises(RuntimeError, match="once_differentiable"):
        torch_private.raise_if_once_differentiable([gradient.sin()])
