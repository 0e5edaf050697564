"""The global settings of torch that decide what a call computes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from gradaudit.watch.torch_private import is_any_autocast_enabled

_DEVICES = ("cpu", "cuda")


class CallSettings(NamedTuple):
    default_dtype: torch.dtype
    autocast: tuple[tuple[str, torch.dtype], ...]  # each device on which it is enabled

    @classmethod
    def now(cls) -> "CallSettings":
        enabled = filter(torch.is_autocast_enabled, _DEVICES) if is_any_autocast_enabled() else ()
        return cls(torch.get_default_dtype(), tuple([(name, torch.get_autocast_dtype(name)) for name in enabled]))

    @contextmanager
    def of_both_passes(self) -> Iterator[None]:
        before = torch.get_default_dtype()
        torch.set_default_dtype(self.default_dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(before)

    @contextmanager
    def of_the_forward(self) -> Iterator[None]:
        """Leaves the backward outside autocast, as torch asks."""
        with ExitStack() as stack:
            for device, dtype in self.autocast:
                stack.enter_context(torch.autocast(device, dtype))
            yield
