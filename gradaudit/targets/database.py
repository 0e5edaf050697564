"""What all op databases share: tracing markers to their source, and finding the cases that they cover."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from gradaudit.markers import database as syntax
from gradaudit.markers import reasons
from gradaudit.markers.source import span
from gradaudit.names import InputError, summarize
from gradaudit.opcheck import Call
from gradaudit.results.model import About, Case, Kind, Marker
from gradaudit.targets.holds import Hold, Spread
from gradaudit.targets.imports import Overlay
from gradaudit.targets.inventory import Inventory, Ran, State
from gradaudit.targets.origins import origins
from gradaudit.targets.project import Project
from gradaudit.targets.timing import torch_release

# Second order costs most, and complex numbers multiply the cost of any check.
_WEIGHTS = {"gradgrad": 8, "inplace_gradgrad": 7, "fwgrad_bwgrad": 6, "grad": 2, "inplace_grad": 1.9}


@dataclass
class _Site:
    """One place in source, which many ops may share."""

    hold: Hold
    ops: dict[str, None] = field(default_factory=dict)
    cases: dict[str, Case] = field(default_factory=dict)


def new_case(op: str, check: str, device: str, dtype: str, mode: Literal["full", "fast"], suffix: str = "") -> Case:
    weight = _WEIGHTS.get(check, 1.5) * (3 if dtype.startswith("complex") else 1) / (10 if mode == "fast" else 1)
    name = f"{check}-{op}-{device}-{dtype}{suffix}"
    return Case(id=name, op=op, check=check, device=device, dtype=dtype, mode=mode, weight=weight)


class Database(ABC):
    kind: Kind

    def __init__(self, ops: Sequence[Any], home: Path, overlay: Overlay) -> None:
        self.ops: dict[str, Any] = {}
        for op in ops:
            if self.ops.setdefault(self.name(op), op) is not op:
                raise InputError(f"Two ops are named {self.name(op)}. Give each a name of its own.")
        # A list that only picks from another database is patched where that one lives.
        made_in = [origins[id(op)].path.parent for op in ops if id(op) in origins]
        self.project = Project(home, Path.cwd(), overlay)
        if made_in and not any(map(self.project.owns, set(made_in))):
            self.project = Project(made_in[0], Path.cwd(), overlay)
        self.holds = {name: [(h, self.about(h)) for h in self.find_holds(op)] for name, op in self.ops.items()}

    @abstractmethod
    def name(self, op: Any) -> str: ...

    @abstractmethod
    def identity(self, op: Any) -> object:
        """The same for an op and for a copy of it that has the same cases."""

    @abstractmethod
    def is_op(self, value: object) -> bool: ...

    @abstractmethod
    def marker_objects(self, op: Any) -> Sequence[object]: ...

    @abstractmethod
    def find_holds(self, op: Any) -> Iterator[Hold]: ...

    @abstractmethod
    def claims(self, op: Any) -> Sequence[str]:
        """The plain checks that it should pass."""

    @abstractmethod
    def dtypes(self, op: Any, device: str, *, backward: bool) -> set[str]: ...

    @abstractmethod
    def function(self, op: Any) -> Callable[..., Any]:
        """The op alone, without what its gradient tests wrap it in."""

    @abstractmethod
    def calls(self, op: Any, device: str, dtype: str, seed: int) -> Iterable[Call]:
        """Its samples, as its gradient tests call them."""

    @abstractmethod
    def cases(self, op: Any, dtypes: tuple[str, ...]) -> Iterator[Case]: ...

    @abstractmethod
    def covers(self, hold: Hold, op: Any, case: Case) -> bool: ...

    @abstractmethod
    def warm(self) -> None: ...

    @abstractmethod
    def run(self, case: Case, repeat: int) -> Ran: ...

    def worth_listing(self, case: Case) -> bool:
        return True

    def locate(self, value: object) -> tuple[Path | None, ast.Call | None]:
        origin = origins.get(id(value))
        if origin is None or not origin.path.is_file():
            return None, None
        return origin.path, origin.call(self.project.source(origin.path))

    def reason(self, hold: Hold) -> str:
        comments = self.project.source(hold.path).comments(hold.node) if hold.path and hold.node else ""
        return reasons.join(hold.text, comments)

    def about(self, hold: Hold) -> About:
        about = reasons.classify(self.reason(hold), named_slow=hold.named_slow)
        return About.OTHER if hold.action == "xfail" else about

    def on(self, case: Case) -> list[tuple[Hold, About]]:
        return [(h, about) for h, about in self.holds[case.op] if self.covers(h, self.ops[case.op], case)]

    def states(self) -> dict[str, State]:
        return {case.id: _state(self.on(case)) for op in self.ops.values() for case in self.cases(op, ())}

    def inventory(self, dtypes: tuple[str, ...]) -> Inventory:
        sites: dict[object, _Site] = {}
        cases: list[Case] = []
        for name, op in self.ops.items():
            for hold, _ in self.holds[name]:
                sites.setdefault(hold.key, _Site(hold)).ops[name] = None
            for case in filter(self.worth_listing, self.cases(op, ())):
                on = self.on(case)
                # A case that is skipped for good, for another reason, is nothing that a patch could enable.
                others = (hold for hold, about in on if hold.action == "skip" and about is not About.TIME)
                barred = any(about is About.TIME for _, about in on) and any(map(self._spread.is_certain, others))
                for hold, about in on:
                    if not (barred and about is About.TIME):
                        sites[hold.key].cases[case.id] = case
            cases += filter(self.worth_listing, self.cases(op, dtypes))
        markers = [
            self._marker(site)
            for site in sites.values()
            if site.hold.path and (site.cases or self.about(site.hold) is not About.OTHER)
        ]
        markers.sort(key=lambda marker: marker.key)
        root = str(self.project.root)
        return Inventory(self.kind, torch_release(), root, self.project.hashes(self._spread.files), cases, markers)

    @cached_property
    def _spread(self) -> Spread:
        declared = (value for op in self.ops.values() for value in (op, *self.marker_objects(op)))
        return Spread(self.project, declared, self.is_op)

    @cached_property
    def _outsiders(self) -> dict[object, str]:
        """By marker, an op that was made while the target loaded but is not in it."""
        inside = {self.identity(op) for op in self.ops.values()}
        others = [o.value for o in origins.values() if self.is_op(o.value) and self.identity(o.value) not in inside]
        return {hold.key: self.name(op) for op in others for hold in self.find_holds(op)}

    def _marker(self, site: _Site) -> Marker:
        hold, about = site.hold, self.about(site.hold)
        assert hold.path
        source = self.project.source(hold.path)
        axes: tuple[str, ...] = ()
        if about is About.TIME and isinstance(hold.node, ast.Call):
            axes = syntax.axes(source, hold.node, self.kind)
        origin = origins.get(id(hold.value))
        place = span(hold.node) if hold.node else (origin.line, 0, 0, origin.instruction) if origin else (1, 0, 0, 0)
        return Marker(
            file=self.project.name(hold.path),
            line=place[0],
            span=place,
            action=hold.action,
            subject=summarize(list(site.ops)),
            reason=self.reason(hold) or ("slowTest" if hold.named_slow else ""),
            about=about,
            covers={case.id: tuple(getattr(case, axis) for axis in axes) for case in site.cases.values()},
            axes=axes,
            obstacle=self._obstacle(hold) if about is About.TIME and site.cases else "",
        )

    def _obstacle(self, hold: Hold) -> str:
        if hold.obstacle:
            return hold.obstacle
        if not hold.path or not hold.node:
            return "cannot be told from the other calls on its line"
        if other := self._outsiders.get(hold.key):
            return f"also covers {other}, which the target leaves out"
        return self._spread.obstacle(hold.path, hold.node)


def _state(on: list[tuple[Hold, About]]) -> State:
    xfail = any(hold.action == "xfail" for hold, _ in on)
    if any(hold.action == "skip" for hold, _ in on):
        return State("held", xfail)
    weakened = any(hold.action == "fast_mode" and about is About.TIME for hold, about in on)
    return State("weakened" if weakened else "runs", xfail)
