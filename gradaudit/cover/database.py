"""`recorded_ops.py`: puts the ops' entries together, and never replaces a file that the user has edited."""

import os
import re
import textwrap
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from gradaudit.common.files import digest
from gradaudit.cover.records import MENTION, BackwardRow, Entry
from gradaudit.render.table import printable
from gradaudit.source.backwards import Backward
from gradaudit.source.literals import is_name, string

FILE = "recorded_ops.py"
_WIDTH = 120
_SEAL = "# While this line matches what stands above it, `gradaudit cover` may replace the file: "
_HEAD = '''\
"""The calls that the tests make of hand-written backwards, as recorded by `gradaudit cover`.

Run this file with pytest, or give `recorded_ops.py:op_db` to `gradaudit scan`, `fuzz` or `bench`.
"""'''
_OWN_NAMES = ("sys", "Path", "torch", "make", "op_db", "test_gradients", "OpInfo", "SampleInput", "make_tests")


def free_place(out: Path) -> Path:
    names = (FILE if number == 1 else FILE.replace(".", f"_{number}.") for number in count(1))
    return next(out / name for name in names if _is_replaceable(out / name))


def _is_replaceable(file: Path) -> bool:
    if not os.path.lexists(file):
        return True
    if file.is_symlink() or not file.is_file() or not os.access(file, os.R_OK):
        return False
    text = file.read_text("utf-8", "replace")
    return text == _sealed(text.rpartition(_SEAL)[0])


def _sealed(text: str) -> str:
    return f"{text}{_SEAL}{digest(text.encode())[:12]}\n"


class _Names:
    """Hands out the file's names, each once."""

    def __init__(self) -> None:
        self._taken = set(_OWN_NAMES)
        self.imported: dict[tuple[str, str], str] = {}

    def new(self, wish: str) -> str:
        wish = re.sub(r"[^A-Za-z0-9_]+", "_", wish)
        wish = wish if is_name(wish) else f"op_{wish}"
        name = next(name for n in count(1) if (name := wish if n == 1 else f"{wish}_{n}") not in self._taken)
        self._taken.add(name)
        return name

    def resolved(self, text: str) -> str:
        def local(found: re.Match[str]) -> str:
            if (key := (found[1], found[2])) not in self.imported:
                self.imported[key] = self.new(found[2]) if found[2] else ""
            return self.imported[key]

        return MENTION.sub(local, text)

    def statements(self, *, ours: bool) -> list[str]:
        modules = sorted({module for module, _ in self.imported if (module.partition(".")[0] == "gradaudit") == ours})
        return list(map(self._statement, modules))

    def _statement(self, module: str) -> str:
        pairs = sorted((name, local) for (home, name), local in self.imported.items() if home == module and name)
        if not pairs:
            return f"import {module}  # noqa: F401"
        names = [name if name == local else f"{name} as {local}" for name, local in pairs]
        line = f"from {module} import {', '.join(names)}"
        return line if len(line) <= _WIDTH else _listed(f"from {module} import (", names, ")", indent=0)


def source(entries: Sequence[tuple[Backward, Entry]], rows: Sequence[BackwardRow], out: Path) -> str:
    names, titles = _Names(), _Names()
    for name in ("OpInfo", "SampleInput", "make_tests"):
        names.imported["gradaudit", name] = name
    functions, infos = [], []
    for _, entry in entries:
        op, options = names.resolved(entry.op), list(map(names.resolved, entry.options))
        function = names.new(re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", entry.name).lower().strip("_") + "_samples")
        functions.append(_function(function, entry, names))
        parts = [string(titles.new(entry.name)), function, f"op={op}", *options]
        line = f"OpInfo({', '.join(parts)})"
        infos.append(line if len(line) + 5 <= _WIDTH else _listed("OpInfo(", parts, ")", indent=4))
    written = {(backward.file, backward.line, backward.name) for backward, _ in entries}
    called = (row for row in rows if row.replay != "not_called")
    absent = [row.name for row in called if (row.file, row.line, row.name) not in written]
    ending = f"{_listed('op_db = [', infos, ']', indent=0)}\ntest_gradients = make_tests(op_db)\n"
    if absent:
        note = f"Called, but not in a way that can be written down: {printable(', '.join(absent))}."
        ending += "\n" + textwrap.fill(note, _WIDTH, initial_indent="# ", subsequent_indent="# ") + "\n"
    body = "\n\n\n".join([*functions, ending])
    folders = dict.fromkeys(folder for _, entry in entries for folder in entry.folders)
    relative = (string(os.path.relpath(folder, out.resolve())) for folder in folders)
    paths = [f"sys.path.append(str((Path(__file__).resolve().parent / {path}).resolve()))" for path in relative]
    opening = [
        _HEAD,
        "# ruff: noqa: E402, E501\nimport sys\nfrom pathlib import Path" if paths else "",
        "import torch" if "torch." in body else "",
        "\n".join(names.statements(ours=True)),
        "\n".join(paths),
        "\n".join(names.statements(ours=False)),
    ]
    return _sealed("\n\n".join(filter(None, opening)) + "\n\n\n" + body + "\n")


def _function(name: str, entry: Entry, names: _Names) -> str:
    lines = [f"def {name}(make):"]
    if entry.arguments:
        lines.append(f"    # {printable(', '.join(entry.arguments))}")
    for sample in entry.samples:
        parts = list(map(names.resolved, sample))
        line = f"    yield SampleInput({', '.join(parts)})"
        lines.append(line if len(line) <= _WIDTH else _listed("    yield SampleInput(", parts, ")", indent=4))
    return "\n".join(lines)


def _listed(opening: str, items: Sequence[str], closing: str, *, indent: int) -> str:
    return "\n".join([opening, *(f"{' ' * (indent + 4)}{item}," for item in items), " " * indent + closing])
