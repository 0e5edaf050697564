"""Reads which marks a project's CI leaves out: in pytest's options, its commands and its conftest files."""

import ast
import re
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from gradaudit.source.parsed import Function, Source, last_name
from gradaudit.targets.records import Absence
from gradaudit.targets.suite.marker import MACHINE

_CI = ("tox.ini", "noxfile.py", ".*.y*ml", "azure*.y*ml", ".github/**/*.y*ml", ".circleci/*.yml", "Jenkinsfile")
_TASKS = ("Makefile", "[jJ]ustfile", "*.toml", "setup.cfg", "*.sh", "*.y*ml", "*/*.sh", ".ci/*")
_RUNNERS = {
    "Makefile": r"\bmake\b",
    **dict.fromkeys(("justfile", "Justfile"), r"\bjust\b"),
    **dict.fromkeys(("pyproject.toml", "pixi.toml", "hatch.toml", "tox.toml"), r"\b(?:hatch|pixi|poe|pdm|tox|task)\b"),
}
_COMMAND = re.compile(r"(?<![\w.\[-])py\.?test(?![\w.=<>:\]-])|\bPYTEST_\w*(?:OPTS|ARGS)\b")
_NO_RUN = re.compile(r"""\b(?:install|deps|add)\b|^\W*pytest\W*(?:[=<>~].*)?,$|^\s*pytest\s*[=<>~]|\bname:""")
_KEY = re.compile(r"[\s-]*([\w-]+)\s*[:=](?:\s|$)")
_NEW_STEP = re.compile(r"\s*- \w+:|\[|[\w-]+:")
_CD = re.compile(r"\bcd +([\w./-]+)")
_FOLDER = re.compile(r"(?:working-directory:|change_?dir *=) *(?:\{toxinidir\}/)?([\w./-]+)")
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


class Command(NamedTuple):
    """A call of pytest in a file of jobs or of tasks."""

    place: str
    options: str
    choice: str  # the expression that it passes to `-m`
    folder: str  # that it runs in, from the root
    in_ci: bool  # whether its file is one of CI's own
    binding: bool  # whether the marks that it deselects count as left out
    is_run: bool  # whether CI may reach it, as it does a Makefile's only if it calls make

    @property
    def title(self) -> str:
        return f"{self.place} (-m {self.choice})" if self.choice else self.place


@cache
def commands(root: Path) -> tuple[Command, ...]:
    """Finds the project's calls of pytest.

    A file of tasks is binding only if it has no task that runs everything: a quick one beside that is for developers.
    """
    jobs = _files(root, _CI)
    texts = {path: path.read_text("utf-8-sig", "replace") for path in sorted(jobs | _files(root, _TASKS))}
    found = []
    for path, text in texts.items():
        calls = [
            (f"{path.relative_to(root)}:{line}", options, choice_in(options), _folder_of(root, text, line))
            for line, options in _calls(text)
        ]
        is_job = path in jobs or (path.suffix == ".sh" and any(path.name in texts[job] for job in jobs))
        binding = is_job or all(choice for _, _, choice, _ in calls)
        runner = _RUNNERS.get(path.name, re.escape(path.name))
        is_run = path in jobs or not jobs or any(re.search(runner, texts[job]) for job in jobs)
        found += [Command(*call, in_ci=path in jobs, binding=binding, is_run=is_run) for call in calls]
    return tuple(found)


def left_out_by_commands(root: Path) -> dict[str, str]:
    """Finds the marks that a command deselects, each with a place: the last in the first file that does."""
    found: dict[str, str] = {}
    for _, of_a_file in groupby(commands(root), key=lambda command: command.place.rpartition(":")[0]):
        found = {name: each.place for each in of_a_file if each.binding for name in negated(each.choice)} | found
    selected = {word for each in commands(root) for word in set(re.findall(r"\w+", each.choice)) - negated(each.choice)}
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
        return set(walk(ast.parse(expression.strip(), mode="eval"), against=False))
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
    for command in commands(root):
        if command.in_ci and (found := _BY_NAME.search(command.options)):
            yield Absence(command.place, f"this command leaves out {found[1] or found[2]}")


def _files(root: Path, patterns: tuple[str, ...]) -> set[Path]:
    return {path for pattern in patterns for path in root.glob(pattern) if path.is_file()}


def _folder_of(root: Path, text: str, line: int) -> str:
    """Finds where the step or the section around a line changes to, if that is one of the project's folders."""
    lines = text.splitlines()
    starts = [number for number, each in enumerate(lines) if _NEW_STEP.match(each)]
    first = max((number for number in starts if number < line), default=0)
    last = min((number for number in starts if number >= line), default=len(lines))
    changes = _CD.findall("\n".join(lines[first:line])) or _FOLDER.findall("\n".join(lines[first:last]))
    return str(changes[-1]) if changes and (root / changes[-1]).is_dir() and ".." not in changes[-1] else ""


def _calls(text: str) -> Iterator[tuple[int, str]]:
    """Gives the line of each pytest command, and its options."""
    lines = [line.partition("#")[0] for line in text.splitlines()]
    for number, line in enumerate(lines, 1):
        if _MATRIX_VALUE.search(line):
            yield from ((number, f"-m '{choice}'") for choice in re.findall(r"not [\w ()]+", line))
        if not (found := _COMMAND.search(line)):
            continue
        end = number
        while end < len(lines) and (_GOES_ON.search(lines[end - 1]) or re.match(r"\s*-(?:-?\w)", lines[end])):
            end += 1
        options = " ".join(part.rstrip("\\ ") for part in [line[found.end() :], *lines[number:end]])
        # A line with nothing but the word may be an entry of a list, such as that of the packages to install.
        key = next(filter(None, map(_KEY.match, reversed(lines[:number]))), None)
        is_listed = not options.strip() and key and re.search("dep|requ|need|extra|name|install", key[1])
        if choice_in(options) or not (_NO_RUN.search(line) or is_listed):
            yield number, options
