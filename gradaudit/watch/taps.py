"""Stands in the way of each call that may have a hand-written backward, and shows some of them to listeners.

A suite may make millions. So a tap shows the first calls of each test and of each check, and then ever fewer.
"""

import inspect
import mmap
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import wraps
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any, NamedTuple, Protocol

import torch
from torch.autograd import Function

from gradaudit.check.function_calls import plain_apply
from gradaudit.source.backwards import Backward, Backwards
from gradaudit.watch.torch_private import OP_TYPES, REGISTRARS, op_name, without_overrides

FIRST_CALLS = 32  # all of which are shown
_NEVER = sys.maxsize
_MACHINERY = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_TORCHS_NAMESPACES = ("aten", "prim", "prims", "profiler", "quantized", "c10d")


class Form(Enum):
    FUNCTION = auto()  # a subclass of `torch.autograd.Function`
    LIBRARY = auto()  # an op with `register_autograd`
    COMPILED = auto()  # an op or function in C++. Only its graph can tell whether it has a backward of its own
    OTHER = auto()  # what the user has named


@dataclass(eq=False, slots=True)
class Tap:
    """One callable. Subclasses that inherit a backward have a tap each."""

    form: Form
    name: str
    backward: Backward | None  # None if it is not the project's, or nothing of the project's has called it yet
    module: str = ""  # importing which defines an op
    names: list[str] = field(default_factory=list)  # of its positional arguments, once they have been looked up
    calls: int = 0  # since the test or check began
    due: int = 0  # the next call to show


class Sighting(NamedTuple):
    """A call that is about to be made."""

    tap: Tap
    subject: Any  # the class of a `Function`, or else what is called
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Listener(Protocol):
    def __call__(self, sighting: Sighting, /) -> Callable[[Any], None] | None:
        """May give a function that gets the call's result, if it has one."""


def function_of(subject: Any) -> Callable[..., Any]:
    is_class = isinstance(subject, type) and issubclass(subject, Function)
    return subject.apply if is_class else subject  # type: ignore[no-any-return]


class Taps:
    """Changes torch for the rest of the process's life. Make it before the suite is imported."""

    def __init__(self, backwards: Backwards) -> None:
        self.backwards = backwards
        self.listeners: list[Listener] = []
        self.on_defined: Callable[[Backward], object] = lambda _: None  # hears of ops, called or not
        self._classes: dict[int, Tap] = {}
        self._named: dict[object, Tap] = {}
        self._stirred: set[Tap] = set()
        self._tap_functions()
        self._tap_ops()
        self._tap_extensions()

    def start_over(self) -> None:
        """Shows the next calls again, since a test or a check begins."""
        while self._stirred:
            tap = self._stirred.pop()
            tap.calls = tap.due = 0

    def knows(self, cls: type[Function]) -> bool:
        """Whether its backward is one of the project's."""
        return self._tap_of_class(cls).backward is not None

    def wrapped(self, function: Callable[..., Any], tap: Tap) -> Callable[..., Any]:
        """Taps any function. Give the result an `origin`: a function and its arguments, which find it again."""

        @wraps(function)
        def tapped(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            tap.calls += 1
            if tap.calls < tap.due:
                return function(*args, **kwargs)
            return self._show(Sighting(tap, tapped, args, kwargs), function)

        return tapped

    def _show(self, sighting: Sighting, function: Callable[..., Any], *first: Any) -> Any:
        __tracebackhide__ = True
        followers = [] if torch.compiler.is_compiling() else self._tell(sighting)
        result = function(*first, *sighting.args, **sighting.kwargs)
        for follower in followers:
            with suppress(Exception), without_overrides():
                follower(result)
        return result

    def _tell(self, sighting: Sighting) -> list[Callable[[Any], None]]:
        tap = sighting.tap
        self._stirred.add(tap)
        tap.due = 0 if tap.calls < FIRST_CALLS else tap.calls + tap.calls // 8
        if tap.backward is None and tap.form is Form.COMPILED:
            caller = _caller()
            tap.backward = self.backwards.called_at(caller.f_code.co_filename, caller.f_lineno, _short(tap.name))
            tap.module = caller.f_globals.get("__name__", "")
        if tap.backward is None:
            return []
        followers = []
        for listener in self.listeners:
            try:
                with without_overrides():
                    follower = listener(sighting)
            except Exception:  # a test may have replaced anything, and must not fail
                continue
            if follower:
                followers.append(follower)
        return followers

    def _tap_functions(self) -> None:
        original, classes = plain_apply(), self._classes

        @wraps(original)
        def apply(cls: type[Function], *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            tap = classes.get(id(cls)) or self._tap_of_class(cls)
            tap.calls += 1
            if tap.calls < tap.due:
                return original(cls, *args, **kwargs)
            return self._show(Sighting(tap, cls, args, kwargs), original, cls)

        Function.apply = classmethod(apply)  # type: ignore[assignment,method-assign]

    def _tap_of_class(self, cls: type[Function]) -> Tap:
        """Gives classes that one factory makes the same tap, and keeps none of them alive."""
        owner = next(base for base in cls.__mro__ if vars(base).keys() & {"backward", "vjp"})
        method = inspect.unwrap(getattr(owner, "backward" if "backward" in vars(owner) else "vjp"))
        code = getattr(method, "__code__", None)
        key = cls.__module__, cls.__qualname__, code
        if key not in self._named:
            file = getattr(sys.modules.get(owner.__module__), "__file__", None) or ""
            if code and (not file or file.startswith(_MACHINERY)):  # made by `type`, or imported by its path
                file = code.co_filename
            line = code.co_firstlineno if code and code.co_filename == file else 0
            backward = self._defined_at(file, line, owner.__name__)
            self._named[key] = Tap(Form.FUNCTION, cls.__name__, backward, due=0 if backward else _NEVER)
        self._classes[id(cls)] = self._named[key]
        weakref.finalize(cls, self._classes.pop, id(cls), None)
        return self._named[key]

    def _defined_at(self, file: str, line: int, name: str) -> Backward | None:
        if file.startswith(_MACHINERY):
            return None
        return self.backwards.defined_at(file, line, name)

    def _tap_ops(self) -> None:
        by_identity: dict[int, Tap] = {}  # ops live as long as `torch.ops` does

        def tap_of(op: Any) -> Tap:
            name = op_name(op)
            due = _NEVER if name.partition("::")[0] in _TORCHS_NAMESPACES else 0
            by_identity[id(op)] = self._named.setdefault(name, Tap(Form.COMPILED, name, None, due=due))
            weakref.finalize(op, by_identity.pop, id(op), None)
            return by_identity[id(op)]

        def calling(original: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(original)
            def call(op: Any, /, *args: Any, **kwargs: Any) -> Any:
                __tracebackhide__ = True
                tap = by_identity.get(id(op)) or tap_of(op)
                tap.calls += 1
                if tap.calls < tap.due:
                    return original(op, *args, **kwargs)
                return self._show(Sighting(tap, op, args, kwargs), original, op)

            return call

        def registering(original: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(original)
            def register(op: Any, /, *args: Any, **kwargs: Any) -> Any:
                result = original(op, *args, **kwargs)
                self._register(op_name(op), sys._getframe(1))
                return result

            return register

        for kind in OP_TYPES:
            kind.__call__ = calling(kind.__call__)  # type: ignore[method-assign]
        for home in REGISTRARS:
            home.register_autograd = registering(home.register_autograd)

    def _register(self, name: str, caller: FrameType) -> None:
        tap = self._named.setdefault(name, Tap(Form.LIBRARY, name, None))
        tap.form, tap.module = Form.LIBRARY, caller.f_globals.get("__name__", "")
        tap.backward = self._defined_at(caller.f_code.co_filename, caller.f_lineno, _short(name))
        if tap.backward:
            self.on_defined(tap.backward)

    def _tap_extensions(self) -> None:
        original = ExtensionFileLoader.exec_module

        @wraps(original)
        def exec_module(loader: ExtensionFileLoader, module: ModuleType) -> None:
            original(loader, module)
            if not loader.path.startswith(_MACHINERY) and _links_torch(loader.path):
                for name, value in list(vars(module).items()):
                    if isinstance(value, BuiltinFunctionType):
                        tapped = self.wrapped(value, Tap(Form.COMPILED, name, None))
                        vars(tapped)["origin"] = _from_extension, (f"{module.__name__}:{name}", loader.path)
                        setattr(module, name, tapped)

        ExtensionFileLoader.exec_module = exec_module  # type: ignore[assignment,method-assign]


def _from_extension(name: str, path: str) -> Any:
    """Finds `module:function` again in another process. `load_inline` leaves its module out of `sys.modules`."""
    module, _, function = name.partition(":")
    if module not in sys.modules:
        spec = spec_from_file_location(module, path)
        assert spec
        assert spec.loader
        sys.modules[module] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[module])
    return getattr(sys.modules[module], function)


def _short(name: str) -> str:
    return name.rpartition("::")[2]


def _caller() -> FrameType:
    """Finds the nearest frame that is neither torch's nor ours."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_MACHINERY):
        frame = frame.f_back
    return frame


def _links_torch(path: str) -> bool:
    """Looks for torch's name where a library lists those that it needs, which is near its start."""
    with (
        suppress(OSError, ValueError),
        Path(path).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        return data.find(b"libtorch", 0, 1 << 24) >= 0
    return False
