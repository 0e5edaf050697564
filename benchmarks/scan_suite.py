"""A scan of a suite that mixes quick and over-budget cases, against pytest with xdist and pytest-timeout.

pytest is handed the marked gradient tests. The scan has to find them, and also writes and tries its patch.
"""

import tempfile
from pathlib import Path

from scan_peer import run_peer, run_scan

from gradaudit.scan import results_file

HEADER = """
import pytest, torch
import torch.nn.functional as F

def x(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)

OPS = [
    lambda t: F.conv2d(t, torch.ones(2, 3, 3, 3, dtype=t.dtype)),
    lambda t: F.interpolate(t, scale_factor=2, mode="bilinear"),
    lambda t: F.layer_norm(t, t.shape[1:]),
    lambda t: torch.fft.rfft2(t).abs(),
]
"""
TEST = """
@pytest.mark.slow
@pytest.mark.parametrize("side", {sides})
def test_{number}_(side):
    for _ in range({checks}):
        assert torch.autograd.gradcheck(OPS[{number} % len(OPS)], x(1, 3, side, side))
"""
QUICK, LARGE, MIXED = ([3], 1), ([56], 1), ([3, 4, 56, 64], 1)
MANY_SMALL = ([8], 400)  # over budget through many quick checks, so nothing tells early that it is
SUITES = {
    "quick, large and mixed tests": [QUICK, QUICK, LARGE, MIXED] * 12,
    "the same, a tenth of the size": [QUICK, QUICK, LARGE, MIXED, QUICK],
    "worst case: slow tests are loops of small checks": [QUICK, MANY_SMALL] * 12,
}


def compare(name, tests):
    with tempfile.TemporaryDirectory() as folder:
        source = [TEST.format(number=n, sides=sides, checks=checks) for n, (sides, checks) in enumerate(tests)]
        Path(folder, "test_it.py").write_text(HEADER + "".join(source))
        Path(folder, "pytest.ini").write_text("[pytest]\nmarkers = slow\naddopts = -m 'not slow'\n")
        ours = run_scan(folder, ".", "--engine=torch")
        markers = results_file.load(Path(folder, "out/results.json")).markers
        peer, fits = run_peer(folder, "-m", "slow")

    def verdict(marker):
        own = {fit for test, fit in fits.items() if f".{marker.subject}[" in test}
        return "narrow" if len(own) == 2 else "remove" if all(own) else "keep"

    same = sum(marker.verdict == verdict(marker) for marker in markers)
    print(
        f"| {name} | {len(fits) // 3} | {same} of {len(markers)} | {peer:.1f} s | {ours:.1f} s | {peer / ours:.1f}x |"
    )


if __name__ == "__main__":
    print("| Suite | Cases | Same verdict | pytest | gradaudit | Ratio |\n|---|--:|--:|--:|--:|--:|")
    for suite in SUITES.items():
        compare(*suite)
