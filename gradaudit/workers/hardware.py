"""Inside a worker: asks torch about the machine."""

import os
import platform
from functools import cache
from importlib.metadata import version

import torch
from msgspec.structs import replace

from gradaudit.common.records import Environment


def torch_release() -> str:
    return torch.__version__.partition("+")[0]


def count_gpus(_: object, visible: str | None) -> int:
    """Asks the driver's management library, which starts no CUDA context."""
    hidden = os.environ.pop("CUDA_VISIBLE_DEVICES", "")
    if visible is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
    try:
        return torch.cuda.device_count()
    finally:
        os.environ["CUDA_VISIBLE_DEVICES"] = hidden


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
