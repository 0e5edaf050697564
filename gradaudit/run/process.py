"""The parent's hold on worker processes: start one, call into it under limits, kill it."""

import itertools
import json
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, Literal

import psutil

from gradaudit.launch import python_command
from gradaudit.names import InputError
from gradaudit.run.janitor import kill_tree

SCRATCH = "GRADAUDIT_SCRATCH"  # tells a worker of a folder that is deleted however the run ends
_POLL_SECONDS = 0.02
_POLLS_PER_CENSUS = 10  # listing a process's children reads all of /proc


@dataclass(frozen=True)
class Limits:
    seconds: float | None = None  # for a call, or since its latest note
    memory: int | None = None  # bytes that a call may add, its child processes included


class WorkerLost(Exception):
    """The worker died, or was killed at a limit."""

    def __init__(self, cause: Literal["crash", "timeout", "out_of_memory"], message: str) -> None:
        super().__init__(cause, message)
        self.cause, self.message = cause, message


class Family:
    """All the workers of one run. None survives `close`, or the death of this process; nor does a draft in `out`."""

    def __init__(self, out: Path | None) -> None:
        if os.name != "posix":
            raise InputError("Running cases needs Linux or macOS. On Windows, use WSL.")
        try:
            self.folder = Path(tempfile.mkdtemp(prefix="gradaudit-"))
        except OSError as error:
            raise InputError(f"Cannot make a temporary folder: {error.strerror}.") from error
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._janitor = subprocess.Popen(
            python_command("gradaudit.run.janitor:main", json.dumps([str(self.folder), out and str(out)])),
            stdin=subprocess.PIPE,
            start_new_session=True,
            bufsize=0,
        )

    def spawn(self, env: Mapping[str, str]) -> "Worker":
        ours, theirs = Pipe()
        log = self.new_log()
        with theirs, log.open("ab") as output:
            process = subprocess.Popen(
                python_command("gradaudit.run.worker:main", str(theirs.fileno())),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **env, SCRATCH: str(self.folder)},
                start_new_session=True,
            )
        return Worker(self, process.pid, ours, log, process.wait)

    def new_log(self) -> Path:
        return self.folder / f"{next(self._numbers)}.log"

    def register(self, pid: int) -> None:
        """Put a worker in the janitor's care; a negative pid takes it out."""
        assert self._janitor.stdin
        with self._lock:
            if not self._janitor.stdin.closed:
                self._janitor.stdin.write(b"%d\n" % pid)
            elif pid > 0:
                kill_tree(pid)

    def close(self) -> None:
        assert self._janitor.stdin
        with self._lock:
            self._janitor.stdin.close()
        self._janitor.wait()


class Worker:
    """A process that runs functions named as `module:function`, one at a time."""

    def __init__(
        self, family: Family, pid: int, connection: "Connection[Any, Any]", log: Path, reap: Callable[[], int]
    ) -> None:
        self.pid, self.alive = pid, True
        self.forked, self.warm, self.preloaded, self.uses = False, False, 0, 0  # the pool's notes
        self._family, self._connection, self._log, self._reap = family, connection, log, reap
        self._lock = threading.RLock()
        family.register(pid)
        self._answer(Limits())

    def call(
        self,
        function: str,
        *args: object,
        limits: Limits = Limits(),
        on_note: Callable[[Any], object] = id,
    ) -> Any:
        with self._lock:
            self._send("call", function, args)
            return self._answer(limits, on_note)

    def enter(self, function: str, *args: object, limits: Limits) -> None:
        """Run a function that loads something and then serves further calls with it."""
        self._send("enter", function, args)
        self._answer(limits)

    def fork(self) -> "Worker":
        ours, theirs = Pipe()
        log = self._family.new_log()
        with self._lock, theirs:
            self._send("fork", "", (str(log),))
            with suppress(OSError):
                send_handle(self._connection, theirs.fileno(), self.pid)
            pid = self._answer(Limits())
        return Worker(self._family, pid, ours, log, partial(self.call, "gradaudit.run.worker:reap", pid))

    @property
    def can_fork(self) -> bool:
        """Only with one thread. jemalloc's own, which importing pandas or pyarrow starts, takes care of forks."""
        try:
            names = [file.read_text().strip() for file in Path(f"/proc/{self.pid}/task").glob("*/comm")]
        except OSError:  # a thread has just ended
            return self.can_fork
        return sum(name != "jemalloc_bg_thd" for name in names) <= 1

    def dismiss(self) -> None:
        """Close a worker that still answers. Asking it about children is far cheaper than looking for them."""
        with suppress(WorkerLost):
            if self.alive:
                self.close(childless=self.call("gradaudit.run.worker:childless", limits=Limits(seconds=5)))

    def close(self, *, childless: bool = False) -> int:
        """Kill it with all its children, and give its exit status."""
        if not self.alive:
            return 0
        self.alive = False
        kill_tree(self.pid, childless=childless)
        self._family.register(-self.pid)
        self._connection.close()
        with suppress(OSError):
            self._log.unlink()
        try:
            return self._reap()
        except WorkerLost:  # the process that forked it has gone too
            return 0

    def _send(self, request: str, function: str, args: tuple[object, ...]) -> None:
        with suppress(OSError):  # a dead worker is reported by the wait for its answer
            self._connection.send((request, function, args))

    def _answer(self, limits: Limits, on_note: Callable[[Any], object] = id) -> Any:
        try:
            process = psutil.Process(self.pid)
            start = process.memory_info().rss if limits.memory else 0
            while True:
                self._wait(process, limits, start)
                kind, value = self._connection.recv()
                if kind != "note":
                    break
                on_note(value)
        except (EOFError, OSError, psutil.Error):
            raise self._death() from None
        if kind == "raise":
            raise value
        return value

    def _wait(self, process: psutil.Process, limits: Limits, start_memory: int) -> None:
        began = time.monotonic()
        children: list[psutil.Process] = []
        for polls in itertools.count(1):
            if self._connection.poll(_POLL_SECONDS):
                return
            if limits.seconds is not None and time.monotonic() - began > limits.seconds:
                self.close()
                raise WorkerLost("timeout", f"killed after {limits.seconds:.3g} s without an answer")
            if polls % _POLLS_PER_CENSUS == 0:
                if process.status() == psutil.STATUS_ZOMBIE and not self._connection.poll():
                    raise EOFError  # a child of its own is keeping the connection open
                children = process.children(recursive=True) if limits.memory else []
            if limits.memory and process.memory_info().rss + _own_memory(children) - start_memory > limits.memory:
                self.close()
                raise WorkerLost("out_of_memory", f"killed at the memory limit of {limits.memory / 2**30:.3g} GB")

    def _death(self) -> WorkerLost:
        output = ""
        with suppress(OSError), self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - 20_000))
            output = log.read().decode(errors="replace")
        status = self.close()
        if status == -signal.SIGKILL:
            return WorkerLost("out_of_memory", "killed by the system, most likely for lack of memory")
        how = signal.strsignal(-status) if status < 0 else f"The process exited with status {status}"
        frame = re.search(r'most recent call first\):\n\s*File "(?:.*/)?(.*)", (line .*)', output)
        last_line = output.strip().rpartition("\n")[2][:300]
        return WorkerLost("crash", f"{how} at {frame[1]}, {frame[2]}" if frame else f"{how}. {last_line}".strip())


def _own_memory(processes: list[psutil.Process]) -> int:
    """Without the pages that a forked child still shares with its parent."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_full_info().uss
    return total
