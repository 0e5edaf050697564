"""What one test can change for all that run after it in the same process."""

import os
import sys
import threading
import zlib
from collections import ChainMap
from collections.abc import Iterator, Mapping
from enum import Enum
from itertools import islice
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch

_PLAIN = (bool, int, float, str, type(None), Enum, Path, torch.dtype, torch.device)
_OPAQUE = {"_pytest", "pytest", "pluggy", "gradaudit", "hypothesis", *sys.stdlib_module_names} - {"types", "argparse"}
_DEPTH, _BREADTH = 5, 64  # of the look into an object


def settings() -> dict[str, str]:
    found = {
        "the default dtype": torch.get_default_dtype(),
        "the default device": torch.get_default_device(),
        "grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")),
        "anomaly detection": torch.is_anomaly_enabled(),
        "deterministic mode": torch.are_deterministic_algorithms_enabled(),
        "the number of threads": torch.get_num_threads(),
        "the precision of matmul": torch.backends.cuda.matmul.fp32_precision,
        "cuDNN's settings": [getattr(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")],
        "MKL-DNN's settings": torch.backends.mkldnn.enabled,
        "NumPy's error handling": np.geterr(),
        "the working directory": Path().stat().st_ino,
        "sys.path": sys.path,
        "the threads that Python waits for at exit": sum(map(_blocks_exit, threading.enumerate())),
    }
    variables = {f"${name}": value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    return {name: repr(value) for name, value in (found | variables).items()}


def globals_of(module: ModuleType) -> dict[str, str]:
    """Describes a module's globals, and the attributes of its classes."""
    found: dict[str, str] = {}
    for name, value in list(vars(module).items()):
        if not name.startswith("__"):
            own = isinstance(value, type) and value.__module__ == module.__name__
            found.update(describe(f"{module.__name__}.{name}", dict(vars(value)) if own else value))
    return found


def module_state(modules: list[ModuleType]) -> dict[str, str]:
    """Describes the globals of the project's modules, and which functions torch's namespaces hold."""
    found = {name: text for module in modules for name, text in globals_of(module).items()}
    for space in (torch, torch.nn.functional, torch.autograd, torch.linalg, torch.Tensor):
        members = ChainMap(*map(dict, map(vars, getattr(space, "__mro__", [space]))))  # inherited ones too
        functions = ((name, value) for name, value in members.items() if callable(value))
        found.update({f"{space.__name__}.{name}": _origin(value) for name, value in functions})
    return found


def describe(name: str, value: object, depth: int = _DEPTH) -> Iterator[tuple[str, str]]:
    """Gives each part of a value a name, and a text that is equal in two processes that did the same."""
    kind = type(value)  # `isinstance` would run the code of lazy proxies
    if issubclass(kind, _PLAIN):
        yield name, repr(value)
    elif issubclass(kind, torch.Tensor) or kind is np.ndarray:
        yield name, _array(value)
    elif issubclass(kind, type | ModuleType | FunctionType | BuiltinFunctionType | MethodDescriptorType) or not depth:
        yield name, _origin(value)
    else:
        yield name, str(len(value)) if kind in (list, set) else kind.__name__  # type: ignore[arg-type]
        for key, part in islice(_parts(value), _BREADTH):
            if type(key) in (str, int):
                yield from describe(f"{name}.{key}", part, depth - 1)


def differences(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    """Finds what has changed or gone. What is merely new is taken for a cache, unless it is in the environment."""
    changed = {name: after.get(name, "") for name, text in before.items() if after.get(name) != text}
    return changed | {name: text for name, text in after.items() if name[0] == "$" and name not in before}


def _blocks_exit(thread: threading.Thread) -> bool:
    """Whether Python waits for it. The idle workers of a pool end by themselves."""
    return not thread.daemon and not thread.name.startswith("ThreadPoolExecutor")


def _parts(value: object) -> Iterator[tuple[object, object]]:
    if issubclass(type(value), dict):
        yield from list(dict.items(value))  # type: ignore[arg-type]
    elif type(value) in (list, tuple):
        yield from enumerate(value)  # type: ignore[arg-type]
    elif type(value).__dictoffset__ and type(value).__module__.partition(".")[0] not in _OPAQUE:
        yield from list(object.__getattribute__(value, "__dict__").items())


def _array(array: Any) -> str:
    """Describes a tensor or an array by its kind and a sample of its values."""
    try:
        flat = (array.detach() if type(array) is not np.ndarray else array).reshape(-1)
        sample = zlib.crc32(repr(flat[:: len(flat) // _BREADTH + 1].tolist()).encode())
        tracked = type(array) is not np.ndarray and (array.requires_grad, array.is_leaf and array.grad is None)
        return f"{array.dtype} {array.shape} {tracked} {sample}"
    except Exception:  # it is lazy, sparse, or on the meta device
        return type(array).__name__


def _origin(value: object) -> str:
    if type(value) is FunctionType:
        return f"{value.__code__.co_filename} {value.__code__.co_name}"
    return type(value).__name__
