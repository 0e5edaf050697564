"""Hands out workers that have a target loaded, as cheaply as is safe.

On Linux one process imports torch, with GPUs hidden. A host per recipe is forked from it and loads the
target, and each lease is a fresh fork of that host. Forking is unsafe once CUDA or any thread has started,
so GPU workers, hosts that started threads and other systems get lasting workers instead.
"""

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from gradaudit.names import InputError
from gradaudit.run.process import Family, Limits, Worker, WorkerLost

LOAD_LIMITS = Limits(seconds=900)
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Recipe:
    """How to prepare a worker. Functions are named as `module:function`."""

    load: str  # called with `serve` and `args`; calls `serve` with what it loaded
    args: tuple[object, ...]
    warm: str = field(compare=False)  # pays the first-use costs; called once where the target is loaded


@dataclass
class _Stock:
    lock: threading.Lock = field(default_factory=threading.Lock)
    started: bool = False
    host: Worker | None = None
    modules: dict[str, None] = field(default_factory=dict)  # what cases have turned out to import
    idle: list[Worker] = field(default_factory=list)


class Pool:
    def __init__(self, out: Path | None = None, *, fork: bool = sys.platform == "linux") -> None:
        """`out` is a folder to clear of half-written files, should this process be killed."""
        self._fork = fork
        self._family = Family(out)
        self._lock = threading.Lock()
        self._base: Worker | None = None
        self._stocks: dict[tuple[Recipe, int | None], _Stock] = defaultdict(_Stock)

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self._family.close()

    @contextmanager
    def lease(self, recipe: Recipe, gpu: int | None = None, *, warm: bool = True) -> Iterator[Worker]:
        """A worker to oneself. Close it to keep a lasting one from being used again."""
        stock = self._stocks[recipe, gpu]
        worker = self._take(stock, recipe, gpu, warm)
        try:
            yield worker
        except BaseException:
            worker.close()
            raise
        worker.uses += 1
        if worker.forked:
            worker.dismiss()
        elif worker.alive:
            stock.idle.append(worker)

    def learn(self, recipe: Recipe, gpu: int | None, modules: Iterable[str]) -> None:
        """Have later workers import these modules before they are leased."""
        self._stocks[recipe, gpu].modules.update(dict.fromkeys(modules))

    def _take(self, stock: _Stock, recipe: Recipe, gpu: int | None, warm: bool) -> Worker:
        def ready(worker: Worker) -> Worker:
            if warm and not worker.warm:
                worker.call(recipe.warm, limits=LOAD_LIMITS)
                worker.call("gradaudit.run.worker:preload")  # ends the time of rare garbage collection
                worker.warm = True
            if warm and len(modules := list(stock.modules)) > worker.preloaded:
                worker.call("gradaudit.run.worker:preload", *modules[worker.preloaded :], limits=LOAD_LIMITS)
                worker.preloaded = len(modules)
            return worker

        with stock.lock:
            if not stock.started:
                stock.host, stock.started = self._load(recipe, gpu), True
            if stock.host:
                if self._fork and gpu is None and ready(stock.host).can_fork:
                    worker = stock.host.fork()
                    worker.forked = True
                    return worker
                stock.idle.append(stock.host)
                stock.host = None
            stock.idle[:] = [worker for worker in stock.idle if worker.alive]
            idle = stock.idle.pop() if stock.idle else None
        return ready(idle or self._load(recipe, gpu))

    def _load(self, recipe: Recipe, gpu: int | None) -> Worker:
        try:
            worker = self._fork_base().fork() if self._fork and gpu is None else self._spawn(gpu)
            worker.enter(recipe.load, *recipe.args, limits=LOAD_LIMITS)
        except WorkerLost as lost:
            raise InputError(f"The target could not be loaded: {lost.message}") from None
        return worker

    def _fork_base(self) -> Worker:
        with self._lock:
            self._base = self._base or self._spawn(None)
            return self._base

    def _spawn(self, gpu: int | None) -> Worker:
        env = dict.fromkeys(_THREAD_VARIABLES, "1")
        env["CUDA_VISIBLE_DEVICES"] = "" if gpu is None else _visible(gpu)
        worker = self._family.spawn(env)
        worker.call("gradaudit.run.worker:preload", "torch", limits=LOAD_LIMITS)
        return worker


def _visible(gpu: int) -> str:
    """The name of our `gpu`th device, among those that the user or the cluster allows."""
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return allowed.split(",")[gpu].strip() if allowed else str(gpu)
