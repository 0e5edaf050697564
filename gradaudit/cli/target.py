"""The target that a command line names."""

from pathlib import Path

from gradaudit.cli.options import Invocation
from gradaudit.targets.kinds import kind_of, require_database
from gradaudit.targets.records import TargetSpec


def target_spec(name: str, invocation: Invocation, slow_marks: tuple[str, ...] = ()) -> TargetSpec:
    spec = TargetSpec(name, str(Path.cwd()), invocation.pytest_args, slow_marks)
    kind_of(spec)
    return spec


def database_spec(name: str, invocation: Invocation) -> TargetSpec:
    spec = TargetSpec(name, str(Path.cwd()), invocation.pytest_args)
    require_database(spec)
    return spec
