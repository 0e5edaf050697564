"""The parent's hold on worker processes: start one, call into it under limits, kill it."""

import itertools
import json
import os
import re
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

import psutil

from gradaudit.common import clock
from gradaudit.common.errors import InputError
from gradaudit.common.records import Outcome
from gradaudit.common.words import last_line
from gradaudit.workers import janitor, serving
from gradaudit.workers.janitor import kill_tree
from gradaudit.workers.launch import python_command
from gradaudit.workers.serving import Loading, Reply

SCRATCH = "GRADAUDIT_SCRATCH"  # tells a worker of a folder that is deleted however the run ends
_POLL_SECONDS = 0.02
_POLLS_PER_CENSUS = 10  # listing a process's children reads all of /proc

Loaded = TypeVar("Loaded", covariant=True)
Other = TypeVar("Other")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Limits:
    seconds: float | None = None  # for a call, or since its latest heartbeat
    memory: int | None = None  # bytes that a call may add, its child processes included
    on_heartbeat: Callable[[], None] = lambda: None  # may raise, to give up the call


NO_LIMITS = Limits()


class WorkerLost(Exception):
    """The worker died, or was killed at a limit."""

    def __init__(self, outcome: Outcome, message: str, device_assert: bool = False) -> None:
        super().__init__(outcome, message, device_assert)
        self.outcome, self.message, self.device_assert = outcome, message, device_assert

    def __str__(self) -> str:
        return self.message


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
            python_command(janitor.main, json.dumps([str(self.folder), out and str(out)])),
            stdin=subprocess.PIPE,
            start_new_session=True,
            bufsize=0,
        )

    def spawn(self, env: Mapping[str, str]) -> "Worker[None]":
        ours, theirs = Pipe()
        log = self.new_log()
        with theirs, log.open("a+b") as output:
            process = subprocess.Popen(
                python_command(serving.main, str(theirs.fileno())),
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
        """Puts a worker in the janitor's care; a negative pid takes it out."""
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


class Worker(Generic[Loaded]):
    """A process that runs functions, one at a time. Each is first given what the process has loaded."""

    def __init__(
        self, family: Family, pid: int, connection: "Connection[Any, Any]", log: Path, reap: Callable[[], int]
    ) -> None:
        self.pid, self.alive = pid, True
        self.forked, self.warm, self.preloaded, self.uses = False, False, 0, 0  # the pool's notes
        self._family, self._connection, self._log, self._reap = family, connection, log, reap
        self._lock = threading.RLock()
        family.register(pid)
        self._answer(NO_LIMITS)

    def call(
        self,
        function: Callable[Concatenate[Loaded, Arguments], Result],
        limits: Limits,
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        with self._lock:
            self._send(function, args, kwargs)
            return cast(Result, self._answer(limits))

    def enter(self, loading: Loading[Other], limits: Limits) -> "Worker[Other]":
        """Has the process load something else, and gives the same worker."""
        self._send(serving.enter, (loading,), {})
        self._answer(limits)
        return cast("Worker[Other]", self)

    def fork(self) -> "Worker[Loaded]":
        ours, theirs = Pipe()
        log = self._family.new_log()
        with self._lock, theirs:
            self._send(serving.fork, (str(log),), {})
            with suppress(OSError):
                send_handle(self._connection, theirs.fileno(), self.pid)
            pid = self._answer(NO_LIMITS)
        return Worker(self._family, pid, ours, log, lambda: self.call(serving.reap, NO_LIMITS, pid))

    @property
    def can_fork(self) -> bool:
        """Whether it has one thread. jemalloc's own, which pandas and pyarrow start, takes care of forks."""
        try:
            names = [file.read_text().strip() for file in Path(f"/proc/{self.pid}/task").glob("*/comm")]
        except OSError:  # a thread has just ended
            return self.can_fork
        return sum(name != "jemalloc_bg_thd" for name in names) <= 1

    def dismiss(self) -> None:
        """Closes a worker that still answers. Asking it about children is far cheaper than looking for them."""
        with suppress(WorkerLost):
            if self.alive:
                self.close(childless=self.call(serving.childless, Limits(seconds=5)))

    def close(self, *, childless: bool = False) -> int:
        """Kills it with all its children, and gives its exit status."""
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

    def _send(self, function: object, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
        with suppress(OSError):  # a dead worker is reported by the wait for its answer
            self._connection.send((function, args, kwargs))

    def _answer(self, limits: Limits) -> Any:
        try:
            process = psutil.Process(self.pid)
            start = process.memory_info().rss if limits.memory else 0
            value = 0.0
            while True:
                self._wait(process, limits, start, extra_seconds=value)
                reply, value = self._connection.recv()
                if reply is not Reply.HEARTBEAT:
                    break
                limits.on_heartbeat()
        except (EOFError, OSError, psutil.Error):
            raise self._death() from None
        if reply is Reply.ERROR:
            raise value
        return value

    def _wait(self, process: psutil.Process, limits: Limits, start_memory: int, extra_seconds: float) -> None:
        began = clock.now()
        children: list[psutil.Process] = []
        for polls in itertools.count(1):
            if self._connection.poll(_POLL_SECONDS):
                return
            if limits.seconds is not None and clock.now() - began > limits.seconds + extra_seconds:
                self.close()
                raise WorkerLost(Outcome.TIMEOUT, f"killed after {limits.seconds:.3g} s without an answer")
            if polls % _POLLS_PER_CENSUS == 0:
                if process.status() == psutil.STATUS_ZOMBIE and not self._connection.poll():
                    raise EOFError  # a child of its own is keeping the connection open
                children = process.children(recursive=True) if limits.memory else []
            if limits.memory and process.memory_info().rss + _own_memory(children) - start_memory > limits.memory:
                self.close()
                raise WorkerLost(Outcome.OUT_OF_MEMORY, f"killed at the memory limit of {limits.memory / 2**30:.3g} GB")

    def _death(self) -> WorkerLost:
        output = ""
        with suppress(OSError), self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - 20_000))
            output = log.read().decode(errors="replace")
        status = self.close()
        if status == -signal.SIGKILL:
            return WorkerLost(Outcome.OUT_OF_MEMORY, "killed by the system, most likely for lack of memory")
        how = signal.strsignal(-status) if status < 0 else f"The process exited with status {status}"
        frame = re.search(r'most recent call first\):\n\s*File "(?:.*/)?(.*)", (line .*)', output)
        last_words = last_line(output)[:300]
        message = f"{how} at {frame[1]}, {frame[2]}" if frame else f"{how}. {last_words}".strip()
        return WorkerLost(Outcome.CRASH, message, device_assert=not frame and "device-side assert" in last_words)


def _own_memory(processes: list[psutil.Process]) -> int:
    """Adds up their memory, without the pages that a forked child still shares with its parent."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_full_info().uss
    return total
