"""A call as it was made: a pickle of its arguments, with holes where their tensors go.

Each evaluation unpickles it anew. So a tensor is exchanged wherever it stands, in a module or in a closure, and no
evaluation sees what another did to an argument.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradaudit.cover.worker.by_value import reduced
from gradaudit.cover.worker.settings import CallSettings
from gradaudit.ops.samples import Call
from gradaudit.tensors.strides import copy_with_strides, is_plain
from gradaudit.tensors.widths import is_inexact
from gradaudit.watch.inputs import named_tensors
from gradaudit.watch.taps import Form, Sighting, function_of

MOST_BYTES = 32 << 20
_MOST_OBJECTS = 20_000
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class TooLarge(ValueError):
    pass


@dataclass(frozen=True)
class Snapshot:
    form: Form
    module: str  # importing which defines the op
    libraries: tuple[str, ...]  # or loading which does
    skeleton: bytes
    tensors: list[Tensor]
    inputs: dict[int, str]  # by their number, the names of those that can get a gradient
    differentiated: frozenset[int]  # those for which the test asked for one
    settings: CallSettings

    @classmethod
    def of(cls, sighting: Sighting) -> "Snapshot":
        pickler = _Pickler(skeleton := io.BytesIO())
        pickler.dump((sighting.subject, sighting.args, sighting.kwargs))
        inputs, differentiated = dict[int, str](), set()
        for name, tensor in named_tensors(sighting).items():
            if is_inexact(tensor) and not _is_vast_constant(tensor):
                inputs.setdefault(number := pickler.numbers[id(tensor)], name)
                if tensor.requires_grad and torch.is_grad_enabled():
                    differentiated.add(number)
        tensors = [copy_with_strides(t.detach()) if is_plain(t) else t.detach().clone() for t in pickler.tensors]
        tap, libraries = sighting.tap, tuple(torch.ops.loaded_libraries)
        asked = frozenset(differentiated)
        return cls(tap.form, tap.module, libraries, skeleton.getvalue(), tensors, inputs, asked, CallSettings.now())

    def save(self, file: Path) -> None:
        file.write_bytes(pickle.dumps(self))

    @staticmethod
    def load(file: Path) -> "Snapshot":
        snapshot: Snapshot = pickle.loads(file.read_bytes())
        if snapshot.module:
            import_module(snapshot.module)
        for library in set(snapshot.libraries) - torch.ops.loaded_libraries:
            torch.ops.load_library(library)
        return snapshot

    def given(self, tensors: Sequence[Tensor]) -> Call:
        subject, args, kwargs = _Unpickler(self.skeleton, tensors.__getitem__).load()
        return Call(function_of(subject), args, kwargs)


def _is_vast_constant(tensor: Tensor) -> bool:
    """Whether it is sparse, too large for the dense gradient that a check needs, and the test asks for none."""
    is_vast = tensor.numel() * tensor.element_size() > MOST_BYTES
    return is_vast and tensor.layout in _SPARSE and not tensor.requires_grad


def _stored(tensor: Tensor) -> int:
    """Counts the numbers that a replay holds for it. Each stored entry of a sparse one has its indices."""
    if not _is_vast_constant(tensor):
        return tensor.numel()
    return (tensor.coalesce() if tensor.is_sparse else tensor).values().numel() * (1 + tensor.ndim)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self.numbers: dict[int, int] = {}
        self._objects = self._bytes = 0

    def persistent_id(self, value: Any) -> int | None:
        self._objects += 1
        if isinstance(value, bytes | bytearray | str):
            self._bytes += len(value)
        elif isinstance(value, Tensor) and id(value) not in self.numbers:
            if value.is_meta:
                raise ValueError("a tensor has no values")
            self._bytes += _stored(value) * value.element_size()
            self.numbers[id(value)] = len(self.tensors)
            self.tensors.append(value)
        if self._bytes > MOST_BYTES or self._objects > _MOST_OBJECTS:
            raise TooLarge(f"they hold over {MOST_BYTES >> 20} MB or {_MOST_OBJECTS:,} objects")
        return self.numbers[id(value)] if isinstance(value, Tensor) else None

    def reducer_override(self, value: Any) -> Any:
        return reduced(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensor: Callable[[int], Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._tensor = tensor

    def persistent_load(self, number: int) -> Tensor:
        return self._tensor(number)
