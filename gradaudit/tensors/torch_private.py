"""The private names of torch that describing a call needs."""

from typing import Any

from torch import Tensor


def base_of(tensor: Tensor) -> Tensor | None:
    """Gives the tensor that this one is a view of, if any."""
    return tensor._base


def schema_of(function: Any) -> Any:
    """Gives the schema of an op in `torch.ops`, or of what `custom_op` returns. None for any other function."""
    op = getattr(function, "_opoverload", function)
    return getattr(getattr(op, "default", op), "_schema", None)
