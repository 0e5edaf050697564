"""The output folder."""

from contextlib import suppress
from pathlib import Path

from gradaudit.common import store
from gradaudit.common.errors import InputError
from gradaudit.common.records import Outcome
from gradaudit.scan import results_file
from gradaudit.scan.records import Results

RESULTS, REPORT, CHART = "results.json", "report.md", "chart.png"
UNSKIP, SWITCH = "unskip.patch", "switch.patch"


def earlier_results(out: Path) -> Results | None:
    with suppress(InputError):
        return results_file.load(out / RESULTS)
    return None


def begin(out: Path, results: Results) -> None:
    """Clears what the new results outdate. Measurements that they do not carry on are set aside, not lost."""
    earlier = earlier_results(out)
    rows = earlier.cases if earlier else ()
    measured = {row for row in rows if row.outcome is not Outcome.NOT_RUN and not row.from_log}
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name in (UNSKIP, SWITCH, REPORT, CHART):
            if earlier is None:  # then it is not ours
                store.set_aside(out / name)
            (out / name).unlink(missing_ok=True)
        if earlier is None or not measured <= set(results.cases):
            store.set_aside(out / RESULTS)
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Choose another folder with --out.") from error
    store.save(results, out / RESULTS)
