"""Markers as op databases write them: a `DecorateInfo(...)` call, inline or under a shared name."""

import ast
from collections.abc import Iterator, Mapping

from gradaudit.markers.removal import append_arguments, members, removable
from gradaudit.markers.source import Edit, Node, Source, dotted, elements, keyword, module_name
from gradaudit.results.model import Kind

# The argument that names each axis, in our DecorateInfo and in torch's.
_ARGUMENTS: dict[Kind, dict[str, str]] = {
    "opinfo": {"check": "checks", "device": "devices", "dtype": "dtypes"},
    "torch": {"device": "device_type", "dtype": "dtypes"},
}


def axes(source: Source, call: ast.Call, kind: Kind) -> tuple[str, ...]:
    """The axes whose argument can be set: absent or written out, not computed."""

    def settable(axis: str, name: str) -> bool:
        if axis == "dtype" and "torch" not in source.imports:
            return False
        given = keyword(call, name)
        if given is None:
            return True
        return all(isinstance(v, ast.Constant) or dotted(v).startswith("torch.") for v in elements(given.value))

    if keyword(call, None) or not members(call):  # **options may hold any of them
        return ()
    return tuple(axis for axis, name in _ARGUMENTS[kind].items() if settable(axis, name))


def narrow(source: Source, call: ast.Call, kind: Kind, held: Mapping[str, list[str]]) -> Iterator[Edit]:
    added = []
    for axis, values in held.items():
        name = _ARGUMENTS[kind][axis]
        items = [f"torch.{value}" if axis == "dtype" else f'"{value}"' for value in values]
        code = items[0] if name == "device_type" else f"[{', '.join(items)}]"
        if given := keyword(call, name):
            yield Edit(source.start(given.value), source.end(given.value), code)
        else:
            added.append(f"{name}={code}")
    if added:
        yield append_arguments(source, call, added)


def shared_name(source: Source, node: Node) -> str | None:
    """`NAME` for the value in `NAME = DecorateInfo(...)`."""
    parent = source.parents[node]
    if isinstance(parent, ast.Assign) and len(parent.targets) == 1:
        target = parent.targets[0]
    elif isinstance(parent, ast.AnnAssign):
        target = parent.target
    else:
        return None
    return target.id if isinstance(target, ast.Name) else None


def occurrences(sources: Mapping[str, Source], file: str, node: Node) -> dict[str, list[Node]] | None:
    """By file, everything that goes with a marker. None if a use of it cannot simply be taken out."""
    home = sources[file]
    name = shared_name(home, node)
    if name is None:
        return {file: [node]} if removable(home, node) else None
    definition = home.parents[node]
    assert isinstance(definition, ast.stmt)
    found: dict[str, list[Node]] = {file: [definition]}
    module = module_name(file)
    for path, source in sources.items():
        if name not in source.text:
            continue
        uses: list[Node] = []
        if source is home:
            uses += [use for use in home.uses.get(name, ()) if home.parents[use] is not definition]
        for other in source.parents:
            if isinstance(other, ast.Attribute) and other.attr == name:
                if dotted(other.value).rpartition(".")[2] == module:
                    uses.append(other)
            elif isinstance(other, ast.ImportFrom) and (other.module or module).rpartition(".")[2] == module:
                for alias in other.names:
                    if alias.name in (name, "*"):
                        uses += [alias] if alias.name == name else []
                        uses += source.uses.get(alias.asname or name, [])
        if not all(removable(source, use) for use in uses):
            return None
        if uses:
            found.setdefault(path, []).extend(uses)
    return found
