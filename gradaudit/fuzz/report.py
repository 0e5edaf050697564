"""`fuzz.md`, and the same in the terminal."""

from collections.abc import Sequence
from pathlib import Path
from string import ascii_uppercase

from gradaudit.common.words import count
from gradaudit.fuzz.ledger import REPORT, REPRODUCTIONS
from gradaudit.fuzz.records import Fault, Finding, Results, gist
from gradaudit.render import terminal
from gradaudit.render.document import block, document, machines
from gradaudit.render.table import Table, Unquoted, quote, shorten, without_column

_KINDS = {"mismatch": "wrong", "error": "raises", "devices": "differs from the CPU", "crash": "crash", "hang": "hang"}
_MOST_TERMINAL_TALLIES = 20


def having(record: Results, status: str, *, known: bool | None = None) -> list[Finding]:
    ours = (f for f in record.findings if f.target == record.target and f.status == status)
    return [f for f in ours if known is None or bool(f.fault.known) == known]


def headline(record: Results) -> list[str]:
    new, known = (len(having(record, "confirmed", known=known)) for known in (False, True))
    tried, valid, inconclusive = (
        sum(getattr(t, n) for t in record.tallies) for n in ("tried", "valid", "inconclusive")
    )
    ops = {tally.op for tally in record.tallies}
    judged = {tally.op for tally in record.tallies if tally.valid > tally.inconclusive}
    found = count(new, "finding") if new else "No findings"
    lines = [
        f"{found}, and {known:,} declared as known." if known else f"{found}.",
        f"Tried {count(tried, 'example')} of {count(len(ops), 'op')} in {record.seconds:,.0f} s with seed "
        f"{record.seed}: {valid:,} valid, {inconclusive:,} of them inconclusive.",
    ]
    if unconfirmed := having(record, "unconfirmed"):
        lines.append(f"{count(len(unconfirmed), 'fault')} seen but not confirmed: the next run starts there.")
    if ops - judged:
        lines.append(f"{count(len(ops - judged), 'op')} went unchecked, for lack of a conclusive example.")
    return lines


def markdown(record: Results) -> str:
    hardware = machines({ascii_uppercase[number]: e for number, e in enumerate(record.environments)})
    tables = [*_findings(record, full=True), _tallies(record), hardware]
    opening = [f"## Fuzzing {quote(record.target)}", " ".join(headline(record))]
    return document([*opening, *tables, "To repeat:", block([record.command])])


def show(record: Results, out: Path) -> None:
    if len(record.tallies) <= _MOST_TERMINAL_TALLIES:
        terminal.show(_tallies(record))
    for table in _findings(record, full=False):
        terminal.show(table)
    for line in headline(record):
        terminal.say(line, "bold")
    terminal.say(f"The report is {out / REPORT}")
    if having(record, "confirmed"):
        terminal.say(f"Each finding is a failing pytest file in {out / REPRODUCTIONS}")


def _findings(record: Results, *, full: bool) -> list[Table]:
    def table(title: str, findings: Sequence[Finding], *, known: bool = False) -> Table:
        header = ["Op", "Device", "Check", "Fault", "Arguments", "Declared as" if known else "Message", "Reproduction"]
        rows = [
            [
                f.fault.op,
                f.fault.device,
                f.fault.check or Unquoted("-"),
                _fault(f.fault),
                f.call or Unquoted("-"),
                f.fault.known if known else shorten(" ".join(gist(f.message).split()), 240),
                f.file or Unquoted("-"),
                Unquoted(f"{f.examples:,}"),
            ]
            for f in findings
        ]
        if full:
            return Table(title, [*header, "Examples"], rows, numbers_from=len(header))
        return Table(title, [*header[:5], "File"], [[*r[:4], shorten(r[4], 70), r[6].rpartition("/")[2]] for r in rows])

    chosen = {tally.op for tally in record.tallies}
    gone = [finding for finding in having(record, "gone") if full or finding.fault.op in chosen]
    return [
        table("Findings", having(record, "confirmed", known=False)),
        table("Declared as known", having(record, "confirmed", known=True), known=True),
        table("Seen, but not confirmed", having(record, "unconfirmed")),
        table("Earlier findings that no longer fail", gone),
        table("Earlier findings that were not replayed", having(record, "earlier") if full else []),
    ]


def _fault(fault: Fault) -> str:
    if fault.kind == "mismatch" and fault.signature:
        return f"{_KINDS[fault.kind]} {fault.signature}"
    return Unquoted(_KINDS[fault.kind])


def _tallies(record: Results) -> Table:
    header = ["Op", "Device", "Note", "Tried", "Valid", "Inconclusive", "Failed"]
    rows = [
        [t.op, t.device, shorten(t.note, 100)]
        + [Unquoted(f"{number:,}") for number in (t.tried, t.valid, t.inconclusive, t.failed)]
        for t in record.tallies
    ]
    table = Table("Examples", header, rows, numbers_from=3, folded=len(rows) > _MOST_TERMINAL_TALLIES)
    return table if any(tally.note for tally in record.tallies) else without_column(table, "Note")
