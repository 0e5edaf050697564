"""Hands out workers that have a target loaded, as cheaply as is safe.

On Linux one process imports torch, with GPUs hidden. A host per loading is forked from it and loads the
target, and each lease is a fresh fork of that host. Forking is unsafe once CUDA or any thread has started,
so GPU workers, hosts that started threads and other systems get lasting workers instead.
"""

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from gradaudit.common.errors import InputError
from gradaudit.workers import serving
from gradaudit.workers.checkout import Checkout
from gradaudit.workers.process import Family, Limits, Worker, WorkerLost
from gradaudit.workers.serving import Loading

LOAD_LIMITS = Limits(seconds=900)
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

Loaded = TypeVar("Loaded")
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Recipe(Generic[Loaded]):
    """How to prepare a worker."""

    loading: Loading[Loaded]
    warm: Callable[[Loaded], None] | None = None  # pays the first-use costs, once, where the target is loaded


@dataclass
class _Supply:
    """The workers for one loading on one device."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    started: bool = False
    host: Worker[Any] | None = None
    modules: dict[str, None] = field(default_factory=dict)  # what cases have turned out to import
    idle: list[Worker[Any]] = field(default_factory=list)


class Pool:
    def __init__(self, out: Path | None = None, *, fork: bool = sys.platform == "linux") -> None:
        """Starts no worker yet. `out` is cleared of half-written files, should this process be killed."""
        self._fork = fork
        self._family = Family(out)
        self.checkout = Checkout(self._family.folder, out)
        self._lock = threading.Lock()
        self._base: Worker[None] | None = None
        self._supplies: dict[tuple[Loading[Any], int | None], _Supply] = defaultdict(_Supply)

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._family.close()

    def ask_fresh(self, question: Callable[[None], Answer]) -> Answer:
        """Asks a new process, which sees the user's GPUs and has loaded no target."""
        if self._fork:  # which is needed next, and takes as long to start
            threading.Thread(target=self._start_base, daemon=True).start()
        worker = self._family.spawn({})
        try:
            return worker.call(question, LOAD_LIMITS)
        finally:
            worker.close()

    @contextmanager
    def lease(self, recipe: Recipe[Loaded], gpu: int | None = None) -> Iterator[Worker[Loaded]]:
        """Lends a worker to one caller. Close it to keep a lasting one from being used again."""
        supply = self._supplies[recipe.loading, gpu]
        worker = self._take(supply, recipe, gpu)
        try:
            yield worker
        except BaseException:
            worker.close()
            raise
        worker.uses += 1
        if worker.forked:
            worker.dismiss()
        elif worker.alive:
            supply.idle.append(worker)

    def learn(self, loading: Loading[Any], gpu: int | None, modules: Iterable[str]) -> None:
        """Has later workers import these modules before they are leased."""
        self._supplies[loading, gpu].modules.update(dict.fromkeys(modules))

    def _take(self, supply: _Supply, recipe: Recipe[Loaded], gpu: int | None) -> Worker[Loaded]:
        def ready(worker: Worker[Loaded]) -> Worker[Loaded]:
            if recipe.warm and not worker.warm:
                worker.call(recipe.warm, LOAD_LIMITS)
                worker.call(serving.preload, LOAD_LIMITS)  # ends the time of rare garbage collection
                worker.warm = True
            if recipe.warm and len(modules := list(supply.modules)) > worker.preloaded:
                worker.call(serving.preload, LOAD_LIMITS, *modules[worker.preloaded :])
                worker.preloaded = len(modules)
            return worker

        with supply.lock:
            if not supply.started:
                supply.host, supply.started = self._load(recipe.loading, gpu), True
            if supply.host:
                if self._fork and gpu is None and ready(supply.host).can_fork:
                    worker = supply.host.fork()
                    worker.forked = True
                    return worker
                supply.idle.append(supply.host)
                supply.host = None
            supply.idle[:] = [worker for worker in supply.idle if worker.alive]
            idle = supply.idle.pop() if supply.idle else None
        return ready(idle or self._load(recipe.loading, gpu))

    def _load(self, loading: Loading[Loaded], gpu: int | None) -> Worker[Loaded]:
        try:
            worker = self._fork_base().fork() if self._fork and gpu is None else self._spawn(gpu)
            return worker.enter(loading, LOAD_LIMITS)
        except WorkerLost as lost:
            raise InputError(f"The target could not be loaded: {lost.message}") from None

    def _start_base(self) -> None:
        with suppress(WorkerLost, OSError):  # its first user meets the error again
            self._fork_base()

    def _fork_base(self) -> Worker[None]:
        with self._lock:
            self._base = self._base or self._spawn(None)
            return self._base

    def _spawn(self, gpu: int | None) -> Worker[None]:
        worker = self._family.spawn(dict.fromkeys(_THREAD_VARIABLES, "1") | visible_devices(gpu))
        worker.call(serving.preload, LOAD_LIMITS, "torch")
        return worker


def visible_devices(gpu: int | None) -> dict[str, str]:
    """Gives the variables that show only our `gpu`th device, among those that the user or the cluster allows.

    ROCm goes by its own variable if that is set, and otherwise by CUDA's.
    """
    if gpu is None:
        return {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}
    narrowed = {"CUDA_VISIBLE_DEVICES": str(gpu)}
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        if allowed := os.environ.get(name):
            narrowed[name] = "".join(allowed.split(",")[gpu : gpu + 1]).strip()
    return narrowed
