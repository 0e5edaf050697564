"""What every kind of target answers: as a `Kind` in the command's own process, and as a `Target` in a worker."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from gradaudit.common.records import Ending
from gradaudit.source.patch import Changes
from gradaudit.source.users import Users
from gradaudit.targets.project import Project
from gradaudit.targets.records import Case, CiJob, Inventory, Marker, Rehearsed, State, TargetSpec, Watched
from gradaudit.targets.selection import Selection
from gradaudit.workers.serving import Loading


class Meter(Protocol):
    """Times a run. It stands still during work that CI pays for with or without the case."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def charge(self, seconds: float) -> None:
        """Adds time that the case costs, though the meter did not run."""


class Target(Protocol):
    """A loaded target."""

    project: Project

    def inventory(self, dtypes: tuple[str, ...]) -> Inventory:
        """Lists every case and marker. `dtypes` asks for the cases of low precisions as well."""

    def states(self) -> dict[str, State]:
        """Tells what an ordinary run does with each case."""

    def warm(self) -> None:
        """Pays the first-use costs that belong to no case."""

    def run(self, case: Case, repeat: int, meter: Meter) -> Ending:
        """Runs a case with markers lifted as it says, and may raise what it raises. Only run 0 has CI's seed."""

    def watch(self, test: Watched, following: str | None, *, audits: bool) -> Watched:
        """Runs one of its inventory's tests, and tells what it saw. Unless it `audits`, torch's checker runs alone."""
        return test

    def schedule(self) -> list[list[str]]:
        """Lists the cases of an ordinary run in order, by file. Cases that share no state need not be listed."""
        return []

    def rehearse(self, cases: Sequence[str], watched: Collection[str] | None, goes_on: bool) -> Rehearsed:
        """Runs a group of the schedule, or part of one, as an ordinary run does. `goes_on` says if another follows.

        Unless `watched` is None, it also compares the state of the process: around the group, and around those cases.
        """
        return Rehearsed({})

    def settings(self) -> dict[str, str]:
        """Describes the settings of the process, as loading has left them."""
        return {}

    def jobs(self) -> dict[str, CiJob]:
        """Tells which cases each of the project's CI commands selects."""
        return {}


EditAction = Literal["remove", "narrow", "switch"]


class Order(NamedTuple):
    """What a patch is to do with one marker."""

    marker: Marker
    action: EditAction
    held: Mapping[str, list[str]]  # for "narrow": by axis, the values that it still names


class Routing(NamedTuple):
    """Which tests a patch sends to our checker, beside those of its markers."""

    config: str = ""  # the file in which it switches the whole suite, if it does
    exempt: tuple[str, ...] = ()  # the tests that the switch then leaves out
    marked: tuple[tuple[str, int], ...] = ()  # or else the functions that get our mark, by file and line


@dataclass(frozen=True, kw_only=True)
class Reporting:
    """What reports say and show about a kind of target. An empty sentence is left out."""

    scope: str  # what the verdicts cover, on the {devices}
    after_failures: str = ""
    still_fast: str = ""  # that a {count} of the freed cases ask for fast mode
    switch_job: tuple[str, str] | None = None  # a sentence and a command for some {ops}, where no patch can switch
    times_in_terminal: bool  # beside the verdicts
    empty_passes: bool  # whether a pass with no check, or on a Jacobian of zeros, is worth a mention


class Kind(ABC):
    """A kind of target. It imports no torch."""

    name: str  # in results.json
    reporting: Reporting
    reuses_workers: bool  # whether a worker that cannot be forked may go on to another case
    has_switch_patch: bool
    routes_tests: bool = False  # whether a pin can stay, and its tests be sent to our checker
    has_ops: bool  # which can be called on other arguments, as `fuzz` and `bench` do

    @abstractmethod
    def accepts(self, spec: TargetSpec) -> bool:
        """Whether the target's name has this kind's form."""

    @abstractmethod
    def path(self, spec: TargetSpec) -> str | None:
        """Gives the file or folder that the target's name holds, if any."""

    @abstractmethod
    def validate(self, spec: TargetSpec) -> None:
        """Refuses what can be refused before torch is imported."""

    @abstractmethod
    def validate_filters(self, selection: Selection) -> None:
        """Refuses filters that mean nothing for this kind."""

    @abstractmethod
    def filters_for(self, case: Case) -> list[str]:
        """Gives the options that choose this case."""

    def identity(self, spec: TargetSpec) -> object | None:
        """Gives what must be equal for two scans of the same sources to merge, if anything."""
        return None

    @abstractmethod
    def loading(self, spec: TargetSpec, case: Case | None = None) -> Loading[Target]:
        """Says how to load the target in order to run this case or, with none, to list its cases."""

    @abstractmethod
    def ordinary_loading(self, spec: TargetSpec, patch: Changes) -> Loading[Target]:
        """Says how to load the target with its markers in force, as this patch leaves them."""

    @abstractmethod
    def default_ci_devices(self, cases: Collection[Case]) -> tuple[str, ...]: ...

    @abstractmethod
    def merged_ci_devices(self, of_each_scan: Sequence[tuple[str, ...]]) -> tuple[str, ...]: ...

    def twin(self, case: Case, device: str) -> str | None:
        """Gives the id that the case has on a device which the inventory left out, if it would run there."""
        return None

    def node_id(self, case: Case) -> str | None:
        """Gives the pytest node id by which CI logs name the case, if it has one of its own."""
        return None

    @abstractmethod
    def rewrite(
        self, files: Mapping[str, bytes], orders: Iterable[Order], routing: Routing, needed: Callable[[str, str], bool]
    ) -> Changes:
        """Carries out the orders. `needed` says whether a file must keep an import."""

    @abstractmethod
    def describe_held(self, held: Mapping[str, list[str]], cases: Sequence[str]) -> str:
        """Says what a narrowed marker stays on, given the values that it names and the cases that those hold."""

    def as_tests(self, spec: TargetSpec, users: Users) -> TargetSpec | None:
        """Names the suite through which the project's CI runs these cases, if the target is not one itself."""
        return None

    def switch_obstacle(self, users: Users) -> str:
        """Says why this project can have no `switch.patch`, if it cannot."""
        return ""
