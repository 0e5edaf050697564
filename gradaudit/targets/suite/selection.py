"""Works out which tests one of the project's CI commands selects."""

import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path

import pytest

from gradaudit.source.layout import matches
from gradaudit.source.reasons import is_slow_name
from gradaudit.targets.records import CiJob
from gradaudit.targets.suite.ci_jobs import Command, choice_in
from gradaudit.targets.suite.pytest_internals import matching

_WORD = re.compile(r"""\$\{\{.*?\}\}|"([^"]*)"|'([^']*)'|([^\s"',=()]+)""")
_TOX = re.compile(r"\{posargs:?([^{}]*)\}|\{toxinidir\}/?|\"?\$@\"?|\*session\.posargs")
_LEAVES_OUT = ("--ignore", "--ignore-glob", "--deselect")
_TAKES_A_VALUE = re.compile(r"-[ckmnopW]|--(?:cov.*|rootdir|basetemp|junit.*|ignore.*|deselect|timeout|durations)")
_MAY_BE_A_PATH = re.compile(r"[$/{]|\.py\b")


def read_job(
    command: Command, items: Mapping[str, pytest.Item], root: Path, config: pytest.Config, is_own: Callable[[str], bool]
) -> CiJob:
    """Goes by its paths, `-m` and `-k`. `is_own` tells the options that the project itself adds to pytest."""
    found = _WORD.finditer(_TOX.sub(r"\1", command.options))
    words = [match[match.lastindex or 0] for match in found]
    pairs = list(zip(["", *words], words, strict=False))
    free = [word for option, word in pairs if not (_TAKES_A_VALUE.fullmatch(option) or word.startswith("-"))]
    given = [path for word in free for path in matches(root, word) if path.is_dir() or path.suffix == ".py"]
    left_out = [path for option, word in pairs if option in _LEAVES_OUT for path in matches(root, word)]

    def is_in(file: Path) -> bool:
        return any(map(file.is_relative_to, given or [root])) and not any(map(file.is_relative_to, left_out))

    files = {file for file in {item.path for item in items.values()} if is_in(file.resolve())}
    marks = command.choice or choice_in(shlex.join(config.getini("addopts")))
    keyword = dict(pairs).get("-k", "")
    chosen = set(matching((item for item in items.values() if item.path in files), config, marks=marks, words=keyword))
    options = (word for word in words if word.startswith("--") and is_own(word))
    return CiJob(
        cases=frozenset(case for case, item in items.items() if item in chosen),
        unread=frozenset(word for word in free if _MAY_BE_A_PATH.search(word) and not matches(root, word)),
        options=frozenset(word for word in options if "slow" not in word and not is_slow_name(word.split("-")[-1])),
    )
