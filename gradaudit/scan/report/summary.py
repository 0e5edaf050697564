"""What the terminal shows at the end of a scan."""

from pathlib import Path

from gradaudit.common.words import count
from gradaudit.render import terminal
from gradaudit.render.table import Table
from gradaudit.scan import output
from gradaudit.scan.conclude import Conclusion
from gradaudit.scan.records import Patch, Verdict
from gradaudit.scan.report import sites, wording
from gradaudit.scan.report.steps import next_steps
from gradaudit.scan.report.tables import Tables

_MOST_PROBLEMS = 5
_COLOURS = {
    "broken": "bold red",
    "remove": "green",
    "narrow": "green",
    "review": "green",
    "switch": "cyan",
    "unproven": "yellow",
}


def show(conclusion: Conclusion, out: Path, applied: bool) -> None:
    results = conclusion.results
    tables = Tables(results, conclusion.evidence)
    are_few = len(results.measured) <= terminal.MOST_ROWS
    if not conclusion.decided or (are_few and results.target_kind.reporting.times_in_terminal):
        for table in tables.times():
            terminal.show(table)
    _show_markers(tables.markers(conclusion.decided))
    terminal.show(sites.findings(results), most_rows=30)
    terminal.show(tables.failures(conclusion.failures), most_rows=20)
    terminal.show(tables.empty_passes(), most_rows=10)
    for problem in results.problems[:_MOST_PROBLEMS]:
        terminal.say(f"Could not collect {problem}", "yellow")
    for sentence in wording.headline(conclusion):
        terminal.say(sentence, "bold")
    for sentence in wording.asides(conclusion):
        terminal.say(sentence)
    if applied:
        terminal.say(f"Applied the patch to {count(len(conclusion.patches[Patch.UNSKIP]), 'file')}.")
    terminal.say(f"The report is {out / output.REPORT}")
    if (out / output.CHART).exists():
        terminal.say(f"The chart is {out / output.CHART}")
    terminal.show_steps(next_steps(conclusion, out, applied))


def _show_markers(table: Table) -> None:
    """Shows the table narrower than in the report: no folders and no reasons, and the notes below."""
    rows = [[verdict, place.rpartition("/")[2], on, *figures] for verdict, place, on, _, *figures, _ in table.rows]
    header = [name.removeprefix("Worst, ") for name in table.header if name not in ("Reason", "Note")]
    terminal.show(Table(table.title, header, rows, numbers_from=3, styles=_COLOURS))
    noted = zip(rows, table.rows[: terminal.MOST_ROWS], strict=False)
    notes = [f"{row[1]}: {whole[-1]}" for row, whole in noted if whole[-1] and row[0] != Verdict.BROKEN]
    for line in notes:
        terminal.say(line)
    if notes:
        terminal.say()
