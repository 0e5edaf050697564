"""The inside of a worker: a loop that answers its parent's requests."""

import ctypes
import faulthandler
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NoReturn, Protocol, TypeVar

import psutil

from gradaudit.common.errors import InputError
from gradaudit.workers import heap
from gradaudit.workers.janitor import kill_descendants

_SET_CHILD_SUBREAPER = 36  # for prctl
_PULSE_SECONDS = 0.1

_parent: "Connection[Any, Any]"
_last_pulse = 0.0
_own_children: set[int] = set()  # the forks, and those that were started before the first

Loaded = TypeVar("Loaded", covariant=True)


class Loading(Protocol[Loaded]):
    """What a worker is to load. Workers are shared between loadings that are equal."""

    def load(self, serve: Callable[[Loaded], NoReturn]) -> NoReturn:
        """Runs inside the worker, and hands what it has loaded to `serve`."""


class Reply(Enum):
    VALUE = auto()
    ERROR = auto()
    HEARTBEAT = auto()


def main(descriptor: str) -> None:
    _attach(int(descriptor))
    serve(None)


def serve(state: object) -> NoReturn:
    """Says that the worker is ready, then answers requests. Each called function gets `state` first."""
    _parent.send((Reply.VALUE, None))
    while True:
        try:
            request = _parent.recv_bytes()
        except (EOFError, OSError):
            os._exit(0)
        try:
            function, args, kwargs = pickle.loads(request)  # imports the function, which may fail
            reply = (Reply.VALUE, function(state, *args, **kwargs))
        except InputError as error:
            reply = (Reply.ERROR, error)
        except Exception:
            reply = (Reply.ERROR, RuntimeError(f"A worker failed:\n{traceback.format_exc()}"))
        _parent.send(reply)


def heartbeat(extra_seconds: float = 0.0) -> None:
    """Tells the parent, in the middle of a call, that its time limit may start again, and be so much longer."""
    _parent.send((Reply.HEARTBEAT, extra_seconds))


def pulse() -> None:
    """Sends a heartbeat now and then, from a loop in which only a single step that never ends is a hang."""
    global _last_pulse
    if "_parent" in globals() and time.monotonic() - _last_pulse > _PULSE_SECONDS:
        _last_pulse = time.monotonic()
        heartbeat()


def enter(_: object, loading: Loading[Any]) -> NoReturn:
    """Loads a target, and serves all further calls with it."""
    heap.grow()  # until the first fork or warm-up
    loading.load(serve)


def preload(_: object, *modules: str) -> None:
    """Imports modules ahead of their use. Whoever needs one that fails here meets the error again."""
    heap.grow()
    for module in modules:
        with suppress(Exception):
            import_module(module)
    heap.settle()


def childless(_: object) -> bool:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return True
    return False


def reap(_: object, pid: int) -> int:
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status != -signal.SIGKILL:  # it ended by itself, and has left its children to this process
        kill_descendants(psutil.Process(), spared=_own_children)
    return status


def _attach(descriptor: int) -> None:
    global _parent
    os.set_inheritable(descriptor, False)
    _parent = Connection(descriptor)
    faulthandler.enable(os.dup(2), all_threads=False)  # a copy, since pytest captures the original
    if sys.platform == "linux":  # orphans stay our descendants, whatever their process group
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def fork(_: object, log: str) -> int:
    descriptor = recv_handle(_parent)
    heap.settle()
    if not _own_children:
        _own_children.update(child.pid for child in psutil.Process().children())
    pid = os.fork()
    if pid:
        _own_children.add(pid)
        os.close(descriptor)
        return pid
    os.setsid()
    _own_children.clear()
    _parent.close()
    with open(log, "a+b") as output:  # noqa: PTH123
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    _attach(descriptor)
    return 0
