"""The stored values of sparse tensors, and where they lie."""

import torch
from torch import Tensor

from gradaudit.check.torch_private import coo_parts

_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)
_LAYOUTS = {torch.sparse_coo, torch.sparse_csc, *_BY_ROW, *_BLOCKED}


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout in _LAYOUTS


def stored_values(tensor: Tensor) -> Tensor:
    return coo_parts(tensor.detach())[1] if tensor.is_sparse else tensor.detach().values()


def with_values(tensor: Tensor, values: Tensor) -> Tensor:
    """Makes a tensor that stores these values in the same places; differentiable in them."""
    if tensor.is_sparse:
        return torch.sparse_coo_tensor(
            coo_parts(tensor)[0],
            values,
            tensor.shape,
            device=tensor.device,
            is_coalesced=tensor.is_coalesced(),
            check_invariants=False,
        )
    if tensor.layout in _BY_ROW:
        compressed, plain = tensor.crow_indices(), tensor.col_indices()
    else:
        compressed, plain = tensor.ccol_indices(), tensor.row_indices()
    return torch.sparse_compressed_tensor(
        compressed,
        plain,
        values,
        tensor.shape,
        dtype=values.dtype,
        layout=tensor.layout,
        device=tensor.device,
        check_invariants=False,
    )


def positions(tensor: Tensor) -> Tensor:
    """Gives, for each stored value, its index in the flattened dense tensor."""
    values = stored_values(tensor)
    if tensor.is_sparse:
        indices = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)
        return indices[tuple(coo_parts(tensor)[0])].expand(values.shape)
    ranks = torch.arange(1, values.numel() + 1, dtype=torch.float64, device=tensor.device)
    order = with_values(tensor, ranks.view(values.shape)).to_dense().flatten().argsort()
    return order[len(order) - values.numel() :].view(values.shape)


def filled(tensor: Tensor) -> Tensor:
    """Makes an equal tensor of the same layout that stores its zeros too."""
    ones = torch.ones(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.is_sparse:
        pattern = ones.to_sparse(tensor.sparse_dim())
    else:
        end = stored_values(tensor).dim() - tensor.dense_dim()
        block = stored_values(tensor).shape[end - 2 : end] if tensor.layout in _BLOCKED else None
        pattern = ones.to_sparse(layout=tensor.layout, blocksize=block, dense_dim=tensor.dense_dim())
    values = tensor.detach().to_dense().flatten()[positions(pattern)]
    return with_values(pattern, values).requires_grad_(tensor.requires_grad)


def memory_of(tensor: Tensor) -> Tensor:
    """Gives the tensor's numbers, writable without autograd noticing."""
    return stored_values(tensor).data if is_sparse(tensor) else tensor.data
