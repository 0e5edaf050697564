"""What every command that runs a target starts with: the target's name, and slots to run it in."""

from collections.abc import Collection, Sequence
from pathlib import Path

from gradaudit.cli.options import Invocation
from gradaudit.names import InputError
from gradaudit.results.model import Engine, Environment, TargetSpec
from gradaudit.run.pool import LOAD_LIMITS, Pool, Recipe
from gradaudit.run.slots import Seat, default_jobs
from gradaudit.scan.survey import count_gpus
from gradaudit.targets import load

INTERRUPTED = 130


def target_spec(name: str, invocation: Invocation, slow_marks: tuple[str, ...] = ()) -> TargetSpec:
    spec = TargetSpec(name, str(Path.cwd()), invocation.pytest_args, slow_marks)
    load.validate(spec)
    return spec


def database_spec(name: str, invocation: Invocation) -> TargetSpec:
    spec = target_spec(name, invocation)
    if load.is_suite(spec):
        raise InputError(f"{name} is a path, and this command needs ops. Give torch, module:name or file.py:name.")
    return spec


def local_slots(pool: Pool, spec: TargetSpec, jobs: int | None, devices: Sequence[str]) -> list[Seat]:
    """A seat per core and per GPU. `devices` are those that the user asked for, if any."""
    gpus = count_gpus(Seat(pool), spec) if "cuda" in devices or not devices else 0
    if "cuda" in devices and not gpus:
        raise InputError("--device cuda: torch finds no CUDA GPU on this machine.")
    return [*[Seat(pool)] * (jobs or default_jobs()), *(Seat(pool, gpu) for gpu in range(gpus))]


def environments(seats: Sequence[Seat], recipe: Recipe, devices: Collection[str]) -> dict[str, Environment]:
    found = {}
    for seat in seats:
        if seat.device in devices and seat.device not in found:
            with seat.lease(recipe) as worker:
                found[seat.device] = worker.call("gradaudit.targets.timing:prepare", Engine.TORCH, limits=LOAD_LIMITS)
    return found
