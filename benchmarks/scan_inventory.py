"""The inventory, against plain pytest on the same suite. Both get one process, and include its start."""

import sys
import tempfile
from pathlib import Path
from time import perf_counter

from scan_peer import timed
from scan_suite import HEADER

from gradaudit.scan.records import Policy
from gradaudit.scan.session import Options, Session
from gradaudit.scan.survey import survey
from gradaudit.targets.records import TargetSpec
from gradaudit.targets.selection import Selection
from gradaudit.workers.pool import Pool
from gradaudit.workers.slots import LocalSlot

TEST = """
def test_{number}():
    assert torch.autograd.gradcheck(OPS[{number} % len(OPS)], x(1, 3, {side}, {side}), fast_mode={fast})
"""
SUITES = {
    "fast mode, 770 numbers": (400, 16, True),
    "the same, ten times the tests": (4000, 16, True),
    "full mode, 1,200 numbers": (40, 20, False),
}


def inventory(folder):
    start = perf_counter()
    with Pool() as pool:
        slots = [LocalSlot(pool)]
        options = Options(selection=Selection(), policy=Policy(), out=Path(folder, "out"), engines=())
        results = Session(survey(slots, TargetSpec(".", folder)), slots, options).run(lambda *_: None)
    return perf_counter() - start, sum(site.runs for site in results.sites)


if __name__ == "__main__":
    print("| Suite | Checks | pytest | Inventory | Ratio |\n|---|--:|--:|--:|--:|")
    for name, (tests, side, fast) in SUITES.items():
        with tempfile.TemporaryDirectory() as folder:
            for part in range(0, tests, 20):
                source = (TEST.format(number=number, side=side, fast=fast) for number in range(part, part + 20))
                Path(folder, f"test_{part}.py").write_text(HEADER + "".join(source))
            peer = timed([sys.executable, "-m", "pytest", "-q"], folder, OMP_NUM_THREADS="1")
            ours, checks = inventory(folder)
        print(f"| {name} | {checks:,} | {peer:.1f} s | {ours:.1f} s | {ours / peer:.2f} |")
