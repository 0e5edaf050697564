"""Reads and writes the jobs' versioned JSON files."""

import codecs
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import TypeVar

import msgspec

from gradaudit.common.errors import InputError
from gradaudit.common.files import write_all

MAX_BYTES = 1 << 30

Record = TypeVar("Record", bound=msgspec.Struct)


class _Header(msgspec.Struct):
    format: int
    revision: int = 0  # of the format: each adds fields, which older releases pass over


def save(record: msgspec.Struct, path: Path) -> None:
    write_all({path: msgspec.json.format(msgspec.json.encode(record), indent=1) + b"\n"})


def set_aside(path: Path) -> None:
    """Moves a file that is about to be replaced into `earlier/`, if there is one."""
    if path.exists():
        (folder := path.parent / "earlier").mkdir(exist_ok=True)
        names = (folder / f"{path.stem}-{number}{path.suffix}" for number in count(1))
        path.replace(next(name for name in names if not name.exists()))


def read(path: Path, kind: type[Record], format: int, upgrade: Callable[[Record, int], Record] | None = None) -> Record:
    """Reads a file of this format. `upgrade` is given its record and its revision."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over 1 GB, the limit for a results file. Split the run into smaller ones.")
        data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        header = msgspec.json.decode(data, type=_Header)
        if header.format != format:
            raise InputError(
                f"{path} has format {header.format}, and this gradaudit reads {format}. Upgrade gradaudit."
            )
        record = msgspec.json.decode(data, type=kind)
        return upgrade(record, header.revision) if upgrade else record
    except MemoryError:
        raise too_large(path) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged(path, str(error)) from error


def too_large(path: Path) -> InputError:
    return InputError(
        f"{path} is too large for the memory here. Read it with more, or split the run into smaller ones."
    )


def damaged(path: Path, why: str) -> InputError:
    return InputError(f"{path} is damaged, or is not this command's kind of results file: {why}.")
