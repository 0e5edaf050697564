"""Writes an example as a pytest file that fails. Where torch alone can show the fault, it needs only torch."""

import os
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from gradaudit.common.files import site_packages
from gradaudit.fuzz.records import Borrowed, Dense, Example, Fault, Group, Value, gist
from gradaudit.fuzz.worker import bodies, values
from gradaudit.fuzz.worker.subject import Subject
from gradaudit.ops.dtypes import LOW_DTYPES, double_of
from gradaudit.source.literals import is_name, string
from gradaudit.targets.database.aliases import ALIASES, BUILT_IN
from gradaudit.targets.records import TargetSpec

TEST = "test_finding"
_WIDTH = 120
_NAMESPACES = ("nn.functional", "linalg", "fft", "special", "masked", "")
# What a file must import if it uses the name: from the standard library, and from elsewhere.
_IMPORTS = (
    {
        "faulthandler": "import faulthandler",
        "subprocess": "import subprocess",
        "sys": "import sys",
        "Path": "from pathlib import Path",
        "resolve_name": "from pkgutil import resolve_name",
    },
    {"torch": "import torch"},
    {"gradaudit": "import gradaudit"},
)


class Writer:
    def __init__(self, op: Subject, spec: TargetSpec, example: Example, fault: Fault, timeout: float) -> None:
        self._op, self._spec, self._example, self._fault, self._timeout = op, spec, example, fault, timeout
        self._tensors: list[str] = []
        self._inputs: list[str] = []
        self._constants = 0
        listed = [values.source(value, self._name) for value in example.args]
        for name, value in example.kwargs:
            text = values.source(value, self._name)
            listed.append(f"{name}={text}" if is_name(name) else f"**{{{string(name)}: {text}}}")
        self._arguments = ", ".join(listed)
        self._kept = None if fault.is_fatal else op.kept_outputs(op.call(example, fault.device))

    def candidates(self) -> Iterator[bodies.Body]:
        """Lists ways to show the fault, the most self-contained first."""
        inputs = list(_inputs([*self._example.args, *dict(self._example.kwargs).values()]))
        size = sum(len(tensor.data) for tensor in inputs) // 8
        referred = bool(self._op.reference)
        for_torch = not (referred or any(tensor.dtype in LOW_DTYPES for tensor in inputs))
        return bodies.candidates(self._fault, self._op.checks, size, for_torch=for_torch, has_reference=referred)

    def source(self, body: bodies.Body, folder: Path, message: str = "") -> str:
        """Writes a file that stands in `folder`. A mismatch's message goes in it, for the wrong entry."""
        setup, call = self._call(folder)
        listed = ", ".join(self._inputs)
        kept = ", ".join(f"outputs[{index}]" for index in self._kept or ())
        statements = [f"    outputs = {call}", f"    return {kept}"] if kept else [f"    return {call}"]
        referring = [f"def reference({listed}):", f"    return info.reference({self._arguments})"]
        parts = [
            "\n".join(_wrapped([*setup, *self._tensors, f"inputs = [x.requires_grad_() for x in [{listed}]]"])),
            "\n".join(_wrapped([f"def function({listed}):", *statements])),
            *(["\n".join(_wrapped(referring))] if self._op.reference else []),
            body.source(TEST, self._timeout),
        ]
        code = "\n\n\n".join(parts)
        used = set(re.findall(r"\w+(?=[.(])", re.sub(r'"(?:[^"\\]|\\.)*"', "", code)))
        imports = ["\n".join(line for name, line in group.items() if name in used) for group in _IMPORTS]
        title = textwrap.fill(string(f"{self._fault.op}: {bodies.summary(self._fault)}")[1:-1], _WIDTH - 8)
        lines = gist(message).splitlines()[1:] if self._fault.kind == "mismatch" else []
        entry = "".join(f"{string(line.strip()[: _WIDTH - 8])[1:-1]}\n" for line in lines)
        if lines:
            entry += "\n"
        head = f'"""{title}.\n\n{entry}Found by `gradaudit fuzz` with torch {torch.__version__}.\n"""'
        return "\n\n".join([head, *filter(None, imports), code]) + "\n"

    def _name(self, value: Dense | Borrowed) -> str:
        if isinstance(value, Borrowed):
            return self._borrowed(value.place)
        if value.requires_grad:
            self._inputs.append(name := f"x{len(self._inputs)}")
        else:
            name = f"c{self._constants}"
            self._constants += 1
        self._tensors += values.tensor_source(value, name, self._fault.device)
        return f"{name}.to(x0.device)" if self._fault.kind == "devices" and not value.requires_grad else name

    def _borrowed(self, place: int | str) -> str:
        assert self._example.sample is not None
        sample = self._op.samples(double_of(self._example.dtype))[self._example.sample]
        if isinstance(place, str):
            value, text = sample.kwargs[place], f"sample.kwargs[{string(place)}]"
        else:
            value, text = sample.args[place], f"sample.args[{place - 1}]" if place else "sample.input"
        if not isinstance(value, torch.Tensor):
            return text
        text += f".detach().to({string(self._fault.device)})"
        if value.requires_grad:
            self._inputs.append(name := f"x{len(self._inputs)}")
            self._tensors.append(f"{name} = {text}")
            return name
        return text

    def _call(self, folder: Path) -> tuple[list[str], str]:
        """Writes statements that get hold of the op, and the expression that calls it."""
        op, example = self._op, self._example
        if example.sample is None and not op.caller.is_wrapped and not op.reference:
            function = op.database.function(op.op)
            if name := _name_in_torch(function, op.name):
                return [], f"{name}({self._arguments})"
            if name := _importable_name(function):
                return [*_path(name, folder), f"op = resolve_name({string(name)})"], f"op({self._arguments})"
        name = _database_name(self._spec)
        from_sample = example.sample is not None
        database = f"resolve_name({string(name)})"
        source = op.caller.source(
            database, string(op.name), double_of(example.dtype), self._arguments, from_sample=from_sample
        )
        setup = [*_path(name, folder), *source.lookup]
        if from_sample:
            setup += [*source.samples, f"sample = samples[{example.sample}]"]
        return setup, source.call


def _inputs(arguments: Sequence[Value]) -> Iterator[Dense]:
    for value in arguments:
        if isinstance(value, Group):
            yield from _inputs(value.items)
        elif isinstance(value, Dense) and value.requires_grad:
            yield value


def _lookup(root: object, path: str) -> Any:
    return reduce(lambda found, name: getattr(found, name, None), path.split("."), root)


def _name_in_torch(function: Callable[..., Any], op_name: str) -> str:
    own = getattr(function, "__name__", "")
    paths = [op_name, op_name.rpartition(".")[0], *(f"{space}.{own}".lstrip(".") for space in _NAMESPACES)]
    return next((f"torch.{path}" for path in [*paths, f"Tensor.{own}"] if _lookup(torch, path) is function), "")


def _importable_name(function: Callable[..., Any]) -> str:
    owner = getattr(function, "__self__", None)  # the class of `Function.apply`
    named = owner if isinstance(owner, type) else function
    module, path = getattr(named, "__module__", None) or "", getattr(named, "__qualname__", "")
    path += f".{function.__name__}" if named is owner else ""
    return f"{module}:{path}" if _lookup(sys.modules.get(module), path) == function else ""


def _database_name(spec: TargetSpec) -> str:
    where, _, attribute = ALIASES.get(spec.name, spec.name).rpartition(":")
    if where.endswith(".py"):
        file = Path(spec.cwd, where).resolve()
        where = next(name for name in list(sys.modules) if _file_of(name) == file)
    return f"{where}:{attribute}"


def _file_of(module: str) -> Path | None:
    file = getattr(sys.modules[module], "__dict__", {}).get("__file__")
    return Path(file).resolve() if isinstance(file, str) else None


def _path(name: str, folder: Path) -> list[str]:
    """Makes a module that is not installed importable, wherever pytest is started."""
    module = name.partition(":")[0]
    file = _file_of(module)
    if file is None or site_packages(file) or module.partition(".")[0] in ("torch", BUILT_IN):
        return []
    root = file.parents[module.count(".") + (file.name == "__init__.py")]
    relative = string(os.path.relpath(root, folder.resolve()))
    return [f"sys.path.insert(0, str((Path(__file__).resolve().parent / {relative}).resolve()))"]


def _wrapped(lines: list[str]) -> Iterator[str]:
    """Breaks long lines after commas, which here stand only inside brackets or strings."""
    for line in lines:
        if len(line) <= _WIDTH:
            yield line
            continue
        indent, rows = " " * (len(line) - len(line.lstrip()) + 4), [""]
        pieces = re.findall(r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^,"'])+,?""", line + "  # fmt: skip")
        for piece in pieces:
            if rows[-1] and len(rows[-1] + piece) > _WIDTH:
                rows.append(indent + piece.lstrip())
            else:
                rows[-1] += piece
        yield from rows
