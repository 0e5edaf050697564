"""What an adapter tells about its target."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from gradaudit.results.model import Case, Hint, Kind, Marker, Outcome
from gradaudit.targets.project import Project


class State(NamedTuple):
    """What an ordinary run does with a case."""

    status: Literal["runs", "weakened", "held"]  # weakened: a time marker keeps it in fast mode
    xfail: bool = False
    ours: bool = False  # marked to run with gradaudit's checker


@dataclass(frozen=True)
class Inventory:
    kind: Kind
    torch: str
    root: str
    sources: dict[str, str]
    cases: list[Case]
    markers: list[Marker]
    unavailable: dict[str, str] = field(default_factory=dict)  # case -> why this scan cannot run it
    problems: tuple[str, ...] = ()
    hints: tuple[Hint, ...] = ()


class Ran(NamedTuple):
    outcome: Outcome
    message: str = ""


class Imported(NamedTuple):
    """What a run had to import."""

    libraries: list[str]  # modules, which CI pays for only once
    sources: dict[str, str]  # the project's own files, with their hashes


class Target(Protocol):
    project: Project

    def inventory(self, dtypes: tuple[str, ...]) -> Inventory:
        """Every case and marker. `dtypes` asks for the cases of low precisions as well."""

    def states(self) -> dict[str, State]: ...

    def warm(self) -> None:
        """Pay the first-use costs that belong to no case."""

    def run(self, case: Case, repeat: int) -> Ran:
        """Run 0 has CI's seed, and later runs other inputs. May raise whatever the case raises."""
