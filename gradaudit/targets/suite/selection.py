"""Works out which tests one of the project's CI commands selects."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import pytest

from gradaudit.targets.suite.ci_jobs import Command, choice_in
from gradaudit.targets.suite.pytest_internals import matching

_WORDS = re.compile(r"""\s-k(?:["'],)?[\s=]*(?:"([^"]+)"|'([^']+)'|(\w+))""")
_LEAVES_OUT = ("--ignore", "--ignore-glob", "--deselect")
_TAKES_A_PATH = ("--cov", "--rootdir", "--cov-config", "--basetemp", "--junitxml", "-c", *_LEAVES_OUT)


def selected_by(job: Command, items: Sequence[pytest.Item], root: Path, config: pytest.Config) -> list[pytest.Item]:
    """Goes by its paths, `-m` and `-k`. With no path of the project's, it is taken to run the whole suite."""
    words = re.findall(r"""[^\s"',=]+""", job.options)
    named = [(option, path) for option, word in zip(["", *words], words, strict=False) for path in _paths(root, word)]
    given = [path for option, path in named if option not in _TAKES_A_PATH and (path.is_dir() or path.suffix == ".py")]
    left_out = [path for option, path in named if option in _LEAVES_OUT]

    def is_in(file: Path) -> bool:
        return any(map(file.is_relative_to, given or [root])) and not any(map(file.is_relative_to, left_out))

    files = {file for file in {item.path for item in items} if is_in(file.resolve())}
    marks = job.choice or choice_in(shlex.join(config.getini("addopts")))
    keyword = "".join(next(iter(_WORDS.findall(f" {job.options}")), ()))
    return matching((item for item in items if item.path in files), config, marks=marks, words=keyword)


def _paths(root: Path, word: str) -> list[Path]:
    return sorted(root.glob(word.rstrip("/"))) if re.fullmatch(r"(?:\./)?\w(?:[\w./-]|\*(?!\*))*", word) else []
