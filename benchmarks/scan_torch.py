"""A scan of torch's pins and unexplained skips, against pytest with xdist and pytest-timeout running the same cases."""

import tempfile
from pathlib import Path

from scan_peer import run_peer, run_scan

from gradaudit.scan import results_file

PEER_TESTS = """
import pytest
from contextlib import suppress
from pathlib import Path
from gradaudit.scan import results_file
from gradaudit.targets.database.load import load_database
from gradaudit.targets.imports import Overlay

results = results_file.load(Path("out/results.json"))
pinned = {case for m in results.markers if m.candidate for case in m.covers}
cases = {row.id: row for row in results.cases if row.id in pinned and row.device == "cpu"}
database = load_database("torch", Overlay({}))
database.warm()

@pytest.mark.parametrize("case", cases)
def test_case(case, request):
    fits = False
    # pytest can crash while it prints the traceback of a time-out, so it gets none.
    with suppress(BaseException):
        fits = database.run(cases[case], request.node.callspec.params["repeat"], None).outcome.as_expected
    if not fits:
        pytest.fail("did not fit", pytrace=False)
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        ours = run_scan(folder, "torch", "--engine=torch")
        markers = results_file.load(Path(folder, "out/results.json")).markers
        pins = [m for m in markers if m.candidate]
        Path(folder, "test_pins.py").write_text(PEER_TESTS)
        peer, fits = run_peer(folder, PYTORCH_TEST_WITH_SLOW_GRADCHECK="1", PEER_FORWARD_AD="1")
    cases = {case for marker in pins for case in marker.covers if "-cpu-" in case}
    assert len(fits) == 3 * len(cases), "pytest stopped before it had run every case"
    assert any(fits.values()), "no case ran under pytest"
    unfit = [name for name, fit in fits.items() if not fit]

    def removable(marker):
        return not any(f"-{case}]" in name for case in marker.covers for name in unfit)

    going = [m for m in pins if m.verdict in ("remove", "review")]
    decided = (m for m in pins if not m.obstacle and not m.axes)
    differing = [m.subject for m in decided if (m in going) != removable(m)]
    print("| Markers | Cases | Can go | Other verdicts | pytest | gradaudit | Ratio |\n|--:|--:|--:|---|--:|--:|--:|")
    counts = f"{len(pins)} | {len(cases)} | {len(going)}"
    print(f"| {counts} | {', '.join(differing) or 'none'} | {peer:.1f} s | {ours:.1f} s | {peer / ours:.1f}x |")


if __name__ == "__main__":
    main()
