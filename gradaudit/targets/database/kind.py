"""Op databases, as the command's own process sees them."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NoReturn

from gradaudit.common.errors import InputError
from gradaudit.common.words import summarize
from gradaudit.ops.dtypes import DEVICES
from gradaudit.source.patch import Change, Changes
from gradaudit.source.rewrite import Sources, rewrite
from gradaudit.source.users import Users
from gradaudit.targets.database import edit
from gradaudit.targets.database.aliases import ALIASES
from gradaudit.targets.imports import enter_project
from gradaudit.targets.interface import Kind, Order, Reporting, Routing
from gradaudit.targets.records import Case, TargetSpec
from gradaudit.targets.selection import Selection

if TYPE_CHECKING:
    from gradaudit.targets.database.base import Database

_FORM = re.compile(r"(.+\.py|[\w.]+):(\w+)")
_MAKES_TESTS = re.compile(rb"(?m)^\s*test\w* *=[^=]*\bmake_tests\(")


@dataclass(frozen=True)
class DatabaseLoading:
    """Loads a database. Its markers stay in force, and are lifted as each case runs."""

    spec: TargetSpec
    fast_job: bool = False  # load torch's OpInfos as its ordinary CI does, not as its slow-gradcheck job
    patch: tuple[tuple[str, Change], ...] = ()

    def load(self, serve: Callable[["Database"], NoReturn]) -> NoReturn:
        from gradaudit.targets.database.load import load_database

        overlay = enter_project(self.spec.cwd, dict(self.patch))
        serve(load_database(self.spec.name, overlay, fast_job=self.fast_job))


class _OurOpInfos(Kind):
    name = "opinfo"
    reporting = Reporting(
        scope="The verdicts are for a CI that runs on {devices}.",
        times_in_terminal=True,
        empty_passes=False,  # samples include empty and constant ones on purpose
    )
    reuses_workers = True
    has_switch_patch = True
    has_ops = True
    arguments = edit.OUR_ARGUMENTS

    def accepts(self, spec: TargetSpec) -> bool:
        return spec.name in ALIASES or bool(_FORM.fullmatch(spec.name))

    def path(self, spec: TargetSpec) -> str | None:
        where = spec.name.rpartition(":")[0]
        return where if where.endswith(".py") else None

    def validate(self, spec: TargetSpec) -> None:
        if spec.pytest_args:
            raise InputError("Arguments after -- are for pytest, and this target is an op database.")

    def validate_filters(self, selection: Selection) -> None:
        """Accepts them all."""

    def filters_for(self, case: Case) -> list[str]:
        return ["--ops", case.op, "--check", case.check]

    def identity(self, spec: TargetSpec) -> tuple[str, ...] | None:
        """Names the module and the list, however their path was spelt: two lists may give one name to two ops."""
        found = re.search(r"(\w+?)(?:\.py)?:(\w+)$", spec.name)
        return found.groups() if found else None

    def loading(self, spec: TargetSpec, case: Case | None = None) -> DatabaseLoading:
        return DatabaseLoading(spec)

    def ordinary_loading(self, spec: TargetSpec, patch: Changes) -> DatabaseLoading:
        return DatabaseLoading(spec, patch=tuple(patch.items()))

    def default_ci_devices(self, cases: Collection[Case]) -> tuple[str, ...]:
        return DEVICES

    def merged_ci_devices(self, of_each_scan: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
        return of_each_scan[0]

    def rewrite(
        self, files: Mapping[str, bytes], orders: Iterable[Order], routing: Routing, needed: Callable[[str, str], bool]
    ) -> Changes:
        sources = Sources(files)
        return rewrite(sources, edit.edits(sources, orders, self.arguments), needed, self._optional(files))

    def describe_held(self, held: Mapping[str, list[str]], cases: Sequence[str]) -> str:
        return " and ".join(f"{axis} {summarize(values, most=3)}" for axis, values in held.items())

    def as_tests(self, spec: TargetSpec, users: Users) -> TargetSpec | None:
        files = [str(path) for path in users.files if _MAKES_TESTS.search(path.read_bytes())]
        return TargetSpec(files[0], spec.cwd, more=tuple(files[1:])) if files else None

    def _optional(self, files: Iterable[str]) -> Iterable[str]:
        return files


class _TorchOpInfos(_OurOpInfos):
    name = "torch"
    reporting = replace(
        _OurOpInfos.reporting,
        after_failures="PyTorch's test files hold more skips than its wheel, so upstream may already know.",
        switch_job=(
            "To switch them, run PyTorch's slow-gradcheck job with --gradaudit. This shows it on the installed torch:",
            "pytest --pyargs gradaudit.targets.database.torch_job --gradaudit -k {ops}",
        ),
    )
    has_switch_patch = False
    arguments = edit.TORCH_ARGUMENTS

    def loading(self, spec: TargetSpec, case: Case | None = None) -> DatabaseLoading:
        return DatabaseLoading(spec, fast_job=case is not None and case.mode == "fast")

    def as_tests(self, spec: TargetSpec, users: Users) -> None:
        """Gives none: `make_tests` takes only our OpInfos."""

    def _optional(self, files: Iterable[str]) -> Iterable[str]:
        return ()  # torch's own modules are loaded in any case


OUR_OPINFOS, TORCH_OPINFOS = _OurOpInfos(), _TorchOpInfos()
