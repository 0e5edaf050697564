"""Inside a worker: asks torch about the machine."""

import os
import platform
from functools import cache
from importlib.metadata import version

import torch
from msgspec.structs import replace

from gradaudit.common.records import Environment


def torch_release() -> str:
    return str(torch.__version__).partition("+")[0]


def count_gpus(_: object) -> int:
    """Counts those that can be used. `device_count` alone also counts them under a driver that is too old."""
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)  # with which `is_available` would do the same
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def environment(_: object) -> Environment:
    return replace(_machine(), threads=torch.get_num_threads())


@cache
def _machine() -> Environment:
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    hardware = f"{capabilities.get('cpu_name') or platform.machine()}, {os.cpu_count()} cores"
    if torch.cuda.is_available():
        hardware = f"{torch.cuda.get_device_name()}; {hardware}"
    return Environment(
        hardware=hardware,
        system=f"{platform.system()} {platform.machine()}",
        python=platform.python_version(),
        torch=str(torch.__version__),
        gradaudit=version("gradaudit"),
    )
