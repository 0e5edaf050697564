"""Reads which marks a project's CI leaves out: in pytest's options, its commands and its conftest files."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from gradaudit.source.parsed import Function, Source, last_name
from gradaudit.targets.records import Absence
from gradaudit.targets.suite.marker import MACHINE

_CI = ("tox.ini", "noxfile.py", ".*.y*ml", "azure*.y*ml", ".github/**/*.y*ml", ".circleci/*.yml", "Jenkinsfile")
_TASKS = ("Makefile", "[jJ]ustfile", "*.toml", "setup.cfg", "*.sh", "*.y*ml", "*/*.sh", ".ci/*")
_COMMAND = re.compile(r"(?<![\w.\[-])py\.?test(?![\w.=<>\]-])|\bPYTEST_\w*(?:OPTS|ARGS)\b")
_NO_RUN = re.compile(r"""\b(?:install|deps|add)\b|^\W*pytest\W*(?:[=<>~].*)?,$|^\s*pytest\s*[=<>~]|\bname:""")
_CHOICE = re.compile(r"""[\s"'=]-m(?:["'],)?[\s=]*(?:\\?"([^"\\]+)\\?"|'([^']+)'|(\w+))""")
_GOES_ON = re.compile(r"[\\,(\[]\s*$")
_GRAD = r"(?<![a-z])(?:auto)?(?:grad){1,2}(?:s|ients?|checks?)?(?![a-z])"
_BY_NAME = re.compile(
    rf"""-k[ =]["'][^"']*\bnot (\w*{_GRAD}\w*)|--(?:ignore(?:-glob)?|deselect)[ =]["']?([^\s"']*{_GRAD}[^\s"']*)"""
)
_SPLITS_JOBS = re.compile("serial|parallel|sequential|shard|split|group|part|isolated|forked|xdist|subprocess")
_LEAVES_OUT = re.compile(r"skip|deselect|\.append\(item|items\.remove")
_LOOK_UPS = ("getoption", "get", "getenv", "get_closest_marker", "iter_markers", "any", "list", "getattr")
_MATRIX_VALUE = re.compile(r"""(?i)mark\w*:.*\bnot\b""")


def mark_expressions(root: Path) -> Iterator[tuple[str, str]]:
    """Gives each place, and the expression that it passes to `-m`."""
    for path in _files(root, *_CI, *_TASKS):
        yield from ((place, choice) for place, options in _commands(root, path) if (choice := choice_in(options)))


def left_out_by_commands(root: Path) -> dict[str, str]:
    """Finds the marks that a command deselects, with its place.

    A file of tasks counts only if it has no task that runs everything: a quick one beside that is for developers.
    """
    found: dict[str, str] = {}
    jobs = _files(root, *_CI)
    scripts = " ".join(path.read_text("utf-8-sig", "replace") for path in jobs)
    for path in _files(root, *_CI, *_TASKS):
        commands = [(place, choice_in(options)) for place, options in _commands(root, path)]
        is_job = path in jobs or (path.suffix == ".sh" and path.name in scripts)
        if is_job or all(choice for _, choice in commands):
            found = {name: place for place, choice in commands for name in negated(choice)} | found
    selected = {
        word for _, choice in mark_expressions(root) for word in set(re.findall(r"\w+", choice)) - negated(choice)
    }
    return {name: place for name, place in found.items() if not (name in selected and _SPLITS_JOBS.search(name))}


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
    """Finds the marks whose tests a conftest leaves out unless an option asks for them, each with its line."""
    for function in (node for node in source.parents if isinstance(node, Function)):
        code = source.code(function)
        strings = [n for n in ast.walk(function) if isinstance(n, ast.Constant) and isinstance(n.value, str)]
        for node in strings if re.search(r"getoption|\.option\b|environ|getenv", code) else ():
            if "markexpr" in code:
                yield from ((name, node.lineno) for name in re.findall(r"\bnot (\w+)", str(node.value)))
            around = [parent for parent in source.ancestors(node) if isinstance(parent, ast.If)]
            if not around or node not in ast.walk(around[0].test) or not _LEAVES_OUT.search(source.code(around[0])):
                continue
            calls = (part for each in around for part in ast.walk(each.test) if isinstance(part, ast.Call))
            on_machine = any(MACHINE.search(source.code(each.test)) for each in around)
            if str(node.value).isidentifier() and not on_machine and all(last_name(c) in _LOOK_UPS for c in calls):
                yield str(node.value), node.lineno


def checks_left_out(root: Path) -> Iterator[Absence]:
    """Finds the jobs that leave gradient tests out by name, which no edit of a test could mend."""
    for path in _files(root, *_CI):
        for place, options in _commands(root, path):
            if found := _BY_NAME.search(options):
                yield Absence(place, f"this command leaves out {found[1] or found[2]}")


def _files(root: Path, *patterns: str) -> list[Path]:
    return sorted({path for pattern in patterns for path in root.glob(pattern) if path.is_file()})


def _commands(root: Path, path: Path) -> Iterator[tuple[str, str]]:
    """Gives the place of each pytest command, and its options."""
    lines = [line.partition("#")[0] for line in path.read_text("utf-8-sig", "replace").splitlines()]
    for index, line in enumerate(lines):
        place = f"{path.relative_to(root)}:{index + 1}"
        if _MATRIX_VALUE.search(line):
            yield from ((place, f"-m '{text}'") for text in re.findall(r"not [\w ()]+", line))
        if not (found := _COMMAND.search(line)):
            continue
        end = index + 1
        while end < len(lines) and (_GOES_ON.search(lines[end - 1]) or re.match(r"\s*-(?:-?\w)", lines[end])):
            end += 1
        options = " ".join(part.rstrip("\\ ") for part in [line[found.end() :], *lines[index + 1 : end]])
        if choice_in(options) or not _NO_RUN.search(line):
            yield place, options
