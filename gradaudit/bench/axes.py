"""From the options and a target's grid points to the list of cases."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import NamedTuple

from gradaudit.bench.records import MAX_CASES, Row
from gradaudit.common.errors import InputError, require_known
from gradaudit.ops.dtypes import DEVICES
from gradaudit.ops.modes import MODES, Mode, Tag
from gradaudit.targets.selection import Selection

BACKENDS = {"auto": DEVICES, "native": DEVICES, "mkldnn": ("cpu",), "nnpack": ("cpu",), "cudnn": ("cuda",)}
_AUTOCASTS = ("off", "bfloat16", "float16")
_DEFAULT_DTYPES = ("float32", "complex64", "float64", "complex128")  # the first that an op has
_MAX_THREADS = 1024


class GridPoint(NamedTuple):
    op: str
    label: str
    dtypes: Mapping[str, Collection[str]]  # by device
    leave_out: Mapping[str, Sequence[Mode]]


@dataclass(frozen=True)
class Axes:
    selection: Selection
    tag: Tag = "short"
    modes: tuple[Mode, ...] = MODES
    autocasts: tuple[str, ...] = ("off",)
    threads: tuple[int, ...] = (1,)
    backends: tuple[str, ...] = ("auto",)

    @classmethod
    def parse(
        cls,
        selection: Selection,
        tag: Tag,
        *,
        modes: tuple[str, ...],
        autocasts: tuple[str, ...],
        threads: tuple[str, ...],
        backends: tuple[str, ...],
    ) -> "Axes":
        require_known("mode", modes, MODES)
        require_known("autocast", autocasts, _AUTOCASTS)
        require_known("backend", backends, BACKENDS)
        for text in threads:
            if not re.fullmatch(r"[0-9]{1,4}", text) or not 1 <= int(text) <= _MAX_THREADS:
                raise InputError(f"--threads takes numbers from 1 to {_MAX_THREADS:,}, not {text!r}.")
        return cls(
            selection,
            tag,
            tuple(mode for mode in MODES if mode in modes) or cls.modes,
            autocasts or cls.autocasts,
            tuple(dict.fromkeys(map(int, threads))) or cls.threads,
            backends or cls.backends,
        )

    def cases(self, points: Iterable[GridPoint], present: Sequence[str]) -> list[Row]:
        devices = [device for device in present if device in (self.selection.devices or present)]
        for backend in self.backends:
            if not set(BACKENDS[backend]) & set(devices):
                raise InputError(f"--backend {backend} needs the device {BACKENDS[backend][0]}, which this run lacks.")
        found = (row for point in points for device in devices for row in self._cross(point, device))
        rows = list(islice(found, MAX_CASES + 1))
        if len(rows) > MAX_CASES:
            raise InputError(f"That is over {MAX_CASES:,} cases, the limit of one run. Choose fewer with --ops.")
        if not rows:
            raise InputError(f"No case is left: the chosen ops have no {self.tag} grid with this --dtype and --mode.")
        return rows

    def _cross(self, point: GridPoint, device: str) -> Iterator[Row]:
        dtypes = [dtype for dtype in self.selection.dtypes or _DEFAULT_DTYPES if dtype in point.dtypes[device]]
        for dtype, autocast, backend, threads, mode in product(
            dtypes if self.selection.dtypes else dtypes[:1],
            self.autocasts,
            [backend for backend in self.backends if device in BACKENDS[backend]],
            self.threads if device == "cpu" else [1],
            [mode for mode in self.modes if mode not in point.leave_out.get(device, ())],
        ):
            yield Row(
                op=point.op,
                point=point.label,
                device=device,
                dtype=dtype,
                autocast=autocast,
                threads=threads,
                asked=backend,
                mode=mode,
            )
