"""Each marker's worst time against the budget, for both engines. Needs matplotlib."""

import io

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from gradaudit.common.records import Outcome
from gradaudit.render.table import printable, shorten
from gradaudit.scan.conclude import Conclusion
from gradaudit.scan.records import Engine, Verdict
from gradaudit.scan.report.tables import worst_of

_MOST_MARKERS = 80
_STYLES = {Engine.TORCH: ("#d55e00", -0.14), Engine.GRADAUDIT: ("#0072b2", 0.14)}  # colour, offset in its row


def draw(conclusion: Conclusion) -> bytes:
    """Draws it as a PNG."""
    evidence, budget = conclusion.evidence, conclusion.results.policy.budget
    timed = [
        (decision, times)
        for decision in conclusion.decided
        if (times := {e: row for e in Engine if (row := worst_of(decision.marker, evidence, e))})
    ]
    timed.sort(key=lambda item: (list(Verdict).index(item[0].verdict), min(r.worst for r in item[1].values())))
    shown = timed[:_MOST_MARKERS]
    figure = Figure(figsize=(9, 1.8 + 0.26 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for place, (_, times) in enumerate(shown):
        for engine, row in times.items():
            colour, offset = _STYLES[engine]
            shape = ">" if row.outcome is Outcome.TIMEOUT else "o"
            axes.plot(max(row.worst, 1e-3), place + offset, shape, color=colour, markersize=5.5)
    axes.axvline(budget, color="black", linestyle="--", linewidth=1, zorder=0)
    labels = [f"{shorten(printable(d.marker.subject), 52)}: {d.verdict}" for d, _ in shown]
    axes.set_yticks(range(len(shown)), labels, fontsize=8, parse_math=False)
    axes.set(xscale="log", xlabel="Slowest case, in seconds", ylim=(max(len(shown), 1) - 0.4, -0.6))
    axes.set_xlim(right=max(axes.get_xlim()[1], 2 * budget))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    part = f" (the first {len(shown)} of {len(timed)})" if len(shown) < len(timed) else ""
    axes.set_title(f"Markers against the budget{part}")
    key = [Line2D([], [], ls="", marker="o", color=c, label=f"{e}'s checker") for e, (c, _) in _STYLES.items()]
    key.append(Line2D([], [], ls="", marker=">", color="0.4", label="stopped there"))
    key.append(Line2D([], [], ls="--", color="black", linewidth=1, label=f"budget, {budget:g} s"))
    figure.legend(handles=key, loc="outside lower center", ncols=len(key), frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110, metadata={"Software": None})
    return picture.getvalue()
