"""The inside of a worker: a loop that answers its parent's requests."""

import faulthandler
import os
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pkgutil import resolve_name
from typing import Any, NoReturn

from gradaudit.names import InputError
from gradaudit.run import heap

_parent: "Connection[Any, Any]"


def main(descriptor: str) -> None:
    _attach(int(descriptor))
    serve(None)


def serve(state: object) -> NoReturn:
    """Say that we are ready, then answer requests. Each called function gets `state` first."""
    _parent.send(("return", None))
    while True:
        try:
            request, name, args = _parent.recv()
        except (EOFError, OSError):
            os._exit(0)
        try:
            value: object
            if request == "fork":
                value = _fork(*args)
            elif request == "enter":  # the function never returns: it calls `serve` with a new state
                value = resolve_name(name)(serve, *args)
            else:
                value = resolve_name(name)(state, *args)
            reply = ("return", value)
        except InputError as error:
            reply = ("raise", error)
        except Exception:
            reply = ("raise", RuntimeError(f"A worker failed:\n{traceback.format_exc()}"))
        _parent.send(reply)


def tell(note: object) -> None:
    """Send the parent a note in the middle of a call. It arrives even if the worker then dies."""
    _parent.send(("note", note))


def preload(_: object, *modules: str) -> None:
    """Whoever needs a module that fails here meets the error again."""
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
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _attach(descriptor: int) -> None:
    global _parent
    os.set_inheritable(descriptor, False)
    _parent = Connection(descriptor)
    faulthandler.enable(2, all_threads=False)


def _fork(log: str) -> int:
    descriptor = recv_handle(_parent)
    heap.settle()
    pid = os.fork()
    if pid:
        os.close(descriptor)
        return pid
    os.setsid()
    _parent.close()
    with open(log, "ab") as output:  # noqa: PTH123
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    _attach(descriptor)
    return 0
