"""From a target's name to a recipe for workers, and inside a worker, to the loaded target."""

import importlib
import os
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from gradaudit.markers.patch import Change
from gradaudit.names import InputError, unknown
from gradaudit.results.model import TargetSpec
from gradaudit.run import heap
from gradaudit.run.pool import Recipe
from gradaudit.targets.imports import Hook, Overlay
from gradaudit.targets.inventory import Inventory, State, Target
from gradaudit.targets.origins import watch

BUILT_IN = "opinfos"
ALIASES = {BUILT_IN: "opinfos:op_db", "torch": "torch.testing._internal.common_methods_invocations:op_db"}
_TORCH_VOCABULARY = "torch.testing._internal.opinfo.core"
_SLOW_JOB = "PYTORCH_TEST_WITH_SLOW_GRADCHECK"
_DATABASE = re.compile(r"(.+\.py|[\w.]+):(\w+)")


class Loading(NamedTuple):
    spec: TargetSpec
    fast_job: bool = False  # load torch's OpInfos as its ordinary CI does, not as its slow-gradcheck job
    lifted: bool = True  # load a suite without its time markers
    changes: tuple[tuple[str, Change], ...] = ()  # load it with this patch

    @property
    def recipe(self) -> Recipe:
        lifted = self.lifted or not is_suite(self.spec)  # a database is lifted as each case runs
        return Recipe(f"{__name__}:load", (self._replace(lifted=lifted),), "gradaudit.targets.timing:warm")


def is_suite(spec: TargetSpec) -> bool:
    return spec.name not in ALIASES and not _DATABASE.fullmatch(spec.name)


def validate(spec: TargetSpec) -> None:
    """Refuse what can be refused before torch is imported."""
    if "::" in spec.name:
        raise InputError(f"Give the file as the target, and choose tests with --ops '{spec.name}*'.")
    path = spec.name if is_suite(spec) else spec.name.rpartition(":")[0]
    if (is_suite(spec) or path.endswith(".py")) and not Path(spec.cwd, path).exists():
        hint = str(unknown("target", spec.name, ALIASES)).partition(" Choose")[0]
        raise InputError(f"{hint} There is no {path}. Give torch, module:name, file.py:name or a pytest suite's path.")
    if spec.pytest_args and not is_suite(spec):
        raise InputError("Arguments after -- are for pytest, and this target is an op database.")


def load(serve: Callable[[Target], NoReturn], loading: Loading) -> NoReturn:
    global _overlay
    heap.grow()  # until the first fork or warm-up
    os.chdir(loading.spec.cwd)
    _overlay = Overlay(dict(loading.changes))
    sys.dont_write_bytecode |= bool(loading.changes)
    if is_suite(loading.spec):
        from gradaudit.targets.suite.session import open_suite

        open_suite(serve, loading.spec, loading.lifted, _overlay)
    os.environ[_SLOW_JOB] = "0" if loading.fast_job else "1"
    serve(load_database(loading.spec.name, _overlay))


_overlay = Overlay({})


def inventory(target: Target, dtypes: tuple[str, ...]) -> Inventory:
    return target.inventory(dtypes)


def states(target: Target) -> tuple[dict[str, State], set[str]]:
    """What an ordinary run does with each case, and which patched files were really imported."""
    return target.states(), _overlay.imported


def load_database(name: str, overlay: Overlay) -> Target:
    from gradaudit import opinfo

    _watch(opinfo)
    Hook(overlay.code, {_TORCH_VOCABULARY: _watch}).install()
    if name == "torch":
        import gradaudit.targets.torch_internals  # noqa: F401  (says clearly when torch has moved them)
    where, _, attribute = ALIASES.get(name, name).rpartition(":")
    module = _import(where, search_cwd=name not in ALIASES)
    if not hasattr(module, attribute):
        raise unknown(f"name in {where}:", attribute, [key for key in vars(module) if key[0] != "_"])
    ops: Any = getattr(module, attribute)
    home = Path(module.__file__ or ".").resolve().parent
    if isinstance(ops, list | tuple) and ops:
        if all(isinstance(op, opinfo.OpInfo) for op in ops):
            from gradaudit.targets.opinfo_db import OpInfoDatabase

            return OpInfoDatabase(ops, home, overlay)
        if _TORCH_VOCABULARY in sys.modules and all(
            isinstance(op, sys.modules[_TORCH_VOCABULARY].OpInfo) for op in ops
        ):
            from gradaudit.targets.torch_db import TorchDatabase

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
        top = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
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
    """The deepest line of the user's own code."""
    ours = str(Path(__file__).parents[1])
    foreign = ("<", ours, str(Path(importlib.__file__).parents[1]))
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(foreign)]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    return f" ({os.path.relpath(own[-1].filename)}, line {own[-1].lineno})" if own else ""
