"""`--also`: treats a function or a module's class as if it had a hand-written backward."""

import inspect
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from torch import nn
from torch.autograd import Function

from gradaudit.common.errors import InputError, correction
from gradaudit.source.backwards import Backward
from gradaudit.watch.taps import Form, Tap, Taps


def tap_also(taps: Taps, name: str) -> None:
    module, _, path = name.partition(":")
    owner, attribute, found = _find(name, module, path)
    backward = Backward(*_place(found, taps.backwards.root, module), path)
    if isinstance(found, type) and issubclass(found, nn.Module):
        owner, attribute, found, path = found, "forward", found.forward, f"{path}.forward"
    elif isinstance(found, type) and issubclass(found, Function):
        if taps.knows(found):
            return
        owner, attribute, found, path = found, "apply", found.apply, f"{path}.apply"
    elif isinstance(found, type | nn.Module) or not callable(found):
        raise InputError(f"--also {name} is neither a function nor a subclass of torch.nn.Module.")
    tapped = taps.wrapped(found, Tap(Form.OTHER, backward.name, backward, module=module))
    vars(tapped)["origin"] = resolve_name, (f"{module}:{path}",)
    takes_self = inspect.isfunction(inspect.getattr_static(owner, attribute)) or not isinstance(owner, type)
    setattr(owner, attribute, tapped if takes_self else staticmethod(tapped))
    if not isinstance(owner, type):
        _rebind(found, tapped)
    taps.on_defined(backward)


def _find(name: str, module: str, path: str) -> tuple[Any, str, Any]:
    """Gives what holds it, under which name, and the thing itself."""
    try:
        owner, found = None, import_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"--also {name}: cannot import {module}: {type(error).__name__}: {error}") from None
    for attribute in path.split("."):
        if not hasattr(found, attribute):
            raise InputError(f"--also {name}: there is no {attribute}.{correction(attribute, dir(found))}")
        owner, found = found, getattr(found, attribute)
    return owner, attribute, found


def _place(found: Any, root: Path, module: str) -> tuple[str, int]:
    with suppress(OSError, TypeError):
        file = Path(inspect.getfile(found := inspect.unwrap(found))).resolve()
        if file.is_relative_to(root):
            return file.relative_to(root).as_posix(), inspect.getsourcelines(found)[1]
    return module, 0


def _rebind(original: object, tapped: object) -> None:
    """Reaches the modules that have already imported it under a name of their own."""
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        for key in [key for key, value in list(names.items()) if value is original]:
            names[key] = tapped
