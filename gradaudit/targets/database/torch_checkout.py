"""The gradient skips that stand in PyTorch's test files since 2.14. Its wheel does not have those files."""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from gradaudit.source.parsed import dotted, keyword, last_name

_MOVED_IN = "2.14.0.dev0"
_FILES = ("test/test_ops_gradients.py", "test/test_ops_fwd_gradients.py")


class CheckoutMarker(NamedTuple):
    action: str  # "skip" or "xfail"
    method: str
    op: str
    device: str | None
    dtypes: tuple[object, ...]  # none stands for all

    def holds(self, method: str, op: str, device: str, dtype: torch.dtype) -> bool:
        named = (method, op) == (self.method, self.op) and self.device in (None, device)
        return named and (not self.dtypes or dtype in self.dtypes)


def markers_in_checkout() -> list[CheckoutMarker] | None:
    """Reads them from a checkout of this release, around torch or the current folder. None if they are out of reach."""
    if torch.__version__ < _MOVED_IN:
        return []
    release = torch.__version__.split(".")[:2]
    for root in (Path(torch.__file__).parents[1], Path.cwd(), *Path.cwd().parents):
        version, *tests = (root / name for name in ("version.txt", *_FILES))
        if all(path.is_file() for path in (version, *tests)) and version.read_text().split(".")[:2] == release:
            return [marker for path in tests for marker in _markers_of(ast.parse(path.read_bytes()))]
    return None


def _markers_of(tree: ast.Module) -> Iterator[CheckoutMarker]:
    named = {dotted(node.targets[0]): node.value for node in tree.body if isinstance(node, ast.Assign)}

    def calls(expression: ast.AST) -> Iterator[ast.Call]:
        for node in ast.walk(expression):
            if isinstance(node, ast.Name) and node.id in named:
                yield from calls(named[node.id])
            elif isinstance(node, ast.Call) and dotted(node) in ("skip", "xfail") and node.args:
                yield node

    for method in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        for call in (call for d in method.decorator_list if dotted(d) == "skipOps" for call in calls(d)):
            variant, device, dtypes = (keyword(call, name) for name in ("variant_name", "device_type", "dtypes"))
            parts = (*call.args, *([variant.value] if variant else []))
            yield CheckoutMarker(
                action=dotted(call),
                method=method.name,
                op=".".join(filter(None, map(_text, parts))),
                device=_text(device.value) if device else None,
                dtypes=tuple(map(_dtype, getattr(dtypes.value, "elts", ()))) if dtypes else (),
            )


def _text(node: ast.expr) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _dtype(node: ast.expr) -> object:
    return getattr(torch, last_name(node), None)
