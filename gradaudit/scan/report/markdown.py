"""`report.md`: ready to paste into a pull request."""

from gradaudit.render.document import block, fit_comment
from gradaudit.render.table import Table, quote
from gradaudit.scan.conclude import Conclusion
from gradaudit.scan.records import Verdict
from gradaudit.scan.report import wording
from gradaudit.scan.report.tables import Tables

_MOST_COMMANDS = 8


def render(conclusion: Conclusion) -> str:
    results = conclusion.results
    tables = Tables(results, conclusion.evidence)
    steps = [f"{sentence}\n\n{block([command])}" for sentence, command in wording.next_steps(conclusion, None)]
    parts: list[str | Table] = [
        f"## Gradient checks in {quote(results.target.label)}",
        " ".join(wording.headline(conclusion)),
        tables.failures(),
        tables.markers(conclusion.decided),
        tables.empty_passes(),
        Table("Files that could not be collected", ["File and error"], [[text] for text in results.problems]),
        tables.ignored(conclusion.having(Verdict.IGNORED)),
        *tables.times(),
        "### Missing evidence" if steps else "",
        *steps,
        tables.machines(),
        " ".join([*wording.method(results), "To repeat:"]) if results.sources else "To repeat:",
        block(results.commands[:_MOST_COMMANDS]),
    ]
    return fit_comment(parts)
