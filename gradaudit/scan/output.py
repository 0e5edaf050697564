"""The output folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gradaudit.common import store
from gradaudit.common.errors import InputError
from gradaudit.scan import results_file
from gradaudit.scan.records import Patch, Results

RESULTS, REPORT, CHART = "results.json", "report.md", "chart.png"


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keeps other commands out of the folder. The lock ends with the process, however that ends."""
    import fcntl  # which Windows lacks

    try:
        out.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(out, os.O_RDONLY)
    except OSError as error:
        raise _unwritable(out, error) from error
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another scan is writing to {out}. Wait, or choose another with --out.") from None
        yield
    finally:
        os.close(descriptor)


def _unwritable(out: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write to {out}: {error.strerror}. Choose another folder with --out.")


def earlier_results(out: Path) -> Results | None:
    with suppress(InputError):
        return results_file.load(out / RESULTS)
    return None


def begin(out: Path, results: Results) -> None:
    """Clears what the new results outdate. Measurements that they do not carry on are set aside, not lost."""
    earlier = earlier_results(out)
    measured = {row for row in earlier.measured if not row.from_log} if earlier else set()
    try:
        for name in (*Patch, REPORT, CHART):
            if earlier is None:  # then it is not ours
                store.set_aside(out / name)
            (out / name).unlink(missing_ok=True)
        if earlier is None or not measured <= set(results.cases):
            store.set_aside(out / RESULTS)
    except OSError as error:
        raise _unwritable(out, error) from error
    store.save(results, out / RESULTS)
