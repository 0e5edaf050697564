"""The tables of the inventory: what was found at each site, and what each costs."""

from gradaudit.common.sites import Site, Weakness, explain, tolerance_advice
from gradaudit.common.words import count, duration
from gradaudit.render.table import Table, Unquoted
from gradaudit.scan.records import Results


def findings(results: Results) -> Table:
    """Lists the weightiest kind first."""
    sites = results.sites
    rows = [_row("wrong", site, site.failure.partition("\n")[0]) for site in sites if site.failure]
    rows += [_row(kind, site, explain(site, kind)) for kind in Weakness for site in sites if kind in site.findings]
    rows += [[Unquoted("absent"), absence.place, "", absence.why] for absence in results.absences]
    loose = (site for site in sites if site.tightest and not {Weakness.BLIND, Weakness.VACUOUS} & {*site.findings})
    rows += [_row("loose", site, tolerance_advice(site)) for site in loose]
    return Table("Findings", ["Finding", "Place", "Test", "Detail"], rows)


def failing_today(results: Results) -> Table:
    failing = (test for test in results.tests_today if test.outcome.failed)
    rows = [[test.id, test.message] for test in failing]
    return Table("Tests that fail here with nothing changed", ["Test", "Message"], rows, folded=True)


def costs(results: Results) -> Table:
    ran = sorted((site for site in results.sites if site.runs), key=lambda site: -site.seconds)
    rows = [
        [
            site.place,
            Unquoted(site.mode),
            *(Unquoted(f"{number:g}") for number in (site.atol, site.rtol)),
            *(Unquoted(f"{number:,}") for number in (site.size, site.runs)),
            Unquoted(f"about {duration(site.seconds)}" if site.forecast else duration(site.seconds)),
            Unquoted(duration(site.seconds_ours)),
        ]
        for site in ran
    ]
    header = ["Place", "Mode", "atol", "rtol", "Inputs", "Runs", "Today", "With gradaudit"]
    return Table(f"The cost of {count(len(rows), 'line')} with checks", header, rows, numbers_from=2, folded=True)


def _row(kind: str, site: Site, detail: str) -> list[str]:
    return [Unquoted(kind), site.place, site.test.partition("::")[2], detail]
