"""Brings back the PyTorch gradient checks that were skipped for being too slow.

Names load on first use, so that the command line and the pytest plugin start without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradaudit.check import GradientMismatch, Inconclusive, WeakCheckWarning, check_grads, gradcheck, gradgradcheck
    from gradaudit.ops.grid import Grid
    from gradaudit.ops.opinfo import DecorateInfo, OpInfo
    from gradaudit.ops.samples import Make, SampleInput
    from gradaudit.ops.testing import make_tests

__all__ = [
    "DecorateInfo",
    "GradientMismatch",
    "Grid",
    "Inconclusive",
    "Make",
    "OpInfo",
    "SampleInput",
    "WeakCheckWarning",
    "check_grads",
    "gradcheck",
    "gradgradcheck",
    "make_tests",
]

_HOMES = {
    "check": ("GradientMismatch", "Inconclusive", "WeakCheckWarning", "check_grads", "gradcheck", "gradgradcheck"),
    "ops.grid": ("Grid",),
    "ops.opinfo": ("DecorateInfo", "OpInfo"),
    "ops.samples": ("Make", "SampleInput"),
    "ops.testing": ("make_tests",),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(import_module(f"gradaudit.{module}"), name)
            return value
    raise AttributeError(f"module 'gradaudit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
