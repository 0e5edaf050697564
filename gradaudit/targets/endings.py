"""Inside a worker: from what a case raised to how it ended."""

from torch.autograd.gradcheck import GradcheckError

from gradaudit.common.records import Cause, Ending, Outcome
from gradaudit.ops.torch_errors import is_out_of_memory

_TORCHS_ADVICE = "To execute this test, run"  # it would name a file of ours


class OverTime(BaseException):
    """Stops a case at its time limit. Not an Exception, so that the case's own handlers let it through."""


def ending_of(error: BaseException) -> Ending:
    """Classifies an exception. torch's tests wrap it in a plain one, to name the sample."""
    original = error.__cause__ if type(error) is Exception and error.__cause__ else error
    if isinstance(original, OverTime):
        return Ending(Outcome.TIMEOUT)
    message = f"{type(original).__name__}: {_shortened(str(error))}"
    if is_out_of_memory(original):
        return Ending(Outcome.OUT_OF_MEMORY, message)
    if isinstance(original, GradcheckError):
        return Ending(Outcome.FAIL, message, Cause.WRONG_GRADIENT)
    return Ending(Outcome.FAIL if isinstance(original, AssertionError) else Outcome.ERROR, message)


def _shortened(text: str) -> str:
    """Leaves out both Jacobians, which torch prints between its first line and the sample's name."""
    lines = [line for line in text.partition(_TORCHS_ADVICE)[0].splitlines() if line.strip()]
    if any(line.startswith("numerical:") for line in lines):
        lines = [lines[0].rstrip(","), *(line for line in lines if line.startswith("Caused by"))]
    return "\n".join(lines)
