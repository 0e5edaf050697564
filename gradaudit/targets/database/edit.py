"""Edits markers as op databases write them: a `DecorateInfo(...)` call, inline or under a shared name."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from gradaudit.source.parsed import Edit, Function, Node, Source, dotted, elements, keyword, last_name, module_name
from gradaudit.source.removal import append_arguments, members, removable, remove
from gradaudit.source.rewrite import Sources
from gradaudit.targets.interface import Order

# The argument that names each axis, in our DecorateInfo and in torch's.
OUR_ARGUMENTS = {"check": "checks", "device": "devices", "dtype": "dtypes"}
TORCH_ARGUMENTS = {"device": "device_type", "dtype": "dtypes"}


def edits(sources: Sources, orders: Iterable[Order], arguments: Mapping[str, str]) -> dict[str, list[Edit]]:
    found: dict[str, list[Edit]] = defaultdict(list)
    gone: dict[str, list[Node]] = defaultdict(list)
    for marker, action, held in orders:
        source = sources[marker.file]
        node = source.by_span[marker.span]
        if action == "narrow":
            assert isinstance(node, ast.Call)
            found[marker.file] += _narrow(source, node, arguments, held)
            continue
        if action == "switch":
            found[marker.file].append(_switch(source, node))
            continue
        name = shared_name(source, node)
        users = [file for file, data in sources.files.items() if file.endswith(".py") and may_matter(name, data)]
        going = occurrences({file: sources[file] for file in (marker.file, *users)}, marker.file, node)
        for file, nodes in (going or {}).items():
            gone[file] += nodes
    for file, nodes in gone.items():
        found[file] += remove(sources[file], nodes)
    return found


def may_matter(name: str | None, data: bytes) -> bool:
    """Whether a file may use the marker of this name, or define a helper that takes markers in `*args`."""
    return bool((name and name.encode() in data) or re.search(rb"\*\w*(?:mark|decor|skip|rest|args)\w*[,:)]", data))


def _switch(source: Source, call: Node) -> Edit:
    given = keyword(call, "action") if isinstance(call, ast.Call) else None
    action = given.value if given else next(iter(getattr(call, "args", ())), None)
    if not isinstance(action, ast.Constant):
        raise SyntaxError("The action is not written out.")
    return Edit(source.start(action), source.end(action), source.code(action).replace(str(action.value), "gradaudit"))


def axes(source: Source, call: ast.Call, arguments: Mapping[str, str]) -> tuple[str, ...]:
    """Lists the axes whose argument can be set: absent or written out, not computed."""

    def settable(axis: str, name: str) -> bool:
        if axis == "dtype" and "torch" not in source.imports:
            return False
        given = keyword(call, name)
        if given is None:
            return True
        return all(isinstance(v, ast.Constant) or dotted(v).startswith("torch.") for v in elements(given.value))

    if keyword(call, None) or not members(call):  # **options may hold any of them
        return ()
    return tuple(axis for axis, name in arguments.items() if settable(axis, name))


def _narrow(
    source: Source, call: ast.Call, arguments: Mapping[str, str], held: Mapping[str, list[str]]
) -> Iterator[Edit]:
    added = []
    for axis, values in held.items():
        name = arguments[axis]
        items = [f"torch.{value}" if axis == "dtype" else f'"{value}"' for value in values]
        code = items[0] if name == "device_type" else f"[{', '.join(items)}]"
        if given := keyword(call, name):
            yield Edit(source.start(given.value), source.end(given.value), code)
        else:
            added.append(f"{name}={code}")
    if added:
        yield append_arguments(source, call, added)


def shared_name(source: Source, node: Node) -> str | None:
    """Gives `NAME` for the value in `NAME = DecorateInfo(...)`."""
    parent = source.parents[node]
    if isinstance(parent, ast.Assign) and len(parent.targets) == 1:
        target = parent.targets[0]
    elif isinstance(parent, ast.AnnAssign):
        target = parent.target
    else:
        return None
    return target.id if isinstance(target, ast.Name) else None


def occurrences(sources: Mapping[str, Source], file: str, node: Node) -> dict[str, list[Node]] | None:
    """Finds, by file, everything that goes with a marker. None if a use of it cannot simply be taken out."""
    home = sources[file]
    name = shared_name(home, node)
    if name is None:
        return {file: [node]} if _can_go(sources, home, node) else None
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
                if last_name(other.value) == module:
                    uses.append(other)
            elif isinstance(other, ast.ImportFrom) and (other.module or module).rpartition(".")[2] == module:
                for alias in other.names:
                    if alias.name in (name, "*"):
                        uses += [alias] if alias.name == name else []
                        uses += source.uses.get(alias.asname or name, [])
        if not all(_can_go(sources, source, use) for use in uses):
            return None
        if uses:
            found.setdefault(path, []).extend(uses)
    return found


def _can_go(sources: Mapping[str, Source], source: Source, node: Node) -> bool:
    """Whether it stands in a list, or among the `*args` of a helper that the project defines."""
    call = source.parents[node]
    if not isinstance(call, ast.Call) or not isinstance(node, ast.expr) or node not in call.args:
        return removable(source, node)
    before = call.args[: call.args.index(node)]
    definitions = (found for each in sources.values() for found in each.tree.body if isinstance(found, Function))
    helpers = [found.args for found in definitions if found.name == last_name(call)]
    is_counted = bool(helpers) and not any(isinstance(argument, ast.Starred) for argument in before)
    return is_counted and all(args.vararg and len(before) >= len(args.posonlyargs + args.args) for args in helpers)
