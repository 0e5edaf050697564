"""Reads a profile of one call: which kernels ran, in which library, and what they allocated."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Ops that make views, make room or ask a question, and so say nothing of the path that was taken.
_BOOKKEEPING = re.compile(
    r"_?(new_)?(empty|zeros?|ones|fill|resize|resolve|view|reshape|unsafe_view|expand|as_strided|(un)?squeeze"
    r"|transpose|permute|select|slice|narrow|detach|alias|lift_fresh|result_type|is|use|has)(_.*)?"
    r"|t|m[TH]|to|contiguous|(un)?flatten|.*_available|.*_is_acceptable|.*_check_errors"
)
_PRIMITIVE = re.compile(r"^onednn_verbose,.*?exec,cpu,(?!reorder)(\w+),[^,]*,(\w+)", re.MULTILINE)
_LIBRARIES = ("cudnn", "nnpack", "mkldnn")
_WIDEST_BY_PRODUCT = 4  # an int64 index for a result in half precision
_SMALLEST_BLOCK = 512  # CUDA rounds allocations up to this, so such a size says nothing


class Allocation(NamedTuple):
    address: int
    size: int  # negative when it is freed


class Op(NamedTuple):
    name: str
    reads: frozenset[int] = frozenset()  # the addresses of its tensor arguments
    children: tuple["Event", ...] = ()


Event = Op | Allocation


class Recording(NamedTuple):
    events: tuple[Event, ...]
    outputs: Mapping[int, int]  # address -> elements
    saved: Mapping[int, int]  # the same, of the tensors that were saved for backward
    onednn_log: str = ""


class Buffer(NamedTuple):
    kernel: str
    size: int


@dataclass(frozen=True)
class Trace:
    main: tuple[str, ...]  # for each op that was called, the kernel that it came down to
    kernels: Counter[str]  # all of them, nested ones too
    primitives: tuple[str, ...]  # MKL-DNN's
    buffers: tuple[Buffer, ...]  # every allocation
    unread: tuple[Buffer, ...]  # as large as the output and kept after the call, but neither read nor returned

    @property
    def allocated(self) -> int:
        return sum(buffer.size for buffer in self.buffers)

    @property
    def kernel(self) -> str:
        return ", ".join(self.main) + (f" [{', '.join(self.primitives)}]" if self.primitives else "")

    def backend(self, forward: "Trace | None" = None) -> str:
        """Names the library that ran.

        A backward needs its `forward`: cuDNN's gradient of a convolution leaves no name in the profile, and torch
        picks a convolution's backend by the same rule in both directions.
        """
        ran = [*self.kernels, "mkldnn"] if self.primitives else list(self.kernels)
        if forward and "convolution_backward" in self.kernels:
            ran += [name for name in forward.kernels if name.startswith("cudnn_convolution")]
        return next((library for library in _LIBRARIES if any(library in name for name in ran)), "native")


def read(recording: Recording) -> Trace:
    kernels: Counter[str] = Counter()
    buffers: list[Buffer] = []
    unread: dict[int, Buffer] = {}
    needed: list[Buffer] = []
    for event, owner in _walk(recording.events, ""):
        if isinstance(event, Op):
            kernels[event.name] += 1
            if event.name != owner:  # under its own name an op calls its `out=` form, which writes
                inputs = [unread.pop(address) for address in event.reads if address in unread]
                needed += (buffer for buffer in inputs if buffer.kernel != owner)  # and not its own temporary
        elif event.size > 0:
            buffers.append(Buffer(owner, event.size))
            unread[event.address] = buffers[-1]
        else:
            unread.pop(event.address, None)
    # A smaller buffer is a by-product, like the means of a normalization. Of an unknown dtype, count bytes.
    least = max([2, *recording.outputs.values()])
    elements = {address: b.size if b.size > _SMALLEST_BLOCK else 0 for address, b in unread.items()}
    elements |= recording.saved
    needed += (unread.pop(address) for address in recording.outputs if address in unread)
    spare = (b for address, b in unread.items() if elements[address] >= least and not _may_be_working_memory(b, needed))
    primitives = (f"{kind} {use}".removesuffix(" undef") for kind, use in _PRIMITIVE.findall(recording.onednn_log))
    return Trace(
        main=tuple(dict.fromkeys(map(_main, _working(recording.events) or _ops(recording.events)))),
        kernels=kernels,
        primitives=tuple(dict.fromkeys(primitives)),
        buffers=tuple(buffers),
        unread=tuple(spare) if recording.outputs and 0 not in recording.outputs else (),
    )


def _may_be_working_memory(buffer: Buffer, needed: Sequence[Buffer]) -> bool:
    """Whether it is far larger than its kernel's result. A by-product, such as an index, has one entry for each."""
    results = [each.size for each in needed if each.kernel == buffer.kernel]
    return bool(results) and buffer.size > _WIDEST_BY_PRODUCT * max(results)


def _walk(events: Sequence[Event], owner: str) -> Iterator[tuple[Event, str]]:
    """Lists allocations and working ops in order, each with the working op that it happened in."""
    for event in events:
        working = isinstance(event, Op) and not _BOOKKEEPING.fullmatch(event.name)
        if working or isinstance(event, Allocation):
            yield event, owner
        if isinstance(event, Op):
            yield from _walk(event.children, event.name if working else owner)


def _ops(events: Sequence[Event]) -> list[Op]:
    return [event for event in events if isinstance(event, Op)]


def _working(events: Sequence[Event]) -> list[Op]:
    return [op for op in _ops(events) if not _BOOKKEEPING.fullmatch(op.name)]


def _main(op: Op) -> str:
    """Follows an op while it hands over to one of a like name: conv2d, convolution, mkldnn_convolution."""
    stems = [word[:4] for word in op.name.split("_") if len(word) > 2 and word not in ("linalg", "native")]
    heirs = {child.name: child for child in _working(op.children) if any(stem in child.name for stem in stems)}
    return _main(*heirs.values()) if len(heirs) == 1 else op.name
