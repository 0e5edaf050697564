"""The before-and-after table."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gradaudit.bench import cells
from gradaudit.bench.records import Bench, Row
from gradaudit.bench.verdicts import Comparison, Verdict, alpha, other_machines, shared_cases
from gradaudit.common.words import count
from gradaudit.render.document import fit_comment, machines
from gradaudit.render.table import Table, Unquoted, quote, without_column

_MOST_UNFOLDED = 100


def markdown(before: Bench, after: Bench, changes: Sequence[Comparison], min_change: float) -> str:
    naming = cells.Naming([change.case for change in changes])
    rest = [c for c in changes if c.verdict is Verdict.UNCHANGED] if len(changes) > _MOST_UNFOLDED else []
    runs = {"before": before, "after": after}
    return fit_comment(
        [
            "## Benchmarks, before and after",
            f"{_headline(changes)} {naming.sentence()}".strip(),
            *_warnings(before, after, changes),
            _table("Cases", changes[: len(changes) - len(rest)], naming),
            _table("Unchanged", rest, naming, folded=True),
            machines({f"{when}, {d}": e for when, run in runs.items() for d, e in run.environments.items()}),
            "A time is the median over fresh processes, with their interquartile range. A case is slower or faster "
            f"if both the medians and the fastest samples differ by {min_change * 100:g}% or more, "
            "beyond any change in the machine's own speed, "
            f"and a one-sided Mann-Whitney test gives p <= {alpha(shared_cases(before, after)):.2g}.",
        ]
    )


def _headline(changes: Sequence[Comparison]) -> str:
    regressions = sum(change.verdict.regression for change in changes)
    tally = ", ".join(f"{number:,} {verdict}" for verdict, number in Counter(c.verdict for c in changes).items())
    return f"**{count(regressions, 'regression') if regressions else 'No regression'}**: {tally or 'no case'}."


def _warnings(before: Bench, after: Bench, changes: Sequence[Comparison]) -> Iterator[str]:
    for device in other_machines(before, after)[:1]:
        was, now = (
            quote(f"{e.hardware}, {e.system}") for e in (before.environments[device], after.environments[device])
        )
        yield f"**Different machines**: {was} before and {now} after. No change counts; time both on one machine."
    for when, run in (("before", before), ("after", after)):
        if not run.complete:
            yield f"**The run {when} was interrupted**, so it has fewer samples."
    if not any(change.ratio for change in changes):
        yield "**Nothing was compared**: no case was timed in both runs with the same inputs."


def _table(title: str, changes: Sequence[Comparison], naming: cells.Naming, *, folded: bool = False) -> Table:
    words = [*naming.header, "Mode", "Backend", "Verdict", "Note"]
    rows = [
        [
            *naming(change.case),
            change.case.mode,
            change.case.backend,
            Unquoted(f"**{change.verdict}**" if change.verdict.regression else change.verdict),
            change.note,
            _time(change.before),
            _time(change.after),
            Unquoted("-" if change.ratio is None else f"{change.ratio - 1:+.1%}"),
            Unquoted("-" if change.p is None else f"{change.p:.2g}"),
        ]
        for change in changes
    ]
    table = Table(title, [*words, "Before", "After", "Change", "p"], rows, numbers_from=len(words), folded=folded)
    return table if any(change.note for change in changes) else without_column(table, "Note")


def _time(row: Row | None) -> Unquoted:
    if row is None:
        return Unquoted("-")
    return Unquoted(f"{cells.duration(row.median)} ({cells.spread(row)})" if row.timed else row.outcome)
