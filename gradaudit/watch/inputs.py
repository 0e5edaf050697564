"""The arguments of a call, under the names that the project gives them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from gradaudit.ops.signatures import argument_names
from gradaudit.watch.taps import Form, Sighting, function_of

_MOST_ITEMS = 64  # of a container that is looked into


def named_arguments(sighting: Sighting) -> dict[str, Any]:
    names, count = sighting.tap.names, len(sighting.args)
    if len(names) < count:
        names[:] = argument_names(function_of(sighting.subject), count)
    return dict(zip(names, sighting.args, strict=False)) | sighting.kwargs


def named_tensors(sighting: Sighting) -> dict[str, Tensor]:
    """Finds the tensors that can get a gradient. A `Function` gives none to those inside its arguments."""
    arguments = named_arguments(sighting).items()
    if sighting.tap.form is Form.FUNCTION:
        return {name: value for name, value in arguments if isinstance(value, Tensor)}
    return dict(found for name, value in arguments for found in _within(name, value))


def _within(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, nn.Module):
        yield from value.named_parameters(prefix=name)
    elif isinstance(value, list | tuple | dict) and len(value) <= _MOST_ITEMS:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _within(f"{name}[{key!r}]", item)
