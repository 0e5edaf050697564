"""Imports the list of ops that a target names, and notes where each op and marker is made."""

import importlib
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import gradaudit
from gradaudit.common.errors import InputError, unknown
from gradaudit.ops import opinfo
from gradaudit.source.layout import import_root
from gradaudit.targets.database.aliases import ALIASES
from gradaudit.targets.database.base import Database
from gradaudit.targets.database.opinfo_db import OpInfoDatabase
from gradaudit.targets.database.origins import watch
from gradaudit.targets.imports import Hook, Overlay

_TORCH_VOCABULARY = "torch.testing._internal.opinfo.core"
_SLOW_JOB = "PYTORCH_TEST_WITH_SLOW_GRADCHECK"


def load_database(name: str, overlay: Overlay, *, fast_job: bool = False) -> Database:
    os.environ[_SLOW_JOB] = "0" if fast_job else "1"
    _watch(opinfo)
    Hook(overlay.code, after={_TORCH_VOCABULARY: _watch}).install()
    if name == "torch":
        importlib.import_module("gradaudit.targets.database.torch_internals")  # says clearly when torch has moved them
    where, _, attribute = ALIASES.get(name, name).rpartition(":")
    module = _import(where, search_cwd=name not in ALIASES)
    if not hasattr(module, attribute):
        raise unknown(f"name in {where}:", attribute, [key for key in vars(module) if key[0] != "_"])
    ops: Any = getattr(module, attribute)
    home = Path(module.__file__ or ".").resolve().parent
    if isinstance(ops, list | tuple) and ops:
        if all(isinstance(op, opinfo.OpInfo) for op in ops):
            return OpInfoDatabase(ops, home, overlay)
        if _TORCH_VOCABULARY in sys.modules and all(
            isinstance(op, sys.modules[_TORCH_VOCABULARY].OpInfo) for op in ops
        ):
            from gradaudit.targets.database.torch_db import TorchDatabase

            return TorchDatabase(ops, home, overlay)
    raise InputError(f"{name} must be a list of gradaudit's OpInfos or a list of torch's, and not be empty.")


def _watch(vocabulary: ModuleType) -> None:
    watch(vocabulary.OpInfo)
    watch(vocabulary.DecorateInfo)


def _import(where: str, *, search_cwd: bool) -> ModuleType:
    name, file = where, Path(where).resolve() if where.endswith(".py") else None
    if search_cwd:
        sys.path.insert(0, str(Path.cwd()))
    if file:  # imported under its package's name, so that relative imports work
        top = import_root(file.parent)
        name = ".".join(file.relative_to(top).with_suffix("").parts).removesuffix(".__init__")
        sys.path.insert(0, str(top))
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot import {where}: {type(error).__name__}: {error}{_place(error)}") from None
    if file and Path(module.__file__ or "").resolve() != file:
        raise InputError(f"Cannot import {where}: another module is already called {name}. Rename the file.")
    return module


def _place(error: BaseException) -> str:
    """Names the deepest line of the user's own code."""
    ours = str(Path(gradaudit.__file__).parent)
    foreign = ("<", ours, str(Path(importlib.__file__).parents[1]))
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(foreign)]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    return f" ({os.path.relpath(own[-1].filename)}, line {own[-1].lineno})" if own else ""
