"""Examples, faults and findings as plain data: workers send them, and `fuzz.json` holds them."""

from typing import Literal, TypeAlias

from msgspec import Struct, structs

from gradaudit.common.records import Environment

FORMAT = 1


class Dense(Struct, frozen=True, tag=True):
    """A tensor. `data` holds its values in row-major order, whatever its strides."""

    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    data: bytes
    requires_grad: bool = False
    conjugated: bool = False


class Atom(Struct, frozen=True, tag=True):
    """A value that JSON cannot hold exactly. A constant is a name in torch, such as `float64`."""

    kind: Literal["int", "float", "complex", "constant", "device", "ellipsis"]
    text: str


class Group(Struct, frozen=True, tag=True):
    """A container. The items of a dict are its keys and values in turn."""

    kind: Literal["list", "tuple", "dict", "slice", "Size"]
    items: "tuple[Value, ...]"


class Borrowed(Struct, frozen=True, tag=True):
    """An argument that is no plain data, such as a function. It is taken from the op's sample as it is."""

    place: int | str


Value: TypeAlias = bool | str | Dense | Atom | Group | Borrowed | None


class Example(Struct, frozen=True):
    op: str
    dtype: str
    args: tuple[Value, ...]
    kwargs: tuple[tuple[str, Value], ...]
    sample: int | None = None  # the sample that it was varied from, if it still needs something of that


class Batch(Struct, frozen=True):
    """Examples to draw. The same batch gives the same ones."""

    op: str
    device: str
    seed: int
    size: int


class Fault(Struct, frozen=True):
    """What went wrong. Examples with equal faults are duplicates."""

    op: str
    device: str
    kind: Literal["mismatch", "error", "devices", "crash", "hang"]
    check: str = ""  # a key of NESTINGS; a crash, a hang and a differing output have none
    signature: str = ""  # the words of an error without its numbers, or a mismatch's input and what it depends on
    known: str = ""  # the reason of the marker that declares it

    @property
    def is_fatal(self) -> bool:
        """Whether it costs its worker."""
        return self.kind in ("crash", "hang")

    def alike(self, other: "Fault") -> bool:
        """Whether they are equal, except that a marker may have come or gone, or a mismatch have other conditions."""
        signature = other.signature if self.kind == "mismatch" else self.signature
        return structs.replace(self, known=other.known, signature=signature) == other


class Judgement(Struct, frozen=True):
    """What became of one example."""

    status: Literal["passed", "rejected", "inconclusive", "failed"]
    message: str = ""
    fault: Fault | None = None


def gist(message: str) -> str:
    """Leaves out the checker's last line, which names the derivative and the seed."""
    return message.partition("\n  derivative:")[0]


class Finding(Struct, frozen=True, kw_only=True):
    target: str
    fault: Fault
    example: Example
    message: str
    # Unconfirmed: seen once. Earlier: confirmed by an earlier run, and not replayed by the latest.
    status: Literal["confirmed", "unconfirmed", "earlier", "gone"] = "unconfirmed"
    examples: int = 1  # that showed the fault in the latest run to see it
    call: str = ""  # the arguments in a line
    file: str = ""  # the reproduction, from the folder of this file


class Tally(Struct):
    """One op on one device. A valid example is one that the op accepts; it may still be inconclusive."""

    op: str
    device: str
    tried: int = 0
    valid: int = 0
    inconclusive: int = 0
    failed: int = 0
    note: str = ""  # why the op went unchecked, or was given up


class Results(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    target: str
    command: str
    seed: int
    seconds: float
    environments: tuple[Environment, ...]
    findings: tuple[Finding, ...]
    tallies: tuple[Tally, ...]
