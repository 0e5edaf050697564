"""What all op databases share: tracing markers to their source, and finding the cases that they cover."""

import ast
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from gradaudit.common.errors import InputError
from gradaudit.common.records import Ending
from gradaudit.common.words import count, summarize
from gradaudit.ops.checks import CHECKS
from gradaudit.ops.grid import Grid
from gradaudit.ops.samples import Call
from gradaudit.source import reasons
from gradaudit.source.parsed import span
from gradaudit.source.reasons import About
from gradaudit.targets.database import edit
from gradaudit.targets.database.caller import Caller
from gradaudit.targets.database.markers import DatabaseMarker, Extent
from gradaudit.targets.database.origins import origins
from gradaudit.targets.imports import Overlay
from gradaudit.targets.interface import Meter, Target
from gradaudit.targets.project import Project
from gradaudit.targets.records import Case, Inventory, Lift, Marker, State, lift_of
from gradaudit.workers.hardware import torch_release


def new_case(op: str, check: str, device: str, dtype: str, mode: Literal["full", "fast"], suffix: str = "") -> Case:
    weight = CHECKS[check].weight * (3 if dtype.startswith("complex") else 1) / (10 if mode == "fast" else 1)
    name = f"{check}-{op}-{device}-{dtype}{suffix}"
    return Case(id=name, op=op, check=check, device=device, dtype=dtype, mode=mode, weight=weight)


class Database(Target, ABC):
    """A loaded list of ops. A subclass answers for one vocabulary of OpInfos."""

    kind: str
    arguments: Mapping[str, str]  # by axis, the argument of its DecorateInfo that names it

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
        self._lifts: dict[int, Lift | None] = {}
        self.markers = {name: [(m, self.about(m)) for m in self.find_markers(op)] for name, op in self.ops.items()}

    @abstractmethod
    def name(self, op: Any) -> str: ...

    @abstractmethod
    def identity(self, op: Any) -> object:
        """Gives a value that is the same for an op and for a copy of it that has the same cases."""

    @abstractmethod
    def is_op(self, value: object) -> bool: ...

    @abstractmethod
    def marker_objects(self, op: Any) -> Sequence[object]: ...

    @abstractmethod
    def find_markers(self, op: Any) -> Iterator[DatabaseMarker]: ...

    @abstractmethod
    def claims(self, op: Any) -> Sequence[str]:
        """Lists the plain checks that it should pass."""

    @abstractmethod
    def dtypes(self, op: Any, device: str, *, backward: bool) -> set[str]: ...

    @abstractmethod
    def function(self, op: Any) -> Callable[..., Any]:
        """Gives the op alone, without what its gradient tests wrap it in."""

    @abstractmethod
    def calls(self, op: Any, device: str, dtype: str, seed: int) -> Iterable[Call]:
        """Gives its samples, as its gradient tests call them."""

    @abstractmethod
    def cases(self, op: Any, dtypes: tuple[str, ...]) -> Iterator[Case]: ...

    @abstractmethod
    def covers(self, marker: DatabaseMarker, op: Any, case: Case) -> bool: ...

    @abstractmethod
    def warm(self) -> None: ...

    @abstractmethod
    def run(self, case: Case, repeat: int, meter: Meter) -> Ending: ...

    def benchmarks(self, op: Any) -> list[Grid]:
        return []

    def has_backward(self, op: Any) -> bool:
        return True

    @abstractmethod
    def caller(self, op: Any) -> Caller: ...

    def worth_listing(self, case: Case) -> bool:
        return True

    def locate(self, value: object) -> tuple[Path | None, ast.Call | None]:
        origin = origins.get(id(value))
        if origin is None or not origin.path.is_file():
            return None, None
        return origin.path, origin.call(self.project.source(origin.path))

    def reason(self, marker: DatabaseMarker) -> str:
        comments = self.project.source(marker.path).comments(marker.node) if marker.path and marker.node else ""
        return reasons.join(marker.text, comments)

    def about(self, marker: DatabaseMarker) -> About:
        about = reasons.classify(self.reason(marker), named_slow=marker.named_slow)
        return About.OTHER if marker.action in ("xfail", "gradaudit") else about

    def lift(self, marker: DatabaseMarker, about: About) -> Lift | None:
        """Gives the level whose cases decide the marker, if any does."""
        if marker.key not in self._lifts:
            unclear = marker.action == "skip" and not marker.named_slow and reasons.may_be_time(self.reason(marker))
            is_decided = about is About.TIME or marker.action == "fast_mode" or unclear
            self._lifts[marker.key] = lift_of(about, pin=marker.action == "fast_mode") if is_decided else None
        return self._lifts[marker.key]

    def is_lifted(self, marker: DatabaseMarker, about: About, level: Lift) -> bool:
        """A pin is decided without the cases under an unclear skip, so the skip is decided without the pin."""
        own = self.lift(marker, about)
        if own is Lift.SKIPS:
            return level is Lift.SKIPS
        return own is not None and level >= min(own, Lift.SKIPS)

    def on(self, case: Case) -> list[tuple[DatabaseMarker, About]]:
        return [(m, about) for m, about in self.markers[case.op] if self.covers(m, self.ops[case.op], case)]

    def states(self) -> dict[str, State]:
        return {case.id: _state(self.on(case)) for op in self.ops.values() for case in self.cases(op, ())}

    def inventory(self, dtypes: tuple[str, ...]) -> Inventory:
        # By place in source, which many ops may share: the marker, its ops and its cases.
        places: dict[int, DatabaseMarker] = {}
        on_ops: dict[int, dict[str, None]] = defaultdict(dict)
        on_cases: dict[int, dict[str, Case]] = defaultdict(dict)
        cases: list[Case] = []
        for name, op in self.ops.items():
            for marker, _ in self.markers[name]:
                places.setdefault(marker.key, marker)
                on_ops[marker.key][name] = None
            for case in filter(self.worth_listing, self.cases(op, ())):
                on = self.on(case)
                for marker, about in on:
                    # A case that stays skipped for good is nothing that a patch could enable.
                    level = self.lift(marker, about)
                    staying = (m for m, a in on if level and m.action == "skip" and not self.is_lifted(m, a, level))
                    if not any(map(self._extent.is_certain, staying)):
                        on_cases[marker.key][case.id] = case
            cases += filter(self.worth_listing, self.cases(op, dtypes))
        records = [
            self._record(marker, list(on_ops[key]), on_cases[key].values())
            for key, marker in places.items()
            if marker.path and marker.action != "gradaudit" and (on_cases[key] or self.about(marker) is not About.OTHER)
        ]
        return Inventory(
            kind=self.kind,
            torch=torch_release(),
            root=str(self.project.root),
            sources=self.project.hashes(self._extent.files | self.project.extensions()),
            cases=cases,
            markers=sorted(records, key=lambda record: record.key),
            looked_at=f"Looked at {count(len(self.ops), 'op')}.",
        )

    @cached_property
    def _extent(self) -> Extent:
        declared = (value for op in self.ops.values() for value in (op, *self.marker_objects(op)))
        return Extent(self.project, declared, self.is_op)

    @cached_property
    def _outsiders(self) -> dict[object, str]:
        """Finds, by marker, an op that was made while the target loaded but is not in it."""
        inside = {self.identity(op) for op in self.ops.values()}
        others = [o.value for o in origins.values() if self.is_op(o.value) and self.identity(o.value) not in inside]
        return {marker.key: self.name(op) for op in others for marker in self.find_markers(op)}

    def _record(self, marker: DatabaseMarker, ops: list[str], cases: Collection[Case]) -> Marker:
        about = self.about(marker)
        lift = self.lift(marker, about)
        assert marker.path and marker.action != "gradaudit"
        source = self.project.source(marker.path)
        axes: tuple[str, ...] = ()
        if lift and isinstance(marker.node, ast.Call):
            axes = edit.axes(source, marker.node, self.arguments)
        origin = origins.get(id(marker.value))
        place = (
            span(marker.node) if marker.node else (origin.line, 0, 0, origin.instruction) if origin else (1, 0, 0, 0)
        )
        return Marker(
            file=self.project.name(marker.path),
            line=place[0],
            span=place,
            action=marker.action,
            subject=summarize(ops),
            reason=self.reason(marker) or ("slowTest" if marker.named_slow else ""),
            about=about,
            covers={case.id: tuple(getattr(case, axis) for axis in axes) for case in cases},
            axes=axes,
            obstacle=self._obstacle(marker) if lift and cases else "",
            review=lift is not None and about is not About.TIME,
        )

    def _obstacle(self, marker: DatabaseMarker) -> str:
        if marker.obstacle:
            return marker.obstacle
        if not marker.path or not marker.node:
            return "cannot be told from the other calls on its line"
        if other := self._outsiders.get(marker.key):
            return f"also covers {other}, which the target leaves out"
        return self._extent.obstacle(marker.path, marker.node)


def _state(on: list[tuple[DatabaseMarker, About]]) -> State:
    actions = {marker.action for marker, _ in on}
    return State(
        "skip" in actions, pinned="fast_mode" in actions, xfail="xfail" in actions, ours="gradaudit" in actions
    )
