"""One run's results, in `bench.md` and in the terminal."""

from gradaudit.bench import cells
from gradaudit.bench.records import Bench, Finding, Row
from gradaudit.common.words import count, summarize
from gradaudit.render import terminal
from gradaudit.render.document import block, document, machines
from gradaudit.render.table import Table, Unquoted, quote, without_column

_METHOD = (
    "A time is that of one call: the median over {processes} fresh processes, each giving its fastest block of calls. "
    "Spread is their interquartile range. Allocated counts every allocation of one call. "
    "Backend and kernel are those that ran; MKL-DNN's own primitives stand in brackets. To repeat:"
)


def markdown(bench: Bench) -> str:
    naming = cells.Naming(bench.cases)
    counts = sorted({len(row.seconds) for row in bench.cases if row.timed}) or [0]
    return document(
        [
            f"## Benchmarks of {quote(bench.target)}",
            f"{_headline(bench)} {naming.sentence()}".strip(),
            _findings(bench, naming),
            _times(bench, naming),
            _untimed(bench, naming),
            machines(bench.environments),
            _METHOD.format(processes=" or ".join(map(str, counts))),
            block([bench.command]),
        ]
    )


def show(bench: Bench) -> None:
    naming = cells.Naming(bench.cases)
    for table in (_times(bench, naming), _untimed(bench, naming), _findings(bench, naming)):
        terminal.show(table)
    if sentence := naming.sentence(str):
        terminal.say(sentence)
    terminal.say(_headline(bench), "bold")


def _headline(bench: Bench) -> str:
    timed = sum(row.timed for row in bench.cases)
    paying = len({finding.op for finding in bench.findings})
    of = "" if timed == len(bench.cases) else f"{timed:,} of "
    verdict = f"{count(paying, 'op')} {'pays' if paying == 1 else 'pay'}" if paying else "No op was seen to pay"
    return f"Timed {of}{count(len(bench.cases), 'case')}. {verdict} for training while gradients are off."


def _times(bench: Bench, naming: cells.Naming) -> Table:
    rows = [row for row in bench.cases if row.timed]
    off = {row.setup: row.median for row in rows if row.mode == "no_grad"}
    if len(off) == len(rows):  # there is nothing to set against them
        off = {}

    def line(row: Row) -> list[str]:
        relative = Unquoted(f"{cells.three_figures(row.median / off[row.setup])}x" if row.setup in off else "-")
        backend = f"{row.backend} layout" if row.opaque else row.backend
        figures = [cells.duration(row.median), cells.spread(row), relative, cells.size(row.allocated)]
        return [*naming(row), row.mode, backend, row.kernel, *figures]

    words = [*naming.header, "Mode", "Backend", "Kernel"]
    header = [*words, "Median", "Spread", "vs no_grad", "Allocated"]
    table = Table("Times", header, [line(row) for row in rows], numbers_from=len(words))
    return table if off else without_column(table, "vs no_grad")


def _untimed(bench: Bench, naming: cells.Naming) -> Table:
    """Tabulates the cases that were not timed. Modes that ended in the same way share a row."""
    modes: dict[object, list[Row]] = {}
    for row in bench.cases:
        if not row.timed:
            modes.setdefault((row.setup, row.outcome, row.message), []).append(row)
    rows = [
        [*naming(same[0]), ", ".join(row.mode for row in same), Unquoted(same[0].outcome), same[0].message]
        for same in modes.values()
    ]
    return Table("Not timed", [*naming.header, "Modes", "Outcome", "Why"], rows)


def _findings(bench: Bench, naming: cells.Naming) -> Table:
    words = [*naming.header, "Modes", "What it does"]
    rows = [[*naming(f), ", ".join(f.modes), _explain(f), cells.size(f.wasted)] for f in bench.findings]
    return Table("Paying for training while gradients are off", [*words, "Wasted"], rows, numbers_from=len(words))


def _explain(finding: Finding) -> str:
    kernels = summarize(finding.kernels, 3) or "it"
    if finding.kind == "unused_buffer":
        return f"{kernels} fills a buffer that only backward reads"
    return f"runs {kernels} as in training, because an input requires grad"
