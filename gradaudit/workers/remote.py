"""Names a worker's functions without importing them, and with them torch, into the command's own process.

    if TYPE_CHECKING:
        from gradaudit.scan import worker
    else:
        worker = RemoteModule("gradaudit.scan.worker")

mypy then checks each `Worker.call(worker.function, ...)` against the real function.
"""

from dataclasses import dataclass
from pkgutil import resolve_name


class RemoteModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, function: str) -> "_RemoteFunction":
        if function.startswith("_"):
            raise AttributeError(function)
        return _RemoteFunction(f"{self._name}:{function}")


@dataclass(frozen=True)
class _RemoteFunction:
    name: str

    def __reduce__(self) -> tuple[object, tuple[str]]:
        """Makes it the real function when a worker unpickles it."""
        return resolve_name, (self.name,)
