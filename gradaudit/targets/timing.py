"""Inside a worker: warms it up, and times one run of a case."""

import os
import platform
import signal
import sys
import time
import warnings
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch
from msgspec.structs import replace
from torch.autograd.gradcheck import GradcheckError

from gradaudit.intercept import intercept
from gradaudit.markers.patch import site_packages
from gradaudit.results.model import Case, Engine, Environment, Measurement, Outcome, unmeasured
from gradaudit.targets.inventory import Imported, Ran, Target

_MESSAGE_LIMIT = 600
_TORCHS_ADVICE = "To execute this test, run"  # it would name a file of ours
_PATIENCE = 0.05  # the share of its limit that any run gets, to find its pace
_HOPELESS = 1.2  # a run is stopped early once it cannot end within this many times its limit


class OverTime(BaseException):
    """Not an Exception, so that the case's own handlers let it through."""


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


@cache
def _environment() -> Environment:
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


def warm(target: Target) -> None:
    """Pay what the first check in any process pays. Rarer imports are learnt from the cases that make them."""
    _environment()
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.enable_grad():
        warnings.simplefilter("ignore")
        for engine in Engine:
            prepare(target, engine)
        if torch.cuda.is_available():
            _load_cuda_libraries()
        target.warm()


def prepare(_: object, engine: Engine) -> Environment:
    """A fresh fork has to fault in each page that it uses, which is no cost of the case."""
    x = torch.ones(1, dtype=torch.float64, device="cpu", requires_grad=True)
    with torch.enable_grad(), intercept(ours=engine is Engine.GRADAUDIT):
        torch.autograd.gradcheck(torch.sin, x)
    return replace(_environment(), threads=torch.get_num_threads())


def _load_cuda_libraries() -> None:
    x = torch.eye(2, dtype=torch.float64, device="cuda", requires_grad=True)
    image = x[None, None]
    outputs = [
        x @ x,
        torch.fft.fft(x).real,
        torch.linalg.svdvals(x),
        torch.linalg.inv(x),
        torch.conv2d(image, image),
    ]
    torch.autograd.gradgradcheck(torch.square, torch.fft.fft(x))
    torch.stack([output.sum() for output in outputs]).sum().backward()


def run_once(target: Target, case: Case, engine: Engine, repeat: int, limit: float) -> tuple[Measurement, Imported]:
    loaded = set(sys.modules)
    row = _time(target, case, engine, repeat, limit)
    new = {name: module for name, module in sys.modules.copy().items() if name not in loaded}
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in new.items()}
    libraries = [name for name, file in files.items() if isinstance(file, str) and site_packages(Path(file))]
    own = target.project.modules({name: new[name] for name in new.keys() - libraries})
    return row, Imported(libraries, target.project.hashes(set(own)))


def _time(target: Target, case: Case, engine: Engine, repeat: int, limit: float) -> Measurement:
    """Stops Python code at the limit by itself. Native code is the parent's to kill."""
    _synchronize()
    alarm = _Alarm()
    with intercept(ours=engine is Engine.GRADAUDIT, forecast=alarm.forecast) as tally:
        start = time.perf_counter()
        try:
            try:
                alarm.set(limit)
                ran = target.run(case, repeat)
                _synchronize()
            finally:
                alarm.armed = False
        except BaseException as error:
            ran = describe(error)
        seconds = time.perf_counter() - start
        signal.setitimer(signal.ITIMER_REAL, 0)
    # Whatever happens after the interruption may be its doing. A wrong gradient cannot be.
    if alarm.rang and not ran.message.startswith(GradcheckError.__name__):
        ran, seconds = Ran(Outcome.TIMEOUT), limit
    return replace(
        unmeasured(case, storable(ran.message)),
        engine=engine,
        outcome=ran.outcome,
        seconds=(seconds if alarm.rang else round(seconds, 6),),
        full_checks=tally.full,
        fast_checks=tally.fast,
        zero_checks=tally.zero,
    )


def storable(message: str) -> str:
    """Short enough for a results file, and with nothing that UTF-8 cannot hold."""
    return message[:_MESSAGE_LIMIT].encode(errors="replace").decode()


def describe(error: BaseException) -> Ran:
    """The outcome that an exception stands for. torch's tests wrap it, to name the sample."""
    cause = error.__cause__ if type(error) is Exception and error.__cause__ else error
    lines = [line for line in str(error).partition(_TORCHS_ADVICE)[0].splitlines() if line.strip()]
    # torch prints both Jacobians after its first line; the sample's name comes last.
    if any(line.startswith("numerical:") for line in lines):
        lines = [lines[0].rstrip(","), *(line for line in lines if line.startswith("Caused by"))]
    message = f"{type(cause).__name__}: " + "\n".join(lines)
    if isinstance(cause, OverTime):
        return Ran(Outcome.TIMEOUT)
    if isinstance(cause, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in message:
        return Ran(Outcome.OUT_OF_MEMORY, message)
    return Ran(Outcome.FAIL if isinstance(cause, GradcheckError | AssertionError) else Outcome.ERROR, message)


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


class _Alarm:
    """Rings again and again, because unittest and pytest catch the first ring and go on to the next subtest."""

    armed = rang = False

    def set(self, seconds: float) -> None:
        self.armed, self._start, self._limit = True, time.perf_counter(), seconds
        signal.signal(signal.SIGALRM, self._ring)
        signal.setitimer(signal.ITIMER_REAL, seconds, 0.05)

    def forecast(self, seconds_left: float) -> None:
        spent = time.perf_counter() - self._start
        if spent > _PATIENCE * self._limit and spent + seconds_left > _HOPELESS * self._limit:
            self._ring()

    def _ring(self, *_: object) -> None:
        if self.armed:
            self.rang = True
            raise OverTime
