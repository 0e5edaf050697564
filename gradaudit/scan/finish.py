"""Writes a conclusion to the output folder, applies it if asked, and shows it."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from gradaudit.common import store
from gradaudit.common.errors import InputError
from gradaudit.common.files import write_all
from gradaudit.scan import output
from gradaudit.scan.apply import apply_patch
from gradaudit.scan.conclude import Conclusion
from gradaudit.scan.records import Patch, Verdict
from gradaudit.scan.report import markdown, notes, summary
from gradaudit.source import patch


@dataclass(frozen=True, kw_only=True)
class Finish:
    """What to do with a conclusion."""

    out: Path
    apply: bool
    chart: bool
    fail_on_stale: bool

    def __post_init__(self) -> None:
        if self.chart and not find_spec("matplotlib"):
            raise InputError("--chart needs matplotlib: pip install matplotlib")

    def __call__(self, conclusion: Conclusion) -> int:
        """Gives the exit status."""
        results, evidence = conclusion.results, conclusion.evidence
        decisions = zip(results.markers, conclusion.decisions, strict=True)
        markers = [replace(m, verdict=d.verdict, note=notes.note(d, results, evidence)) for m, d in decisions]
        store.save(replace(results, markers=markers), self.out / output.RESULTS)
        files = {output.REPORT: markdown.render(conclusion).encode()}
        for name, changes in conclusion.patches.items():
            files[name] = patch.diff(changes, [other for other in conclusion.patches.values() if other is not changes])
        if self.chart:
            from gradaudit.scan.report.chart import draw

            files[output.CHART] = draw(conclusion)
        write_all({self.out / name: data for name, data in files.items() if data})
        stale, applied = bool(conclusion.edits(Patch.UNSKIP)), False
        try:
            if self.apply and stale:
                _apply(conclusion)
                applied = True
        finally:
            summary.show(conclusion, self.out, applied)
        is_broken = bool(conclusion.failures or conclusion.having(Verdict.BROKEN))
        return int(is_broken or (self.fail_on_stale and stale))


def _apply(conclusion: Conclusion) -> None:
    """Applies unskip.patch, unless its files are gone or belong to another checkout than the user stands in."""
    if conclusion.root is None:
        raise InputError("The scanned sources have changed or are not here, so nothing was applied.")
    cwd = Path.cwd()
    if not cwd.is_relative_to(conclusion.root) and str(cwd) != conclusion.results.target.cwd:
        raise InputError(f"The scanned sources are in {conclusion.root}. Run --apply there.")
    apply_patch(conclusion.root, conclusion.patches[Patch.UNSKIP])
