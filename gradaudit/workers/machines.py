"""The slots of this machine, and what hardware they have."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from gradaudit.common.errors import InputError
from gradaudit.common.records import Environment
from gradaudit.workers.pool import LOAD_LIMITS, Pool, Recipe
from gradaudit.workers.remote import RemoteModule
from gradaudit.workers.slots import LocalSlot, default_jobs

if TYPE_CHECKING:
    from gradaudit.workers import hardware
else:
    hardware = RemoteModule("gradaudit.workers.hardware")


def local_slots(pool: Pool, jobs: int | None, devices: Sequence[str]) -> list[LocalSlot]:
    """Makes a slot per core and per GPU. `devices` are those that the user asked for, if any."""
    gpus = pool.ask_fresh(hardware.count_gpus) if "cuda" in devices or not devices else 0
    if "cuda" in devices and not gpus:
        raise InputError("--device cuda: torch finds no CUDA GPU on this machine.")
    return [*[LocalSlot(pool)] * (jobs or default_jobs()), *(LocalSlot(pool, gpu) for gpu in range(gpus))]


def environments(slots: Sequence[LocalSlot], recipe: Recipe[Any], devices: Collection[str]) -> dict[str, Environment]:
    """Describes the machine as a worker on each of these devices sees it."""
    found = {}
    for slot in slots:
        if slot.device in devices and slot.device not in found:
            with slot.lease(recipe) as worker:
                found[slot.device] = worker.call(hardware.environment, LOAD_LIMITS)
    return found
