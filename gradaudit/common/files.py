"""Hashes files, and writes them whole or not at all."""

import hashlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from gradaudit.common.errors import InputError

DRAFT = ".gradaudit"  # ends the name of a file that is still being written


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def site_packages(path: Path) -> Path | None:
    """Finds the folder of installed packages that holds `path`, if one does."""
    return next((p for p in (path, *path.parents) if p.name in ("site-packages", "dist-packages")), None)


def is_compiled(name: str) -> bool:
    return name.endswith((".so", ".dylib"))


def read_unchanged(root: Path, hashes: Mapping[str, str]) -> dict[str, bytes]:
    """Reads the files. Gives nothing at all if one is missing or has changed."""
    files = {}
    for name, sha in hashes.items():
        if not os.access(root / name, os.R_OK) or digest(data := (root / name).read_bytes()) != sha:
            return {}
        files[name] = data
    return files


def require_writable(folder: Path) -> None:
    """Refuses at the start a folder that the results could not be written to at the end."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write to {folder}: {nearest} is not a folder that you may write to.")


def write_all(contents: Mapping[Path, bytes]) -> None:
    """Writes every file beside its place first, so that a full disk is met before anything is replaced."""
    drafts = {path: path.with_name(f".{path.name}{DRAFT}") for path in contents}
    try:
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(contents[path])
            if path.exists():
                shutil.copymode(path, draft)
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        for draft in drafts.values():
            if draft.is_file():
                draft.unlink()
