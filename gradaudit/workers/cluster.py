"""Slots on a Ray cluster. Each is an actor that keeps killable workers of its own, as a local scan does."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gradaudit.common.errors import InputError
from gradaudit.common.words import last_line
from gradaudit.workers.pool import Pool
from gradaudit.workers.slots import Job, LocalSlot, Result, Slot, SlotLost

_START_SECONDS = 120
_CLOSE_SECONDS = 20


class _Agent:
    def __init__(self, gpu: bool) -> None:
        self._slot = LocalSlot(Pool(), 0 if gpu else None)  # Ray has made its GPU the only visible one

    def ready(self) -> None:
        pass

    def close(self) -> None:
        self._slot.pool.close()

    def run(self, task: Callable[[LocalSlot, Job], Result], job: Job) -> Result:
        return task(self._slot, job)


@dataclass(frozen=True)
class _RaySlot:
    device: str
    actor: Any

    def run(self, task: Callable[[LocalSlot, Job], Result], job: Job) -> Result:
        try:
            result: Result = ray.get(self.actor.run.remote(task, job))
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:  # its actor has died, was killed for its memory, or has no node left
            raise SlotLost from error
        return result


@contextmanager
def cluster_slots(address: str, jobs: int | None, devices: Sequence[str]) -> Iterator[list[Slot]]:
    """Starts a slot for each GPU and each remaining CPU of the cluster. `devices` are those asked for, if any."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError, ImportError, RayError) as error:
        raise InputError(f"Cannot reach a Ray cluster at {address}: {str(error).strip().splitlines()[0]}") from None
    slots: list[_RaySlot] = []
    try:
        places = _places(jobs, devices)
        if missing := set(devices) - {device for _, device in places}:
            raise InputError(f"The Ray cluster has no room for a {min(missing)} worker.")
        slots = _start(places)
        yield list(slots)
    finally:
        # Ray kills an actor's children with it, so the janitors must have finished first.
        with suppress(RayError):
            ray.wait([slot.actor.close.remote() for slot in slots], num_returns=len(slots), timeout=_CLOSE_SECONDS)
        ray.shutdown()


def _places(jobs: int | None, devices: Sequence[str]) -> list[tuple[str, str]]:
    """Picks nodes and devices, taking from each node in turn so that a cap on jobs still uses them all."""
    on_gpus, on_cpus = [], []
    for node in (node for node in ray.nodes() if node["Alive"]):
        cpus, gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
        gpus = gpus if "cuda" in devices or not devices else 0
        on_gpus += [(node["NodeID"], "cuda")] * gpus
        on_cpus += [(turn, node["NodeID"]) for turn in range(max(cpus - gpus, min(cpus, 1)))]
    return [*on_gpus, *((node, "cpu") for _, node in sorted(on_cpus)[:jobs])]


def _start(places: list[tuple[str, str]]) -> list[_RaySlot]:
    """Starts the slots, and gives those that are ready in time: others may be using part of the cluster."""
    starting = {}
    for node, device in places:
        gpu = device == "cuda"
        here = NodeAffinitySchedulingStrategy(node, soft=False)
        # A second thread, so that it can be closed in the middle of a case.
        actor = ray.remote(_Agent).options(
            num_cpus=int(not gpu), num_gpus=int(gpu), scheduling_strategy=here, max_concurrency=2
        )
        slot = _RaySlot(device, actor.remote(gpu))
        starting[slot.actor.ready.remote()] = slot
    ready = ray.wait(list(starting), num_returns=len(starting), timeout=_START_SECONDS)[0] if starting else []
    if not ready:
        raise InputError("The Ray cluster has no free CPU or GPU.")
    try:
        ray.get(ready)
    except RayError as error:
        cause = last_line(str(error))
        raise InputError(f"A Ray worker could not start. Is gradaudit installed on every node? {cause}") from None
    return [starting[reference] for reference in ready]
