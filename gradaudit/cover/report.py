"""`cover.md`, and the same in the terminal."""

import math
from collections import Counter, defaultdict
from pathlib import Path

from gradaudit.common.words import count, summarize
from gradaudit.cover import database
from gradaudit.cover.records import BackwardRow, Results
from gradaudit.render import terminal
from gradaudit.render.document import block, document, machines
from gradaudit.render.table import Table, Unquoted, quote, shorten

REPORT = "cover.md"
_STYLES = {"differs": "bold red", "agrees": "green", "no": "yellow"}


def markdown(results: Results) -> str:
    opening = [f"## Hand-written backwards of {quote(results.target)}", " ".join(_headline(results))]
    problems = "\n".join(f"- {quote(problem)}" for problem in results.problems)
    tables = [_differences(results), _files(results), _backwards(results), _notes(results)]
    hardware = machines({"A": results.environment})
    return document([*opening, problems, *tables, hardware, "To repeat:", block([results.command])])


def show(results: Results, out: Path, ops: Path | None, *, has_ops: bool) -> None:
    for table in (_backwards(results), _notes(results), _files(results), _differences(results)):
        terminal.show(table)
    for problem in results.problems:
        terminal.say(problem, "yellow")
    for line in _headline(results):
        terminal.say(line, "bold")
    terminal.say(f"The report is {out / REPORT}")
    if not ops:
        return
    if ops.name != database.FILE:
        terminal.say(f"You have edited {out / database.FILE}, so it stays as it is.")
    terminal.say(
        f"The recorded calls are OpInfos and tests in {ops}" if has_ops else f"No call could be written to {ops}"
    )


def _headline(results: Results) -> list[str]:
    counted, tests = [row for row in results.backwards if row.counts], results.tests
    ran = f"Of the tests, {tests.passed:,} passed, {tests.failed:,} failed and {tests.skipped:,} were skipped."
    if not results.backwards:
        return ["The project has no hand-written backward. Name other functions or modules with --also.", ran]
    checked = sum(row.checked for row in counted)
    share = _percent(checked, len(counted))
    opening = "Partial: so far a" if results.partial else "A"
    lines = [f"{opening} gradient check reaches {checked:,} of {count(len(counted), 'backward')} ({share})."]
    if deliberate := len(results.backwards) - len(counted):
        lines.append(f"Declared as deliberate, and not counted: {deliberate:,}.")
    replays = Counter[str](row.replay for row in results.backwards)
    order = ("differs", "agrees", "surrogate", "inconclusive", "not_called", "not_replayed")
    undecided = (call for row in results.backwards if row.replay == "agrees" for call in row.calls)
    if open_calls := sum(call.replay != "agrees" for call in undecided):
        ran = f"Of the calls of those that agree, {open_calls:,} could not be judged; cover.json says why. {ran}"
    return [*lines, f"Replay: {', '.join(f'{replays[word]:,} {word}' for word in order if replays[word])}.", ran]


def _percent(part: int, whole: int) -> str:
    return f"{math.floor(100 * part / whole) if whole else 100}%"


def _files(results: Results) -> Table:
    by_file: dict[str, list[BackwardRow]] = defaultdict(list)
    for row in results.backwards:
        if row.counts:
            by_file[row.file].append(row)

    def line(name: str, rows: list[BackwardRow]) -> list[str]:
        missed = sum(not row.checked for row in rows)
        return [name, *map(Unquoted, (f"{len(rows):,}", f"{missed:,}", _percent(len(rows) - missed, len(rows))))]

    lines = [line(file, rows) for file, rows in by_file.items()]
    if len(lines) > 1:
        lines.append(line(Unquoted("Total"), [row for rows in by_file.values() for row in rows]))
    return Table("Coverage", ["File", "Backwards", "Miss", "Cover"], lines, numbers_from=1)


def _backwards(results: Results) -> Table:
    def line(row: BackwardRow) -> list[str]:
        derivatives = ", ".join(" over ".join(reversed(nesting)) for nesting in row.derivatives)
        inputs, missed = summarize(row.inputs, 4), summarize(row.unchecked_inputs, 4)
        return [
            row.name,
            f"{row.file}:{row.line}" if row.line else row.file,
            Unquoted("yes" if row.checked else "no"),
            f"{inputs}; not {missed}" if inputs and missed else inputs or Unquoted("-"),
            Unquoted(derivatives or "-"),
            Unquoted(row.replay),
        ]

    header = ["Backward", "Where", "Checked", "Inputs", "Derivatives", "Replay"]
    return Table("Backwards", header, list(map(line, results.backwards)), styles=_STYLES)


def _differences(results: Results) -> Table:
    differing = (row for row in results.backwards if row.replay == "differs")
    rows = [[row.name, row.note, shorten(row.calls[0].call, 100), row.calls[0].test] for row in differing]
    return Table("Gradients that differ", ["Backward", "Difference", "Arguments", "Called by"], rows)


def _notes(results: Results) -> Table:
    names = defaultdict(list)
    for row in results.backwards:
        note = f"Deliberate: {row.deliberate}" if row.deliberate else row.note
        if note and row.replay != "differs":
            names[row.replay, note].append(row.name)
    rows = [[summarize(found, 3), Unquoted(replay), note] for (replay, note), found in names.items()]
    return Table("Notes", ["Backward", "Replay", "Note"], rows)
