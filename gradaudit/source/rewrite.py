"""From edits to the new bytes of each file."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from gradaudit.source.imports import without_stale_imports
from gradaudit.source.parsed import Edit, Source, module_name
from gradaudit.source.patch import Change


class Sources(dict[str, Source]):
    """Files by name, each parsed when it is first asked for."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = files

    def __missing__(self, file: str) -> Source:
        return self.setdefault(file, Source(self.files[file]))


def rewrite(
    sources: Sources, edits: Mapping[str, list[Edit]], needed: Callable[[str, str], bool], optional: Iterable[str]
) -> dict[str, Change]:
    """Makes the edits, and drops the imports that they leave unused. Raises SyntaxError if a file no longer parses.

    `needed` says whether a file must keep an import. The `optional` files may be loaded only through such an import.
    """
    by_module = defaultdict(list)
    for file in (file for file in optional if file.endswith(".py")):
        by_module[module_name(file)].append(file)

    def modules(name: str) -> list[Source]:
        return [sources[file] for file in by_module[name]]

    changes = {}
    for file, file_edits in edits.items():
        before = sources[file]
        after = Source(before.edited(file_edits))
        changes[file] = Change(before.data, without_stale_imports(before, after, partial(needed, file), modules))
    return changes
