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
        texts = (notes.note(d, conclusion.results, conclusion.evidence) for d in conclusion.decisions)
        judged = {d.marker.key: (d.verdict, note) for d, note in zip(conclusion.decisions, texts, strict=True)}
        markers = [replace(m, verdict=judged[m.key][0], note=judged[m.key][1]) for m in conclusion.results.markers]
        store.save(replace(conclusion.results, markers=markers), self.out / output.RESULTS)
        files = {output.REPORT: markdown.render(conclusion).encode()}
        for name, changes in conclusion.patches.items():
            files[name] = patch.diff(changes, [other for other in conclusion.patches.values() if other is not changes])
        if self.chart:
            from gradaudit.scan.report.chart import draw

            files[output.CHART] = draw(conclusion)
        write_all({self.out / name: data for name, data in files.items() if data})
        stale = conclusion.edits(Patch.UNSKIP)
        applied = False
        try:
            if self.apply and stale:
                if conclusion.root is None:
                    raise InputError("The scanned sources have changed or are not here, so nothing was applied.")
                cwd = Path.cwd()
                if not cwd.is_relative_to(conclusion.root) and str(cwd) != conclusion.results.target.cwd:
                    raise InputError(f"The scanned sources are in {conclusion.root}. Run --apply there.")
                apply_patch(conclusion.root, conclusion.patches[Patch.UNSKIP])
                applied = True
        finally:
            summary.show(conclusion, self.out, applied)
        return int(
            bool(conclusion.failures or conclusion.having(Verdict.BROKEN)) or (self.fail_on_stale and bool(stale))
        )
