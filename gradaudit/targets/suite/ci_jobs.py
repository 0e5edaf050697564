"""Reads which marks a project's CI leaves out: in pytest's options, its commands and its conftest files."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from gradaudit.source.parsed import Function, Source

_CI = ("tox.ini", "noxfile.py", ".*.y*ml", "azure*.y*ml", ".github/**/*.y*ml", ".circleci/*.yml", "Jenkinsfile")
_TASKS = ("Makefile", "[jJ]ustfile", "*.toml", "setup.cfg", "*.sh", "*.y*ml", "*/*.sh", ".ci/*")
_COMMAND = re.compile(r"(?<![\w.\[-])py\.?test(?![\w.=<>\]-])|\bPYTEST_\w*(?:OPTS|ARGS)\b")
_NO_RUN = re.compile(r"""\b(?:install|deps|add)\b|^\W*pytest\W*(?:[=<>~].*)?,$|^\s*pytest\s*[=<>~]|\bname:""")
_CHOICE = re.compile(r"""[\s"'=]-m(?:["'],)?[\s=]*(?:\\?"([^"\\]+)\\?"|'([^']+)'|(\w+))""")
_GOES_ON = re.compile(r"[\\,(\[]\s*$")
_MATRIX_VALUE = re.compile(r"""(?i)mark\w*:.*\bnot\b""")


def mark_expressions(root: Path) -> Iterator[tuple[str, str]]:
    """Gives each place, and the expression that it passes to `-m`."""
    for path in _files(root, *_CI, *_TASKS):
        yield from ((place, choice) for place, choice in _commands(root, path) if choice)


def left_out_by_commands(root: Path) -> dict[str, str]:
    """Finds the marks that a command deselects, with its place.

    A file of tasks counts only if it has no task that runs everything: a quick one beside that is for developers.
    """
    found: dict[str, str] = {}
    jobs = _files(root, *_CI)
    scripts = " ".join(path.read_text("utf-8-sig", "replace") for path in jobs)
    for path in _files(root, *_CI, *_TASKS):
        commands = list(_commands(root, path))
        is_job = path in jobs or (path.suffix == ".sh" and path.name in scripts)
        if is_job or all(choice for _, choice in commands):
            found = {name: place for place, choice in commands for name in negated(choice)} | found
    return found


def choice_in(options: str) -> str:
    found = _CHOICE.findall(f" {options}")
    return "".join(found[-1]) if found else ""


def negated(expression: str) -> set[str]:
    """Names the marks that count against a test in an expression for `-m`."""

    def walk(node: ast.AST, against: bool) -> Iterator[str]:
        if isinstance(node, ast.Name) and against:
            yield node.id
        for child in ast.iter_child_nodes(node):
            yield from walk(child, against != isinstance(node, ast.UnaryOp))

    try:
        return set(walk(ast.parse(expression.strip(), mode="eval"), False))
    except SyntaxError:  # as with a shell's variable
        return set(re.findall(r"\bnot\s+(\w+)", expression))


def left_out_by_conftest(source: Source) -> Iterator[tuple[str, int]]:
    """Finds the marks that a conftest skips or deselects tests by, each with its line."""
    for node in source.parents:
        if not (isinstance(node, ast.Constant) and isinstance(node.value, str)):
            continue
        function = next((p for p in source.ancestors(node) if isinstance(p, Function)), None)
        if function and "markexpr" in source.code(function):
            yield from ((name, node.lineno) for name in re.findall(r"\bnot (\w+)", node.value))
        tests = (p for p in source.ancestors(node) if isinstance(p, ast.If) and node in ast.walk(p.test))
        code = source.code(next(tests, function)) if function else source.text
        if node.value.isidentifier() and re.search(r"skip|deselect|items\[:\]|\.append\(item|items\.remove", code):
            yield node.value, node.lineno


def _files(root: Path, *patterns: str) -> list[Path]:
    return sorted({path for pattern in patterns for path in root.glob(pattern) if path.is_file()})


def _commands(root: Path, path: Path) -> Iterator[tuple[str, str]]:
    """Gives the place of each pytest command, and its expression for `-m` if it has one."""
    lines = [line.partition("#")[0] for line in path.read_text("utf-8-sig", "replace").splitlines()]
    for index, line in enumerate(lines):
        place = f"{path.relative_to(root)}:{index + 1}"
        if _MATRIX_VALUE.search(line):
            yield from ((place, text) for text in re.findall(r"not [\w ()]+", line))
        if not (found := _COMMAND.search(line)):
            continue
        end = index + 1
        while end < len(lines) and (_GOES_ON.search(lines[end - 1]) or re.match(r"\s*-(?:-?\w)", lines[end])):
            end += 1
        choice = choice_in(" ".join(part.rstrip("\\ ") for part in [line[found.end() :], *lines[index + 1 : end]]))
        if choice or not _NO_RUN.search(line):
            yield place, choice
