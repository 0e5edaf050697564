"""Finds the commands in a project's CI that choose tests by their marks."""

import re
from collections.abc import Iterator
from pathlib import Path

_FILES: tuple[str, ...] = ("tox.ini", "noxfile.py", "Makefile", "[jJ]ustfile", "*.toml", "*.sh", "*.y*ml", "*/*.sh")
_FILES += (".github/workflows/*", ".circleci/*.yml")
_CHOICE = re.compile(r"""pytest\b.*?[\s"']-m(?:["'],)?[\s=]*(?:"([^"]+)"|'([^']+)'|(\w+))""")


def mark_expressions(root: Path) -> Iterator[tuple[str, str]]:
    """Gives each place, and the expression that it passes to `-m`."""
    for path in sorted({path for pattern in _FILES for path in root.glob(pattern) if path.is_file()}):
        for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
            if found := _CHOICE.search(line.partition("#")[0]):
                yield f"{path.relative_to(root)}:{number}", next(filter(None, found.groups()))
