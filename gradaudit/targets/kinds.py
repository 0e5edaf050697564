"""The kinds of target, and which of them a name stands for."""

from pathlib import Path

from msgspec.structs import replace

from gradaudit.common.errors import InputError, correction
from gradaudit.targets.database.aliases import ALIASES
from gradaudit.targets.database.kind import OUR_OPINFOS, TORCH_OPINFOS
from gradaudit.targets.interface import Kind
from gradaudit.targets.records import TargetSpec
from gradaudit.targets.suite.kind import SUITE

# A name goes to the first that accepts it. Once loaded, a target gives its own kind in its inventory.
KINDS: dict[str, Kind] = {kind.name: kind for kind in (OUR_OPINFOS, TORCH_OPINFOS, SUITE)}


def kind_of(spec: TargetSpec) -> Kind:
    """Finds the kind that can load the target, and refuses a target that none can."""
    kinds = [_kind_of_name(replace(spec, name=name, more=())) for name in (spec.name, *spec.more)]
    if spec.more and any(kind.has_ops for kind in kinds):
        raise InputError("Several targets must all be paths of a pytest suite. Scan an op database by itself.")
    return kinds[0]


def _kind_of_name(spec: TargetSpec) -> Kind:
    if "::" in spec.name:
        raise InputError(f"Give the file as the target, and choose tests with --ops '{spec.name}*'.")
    kind = next(kind for kind in KINDS.values() if kind.accepts(spec))
    path = kind.path(spec)
    if path is not None and not Path(spec.cwd, path).exists():
        raise InputError(
            f"Unknown target {spec.name!r}.{correction(spec.name, ALIASES)} There is no {path}. "
            "Give torch, module:name, file.py:name or a pytest suite's path."
        )
    kind.validate(spec)
    return kind


def require_database(spec: TargetSpec) -> None:
    """Refuses any target but a list of ops."""
    if not kind_of(spec).has_ops:
        raise InputError(f"{spec.name} is a path, and this command needs ops. Give torch, module:name or file.py:name.")
