"""Suites, as the command's own process sees them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from msgspec.structs import replace

from gradaudit.common.errors import InputError
from gradaudit.common.words import summarize
from gradaudit.source.patch import Change, Changes
from gradaudit.source.rewrite import Sources, rewrite
from gradaudit.source.users import Users
from gradaudit.targets.imports import enter_project
from gradaudit.targets.interface import Kind, Order, Reporting, Routing, Target
from gradaudit.targets.records import Case, TargetSpec
from gradaudit.targets.selection import Selection
from gradaudit.targets.suite import edit
from gradaudit.targets.suite.addopts import added_options, with_options

_NEEDS_PYTEST = "no patch, since its mark needs pytest and the project does not use that"


def case_id(node: str, device: str) -> str:
    """Names a case. A test is one case with GPUs hidden, and another on a machine that shows it one."""
    return node if device == "cpu" else f"{node} ({device})"


@dataclass(frozen=True)
class SuiteLoading:
    spec: TargetSpec
    lifted: bool  # without the markers that a scan may lift
    patch: tuple[tuple[str, Change], ...] = ()

    def load(self, serve: Callable[[Target], NoReturn]) -> NoReturn:
        from gradaudit.targets.suite.session import open_suite

        open_suite(serve, self.spec, self.lifted, enter_project(self.spec.cwd, dict(self.patch)))


class _Suites(Kind):
    name = "suite"
    reporting = Reporting(
        scope="The verdicts cover the tests that pytest collected here, on {devices}, and no others.",
        still_fast="{count:,} of those ask for fast mode; `pytest --gradaudit` checks them in full.",
        times_in_terminal=False,
        empty_passes=True,
    )
    reuses_workers = False  # tests leave state behind
    has_switch_patch = True
    routes_tests = True
    has_ops = False

    def accepts(self, spec: TargetSpec) -> bool:
        return True

    def path(self, spec: TargetSpec) -> str:
        return spec.name

    def validate(self, spec: TargetSpec) -> None:
        """Leaves that to pytest."""

    def validate_filters(self, selection: Selection) -> None:
        if selection.checks or selection.dtypes:
            raise InputError("--check and --dtype are for op databases. Choose a suite's tests with --ops.")

    def filters_for(self, case: Case) -> list[str]:
        return ["--ops", case.op]

    def loading(self, spec: TargetSpec, case: Case | None = None) -> SuiteLoading:
        return SuiteLoading(spec, lifted=True)

    def ordinary_loading(self, spec: TargetSpec, patch: Changes) -> SuiteLoading:
        """pytest reads its configuration from the disk, so the options that a patch adds there are passed to it."""
        code = {file: change for file, change in patch.items() if file.endswith(".py")}
        added = (option for file in patch.keys() - code for option in added_options(file, patch[file]))
        switched = replace(spec, pytest_args=(*spec.pytest_args, *added))
        return SuiteLoading(switched, lifted=False, patch=tuple(code.items()))

    def default_ci_devices(self, cases: Collection[Case]) -> tuple[str, ...]:
        return tuple(sorted({case.device for case in cases})) or ("cpu",)

    def merged_ci_devices(self, of_each_scan: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
        """Joins them: a suite's CI is whatever pytest collected, on any of the machines."""
        return tuple(dict.fromkeys(device for devices in of_each_scan for device in devices))

    def twin(self, case: Case, device: str) -> str:
        return case_id(case.op, device)

    def node_id(self, case: Case) -> str:
        return case.op

    def rewrite(
        self, files: Mapping[str, bytes], orders: Iterable[Order], routing: Routing, needed: Callable[[str, str], bool]
    ) -> Changes:
        sources = Sources(files)
        changes = rewrite(sources, edit.edits(sources, orders, routing), needed, optional=files)
        if config := routing.config:
            old = files.get(config, b"")
            options = ["--gradaudit", *(f"--gradaudit-except={name}" for name in routing.exempt)]
            changes[config] = Change(old, with_options(config, old, options), creates=config not in files)
        return changes

    def describe_held(self, held: Mapping[str, list[str]], cases: Sequence[str]) -> str:
        return summarize([case.rpartition("::")[2] for case in cases])

    def switch_obstacle(self, users: Users) -> str:
        return "" if users.mention_pytest() else _NEEDS_PYTEST


SUITE = _Suites()
