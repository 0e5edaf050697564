"""Whether an op pays for training while gradients are off, judged by its kernels and allocations alone."""

from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec.structs import asdict

from gradaudit.bench.records import Finding, Setup
from gradaudit.bench.trace import Trace
from gradaudit.ops.modes import Mode

_GRAD_OFF: tuple[Mode, ...] = ("no_grad", "inference_mode")


def find(setup: Setup, traces: Mapping[Mode, Trace]) -> Iterator[Finding]:
    if "plain" not in traces or "train" not in traces:
        return
    plain, train = traces["plain"], traces["train"]
    off = {mode: traces[mode] for mode in _GRAD_OFF if mode in traces}

    unused = Counter(train.unread)
    for trace in (plain, *off.values()):
        unused &= Counter(trace.buffers)
    if unused:
        yield Finding(
            **asdict(setup),
            kind="unused_buffer",
            modes=("plain", *off),
            kernels=tuple(dict.fromkeys(buffer.kernel for buffer in unused)),
            wasted=sum(buffer.size for buffer in unused.elements()),
        )

    paying = {mode: trace for mode, trace in off.items() if _does_more(trace, plain) and _does_more(train, plain)}
    if paying:
        worst = max(paying.values(), key=lambda trace: trace.allocated)
        extra = worst.kernels - plain.kernels
        yield Finding(
            **asdict(setup),
            kind="training_path",
            modes=tuple(paying),
            kernels=tuple([name for name in worst.main if name in extra] or extra or worst.main),
            wasted=max(0, worst.allocated - plain.allocated),
        )


def _does_more(trace: Trace, plain: Trace) -> bool:
    """Whether its path is dearer, and not just another: it allocates more, or runs the same kernels and others."""
    other = trace.kernels != plain.kernels or len(trace.buffers) > len(plain.buffers)
    return (other and trace.allocated > plain.allocated) or trace.kernels > plain.kernels
