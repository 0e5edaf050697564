"""Works out which tests one of the project's CI commands selects."""

import re
import shlex
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path

import pytest

from gradaudit.source.layout import matches
from gradaudit.source.reasons import is_slow_name
from gradaudit.targets.records import CiJob
from gradaudit.targets.suite.ci_jobs import Command, choice_in
from gradaudit.targets.suite.pytest_internals import matching
from gradaudit.targets.suite.sources import SuiteSources

_WORD = re.compile(r"""(=?)(?:"([^"]*)"|'([^']*)'|((?:\$\{\{.*?\}\}|[^\s"',=()])+))""")
_SHELL_OPERATOR = re.compile(r"\d?[|&;<>].*")
_PASSED_ON = re.compile(r"\{posargs:?([^{}]*)\}|\{toxinidir\}/?|\"?\$@\"?|\*session\.posargs")
_TAKES_A_VALUE = re.compile(r"-[ckmnopW]|--(?:cov|rootdir|basetemp|junit-?xml|ignore|ignore-glob|deselect|timeout)")
_VARIABLE = re.compile(r"[${]")


def read_job(command: Command, items: Mapping[str, pytest.Item], sources: SuiteSources, config: pytest.Config) -> CiJob:
    """Goes by its paths, `-m` and `-k`. What it cannot read is taken to leave nothing out, and is noted."""
    here = sources.project.root / command.folder
    arguments = _arguments(command.options)
    free = [value for option, value in arguments if not option]
    test_files = list(filter(sources.is_test_file, sources.project.users.files))
    named = (path for word in free for path in matches(here, word.partition("::")[0]))
    given = [path for path in named if path.suffix == ".py" or any(file.is_relative_to(path) for file in test_files)]
    usual = [path for pattern in config.getini("testpaths") for path in matches(config.rootpath, pattern)]
    folders = given or (usual if here.resolve() == config.rootpath.resolve() else []) or [here.resolve()]

    def values(*options: str) -> list[str]:
        return [value for option, value in arguments if option in options]

    def has_file(file: Path) -> bool:
        ignored = any(file.is_relative_to((here / name).resolve()) for name in values("--ignore"))
        ignored |= any(
            fnmatch(str(path), str(here / glob)) for glob in values("--ignore-glob") for path in (file, *file.parents)
        )
        return not ignored and any(map(file.is_relative_to, folders))

    files = {file for file in {item.path for item in items.values()} if has_file(file.resolve())}
    deselected = tuple(values("--deselect"))
    by_path = (item for item in items.values() if item.path in files and not item.nodeid.startswith(deselected))
    expressions = command.choice or choice_in(shlex.join(config.getini("addopts"))), "".join(values("-k")[-1:])
    marks, words = ("" if _VARIABLE.search(text) else text for text in expressions)
    chosen = set(matching(by_path, config, marks=marks, words=words))
    unread = [word for word in free if re.search(r"[${/]|\.py\b", word) and not matches(here, word)]
    own = (option for option, _ in arguments if option.startswith("--") and sources.is_in_a_conftest(option))
    return CiJob(
        cases=frozenset(case for case, item in items.items() if item in chosen),
        unread=frozenset([*unread, *filter(_VARIABLE.search, [*values("-m"), *values("-k")])]),
        options=frozenset(option for option in own if "slow" not in option and not is_slow_name(option.split("-")[-1])),
    )


def _arguments(text: str) -> list[tuple[str, str]]:
    """Pairs each option with its value, and each other word with no option. It reads shell and Python's lists."""
    found: list[tuple[str, str]] = []
    awaits_a_value = False
    for match in _WORD.finditer(_PASSED_ON.sub(r"\1", text)):
        word = match[match.lastindex or 0]
        if match[4] and _SHELL_OPERATOR.fullmatch(word):
            break
        if found and (match[1] or (awaits_a_value and not word.startswith("-"))):
            found[-1], awaits_a_value = (found[-1][0], word), False
        elif word.startswith("-"):
            option, has_a_value, value = word.partition("=")
            found.append((option, value))
            awaits_a_value = not has_a_value and bool(_TAKES_A_VALUE.fullmatch(option))
        else:
            found.append(("", word))
    return found
