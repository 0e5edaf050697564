"""The arguments for which torch's documentation promises no gradient."""

import torch

from gradaudit.check.entrances.products import Products
from gradaudit.ops.samples import Call


def disclaimed(name: str, call: Call) -> str:
    """Says why these arguments have no gradient, although the op accepts them; empty if they have one."""
    args = call.args
    if name == "to_sparse" and (args[0] == 0).any():
        return "gradients are masked to the stored elements"
    if name.startswith("scatter") and isinstance(args[3], torch.Tensor) and args[2].shape != args[3].shape:
        return "the backward is implemented only for src.shape == index.shape"
    if name in ("svd", "linalg.svd") and _has_repeats(torch.linalg.svdvals(args[0])):
        return "singular vectors have no derivative at a repeated or zero singular value"
    if name in ("qr", "linalg.qr") and _lacks_rank(args[0]):
        return "the decomposition has a derivative only where the leading columns are independent"
    if call.kwargs.get("unsafe") is True and _is_refused(call._replace(kwargs={**call.kwargs, "unsafe": False})):
        return "unsafe=True turns off the check that would reject these arguments"
    if name.endswith("_ex") and call.function(*args, **call.kwargs).info.any():
        return "the op reports an error in `info`"
    return ""


def _is_refused(call: Call) -> bool:
    try:
        Products(*call)
    except Exception:
        return True
    return False


def _lacks_rank(matrices: torch.Tensor) -> bool:
    full = min(matrices.shape[-2:])
    return bool((torch.linalg.matrix_rank(matrices[..., :full]) < full).any())


def _has_repeats(falling: torch.Tensor) -> bool:
    """Whether a singular value is repeated, or zero."""
    gaps = falling - torch.nn.functional.pad(falling[..., 1:], (0, 1))
    return bool((gaps <= 1e-10 * falling[..., :1]).any())
