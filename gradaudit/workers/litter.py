"""Finds and removes the files that runs have made, by the traces that those leave."""

import filecmp
import os
import pickle
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gradaudit.workers.traces import IMPORTS, MADE, ORIGINALS, is_signed

JOURNAL = ".journal"
MOST_ENTRIES = 200_000  # of a checkout. In deeper folders than those, only the journals find litter
_SAVED = "litter.pickle"
_NOT_THE_PROJECTS = (".git", "node_modules")


class Stamp(NamedTuple):
    mode: int
    size: int
    modified: int


class Findings(NamedTuple):
    made: set[str]  # by the runs, and still there
    unsure: bool  # whether a file has appeared or changed that cannot be removed, and may be a cache


def _stamp(path: str) -> Stamp | None:
    with suppress(OSError):
        found = os.lstat(path)
        return Stamp(found.st_mode, found.st_size, found.st_mtime_ns)
    return None


def _listing(folder: str) -> list[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [entry.path for entry in entries]
    return []


class Litter:
    """Knows a checkout as it was before the first run. `scratch` holds the journals."""

    def __init__(self, root: Path | None, scratch: Path, out: Path | None, began: int) -> None:
        self._scratch, self._out = scratch.resolve(), out and out.resolve()
        self._root = root and root.resolve()
        self._before: dict[str, Stamp] = {}
        self._folders: dict[str, Stamp | None] = {}
        self._foreign: set[str] = set()
        folders = [str(self._root)] if root else []
        for folder in folders:
            stamp, paths = _stamp(folder), _listing(folder)
            if len(self._before) + len(paths) > MOST_ENTRIES or folder == str(self._scratch):
                continue
            if folder != folders[0] and any(path.endswith(("/pyvenv.cfg", "/conda-meta")) for path in paths):
                continue
            self._folders[folder] = stamp
            for path in paths:
                if stamp := _stamp(path):
                    self._before[path] = stamp
                    if stat.S_ISDIR(stamp.mode) and path.rpartition("/")[2] not in _NOT_THE_PROJECTS:
                        folders.append(path)
        signed = {path: stamp for path, stamp in self._before.items() if is_signed(stamp.mode)}
        could_be_ours = (scratch / IMPORTS).exists() and all(stamp.modified >= began for stamp in signed.values())
        self._signature_is_ours = not signed or could_be_ours
        self.made_by_loading = set(signed) if could_be_ours else set()
        (scratch / _SAVED).write_bytes(pickle.dumps(self))

    def find(self) -> Findings:
        made, touched = _read_journals(self._scratch, f"*{JOURNAL}")
        made = {path for path in made - touched if path not in self._before and _stamp(path)}
        made = {path for path in made if touched.isdisjoint(map(str, Path(path).parents))}  # a folder that was moved
        changed = [folder for folder, stamp in self._folders.items() if _stamp(folder) != stamp]
        foreign = set()
        for path, stamp in self._new_within([*changed, *made]):
            if self._signature_is_ours and is_signed(stamp.mode):
                made.add(path)
            elif path not in made and not self._is_output(path):
                foreign.add(path)
        unsure = bool(touched - made or foreign - self._foreign)
        self._foreign |= foreign
        return Findings(made, unsure)

    def remove(self) -> None:
        """Removes what was made. A folder stays if anything else is in it."""
        _remove(self.find().made)
        for journal in self._scratch.glob(f"*{JOURNAL}"):
            journal.unlink()

    def changed(self) -> list[Path]:
        """Lists the files that were there, and are not as they were. Our own output is left out."""
        files = (path for path, stamp in self._before.items() if stat.S_ISREG(stamp.mode) and _stamp(path) != stamp)
        streams = {os.path.realpath(f"/dev/fd/{number}") for number in (1, 2)}
        return [Path(path) for path in sorted(files) if not self._is_output(path) and path not in streams]

    def keep_originals(self) -> None:
        """Copies to the output folder what runs have overwritten in the checkout, and not put back."""
        if not (self._root and self._out):
            return
        for path in self.changed():
            copy = self._scratch / ORIGINALS / path.relative_to(path.anchor)
            if copy.is_file() and not (path.is_file() and filecmp.cmp(copy, path, shallow=False)):
                kept = self._out / ORIGINALS / path.relative_to(self._root)
                kept.parent.mkdir(parents=True, exist_ok=True)
                if not kept.exists():  # an earlier scan's is the older
                    shutil.copy(copy, kept)

    def _is_output(self, path: str) -> bool:
        return Path(path).parent == self._out

    def _new_within(self, folders: Iterable[str]) -> Iterator[tuple[str, Stamp]]:
        for folder in (folder for folder in folders if not Path(folder).is_symlink()):
            for path in _listing(folder):
                if path not in self._before and (stamp := _stamp(path)):
                    yield path, stamp
                    yield from self._new_within([path] if stat.S_ISDIR(stamp.mode) else [])


def _read_journals(scratch: Path, pattern: str) -> tuple[set[str], set[str]]:
    """Gives the paths that were made, and those that were there and were touched."""
    made, touched = set[str](), set[str]()
    for journal in scratch.glob(pattern):
        for record in journal.read_bytes().split(b"\0")[:-1]:
            if not (path := os.fsdecode(record[1:])).startswith(f"{scratch}/"):
                (made if record.startswith(MADE) else touched).add(path)
    return made, touched


def _remove(paths: Iterable[str]) -> None:
    for path in map(Path, sorted(paths, reverse=True)):
        with suppress(OSError):
            path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()


def remove_saved(scratch: Path) -> None:
    """Cleans up for a scan that has ended, however it did."""
    made, _ = _read_journals(scratch.resolve(), IMPORTS)
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        (litter := pickle.loads((scratch / _SAVED).read_bytes())).remove()
        made |= litter.made_by_loading
        litter.keep_originals()
    _remove(made)
