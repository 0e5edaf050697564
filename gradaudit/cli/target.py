"""The target that a command line names."""

from collections.abc import Sequence
from pathlib import Path

from gradaudit.cli.options import Invocation
from gradaudit.source.layout import is_in_a_project
from gradaudit.targets.database.aliases import BUILT_IN
from gradaudit.targets.kinds import kind_of, require_database
from gradaudit.targets.records import TargetSpec


def target_spec(names: Sequence[str], invocation: Invocation, slow_marks: tuple[str, ...] = ()) -> TargetSpec:
    """With no name, takes the project's suite, or the built-in database where there is no project."""
    name, *more = dict.fromkeys(names) or ["" if is_in_a_project(Path.cwd()) else BUILT_IN]
    spec = TargetSpec(name, str(Path.cwd()), invocation.pytest_args, slow_marks, tuple(more))
    kind_of(spec)
    return spec


def database_spec(name: str, invocation: Invocation) -> TargetSpec:
    spec = TargetSpec(name, str(Path.cwd()), invocation.pytest_args)
    require_database(spec)
    return spec
