"""`report.md`: ready to paste into a pull request."""

from gradaudit.render.document import block, fit_comment
from gradaudit.render.table import Table, quote
from gradaudit.scan.conclude import Conclusion
from gradaudit.scan.records import Verdict
from gradaudit.scan.report import sites, wording
from gradaudit.scan.report.steps import next_steps
from gradaudit.scan.report.tables import Tables

_MOST_COMMANDS = 8


def render(conclusion: Conclusion) -> str:
    results = conclusion.results
    tables = Tables(results, conclusion.evidence)
    steps = [f"{sentence}\n\n{block([command])}" for sentence, command in next_steps(conclusion, out=None)]
    parts: list[str | Table] = [
        f"## Gradient checks in {quote(results.target.label)}",
        "\n".join(f"- {line}" for line in wording.headline(conclusion)),
        tables.failures(conclusion.failures),
        sites.findings(results),
        tables.markers(conclusion.decided),
        " ".join(wording.asides(conclusion)),
        tables.empty_passes(),
        Table("Files that could not be collected", ["File and error"], [[text] for text in results.problems]),
        tables.ignored(conclusion.having(Verdict.IGNORED)),
        sites.failing_today(results),
        sites.costs(results),
        *tables.times(),
        "### Next steps" if steps else "",
        *steps,
        tables.machines(),
        " ".join([*wording.method(results), "To repeat:"]) if results.sources else "To repeat:",
        block(results.commands[:_MOST_COMMANDS]),
    ]
    return fit_comment(parts)
