"""Sites: the lines in tests from which gradient checks are reached, and what was found at each."""

from collections.abc import Iterable
from functools import reduce
from typing import Literal

from msgspec import Struct, structs

from gradaudit.common.records import TextEnum

DEFAULT_TOLERANCES = (1e-5, 1e-3)  # torch's atol and rtol
PLANTED = ("zero", "negated", "halved", "shifted")  # the faults, as reports list them

Place = tuple[str, int]  # a file and a line


class Weakness(TextEnum):
    """Reports list them in this order."""

    UNHEEDED = "unheeded"  # a failure could not fail the test
    VACUOUS = "vacuous"  # even a strict check would pass a gradient of zero, in every call
    BLIND = "blind"  # as written, it would pass a planted fault that a strict check fails
    NEVER_RAN = "never_ran"  # in at least one case of its test


class Site(Struct, frozen=True, kw_only=True):
    """One call, or the sum of several. Tolerances and the size are the largest of any."""

    file: str
    line: int
    test: str = ""
    mode: Literal["full", "fast"] = "full"  # fast if any call is
    runs: int = 0  # calls in an ordinary run
    findings: tuple[Weakness, ...] = ()
    missed: int = 0  # cases that did not reach it
    missed_for: Literal["", "another_check", "a_failure"] = ""  # what each of those came to instead
    judged: int = 0  # calls that were looked at, with those that a marker holds back
    atol: float = 0.0
    rtol: float = 0.0
    size: int = 0  # input numbers
    seconds: float = 0.0  # of the runs
    seconds_ours: float = 0.0  # with gradaudit's checker
    forecast: bool = False  # whether `seconds` is partly a forecast
    passes: tuple[str, ...] = ()  # the planted faults that make it blind
    tightest: tuple[float, float] | None = None  # the least atol and rtol that pass, where the call loosens them
    weak: int = 0  # calls that gradaudit's checker could settle no better than fast mode
    failure: str = ""  # the wrong gradient that gradaudit's checker finds where the call passes

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


def by_place(sites: Iterable[Site]) -> list[Site]:
    """Adds up the sites of each line."""
    groups: dict[Place, list[Site]] = {}
    for site in sites:
        groups.setdefault((site.file, site.line), []).append(site)
    return [reduce(add, groups[place]) for place in sorted(groups)]


def add(a: Site, b: Site) -> Site:
    findings = {*a.findings, *b.findings}
    if any(each.judged and Weakness.VACUOUS not in each.findings for each in (a, b)):
        findings.discard(Weakness.VACUOUS)
    tightest = [each.tightest for each in (a, b) if each.tightest]
    causes = {each.missed_for for each in (a, b) if each.missed}
    return Site(
        file=a.file,
        line=a.line,
        test=a.test or b.test,
        mode="fast" if any(each.mode == "fast" for each in [s for s in (a, b) if s.judged] or (a, b)) else "full",
        runs=a.runs + b.runs,
        findings=tuple(finding for finding in Weakness if finding in findings),
        missed=a.missed + b.missed,
        missed_for=causes.pop() if len(causes) == 1 else "",
        judged=a.judged + b.judged,
        atol=max(a.atol, b.atol),
        rtol=max(a.rtol, b.rtol),
        size=max(a.size, b.size),
        seconds=round(a.seconds + b.seconds, 6),
        seconds_ours=round(a.seconds_ours + b.seconds_ours, 6),
        forecast=a.forecast or b.forecast,
        passes=tuple(dict.fromkeys(a.passes + b.passes)),
        tightest=(max(t[0] for t in tightest), max(t[1] for t in tightest)) if tightest else None,
        weak=a.weak + b.weak,
        failure=a.failure or b.failure,
    )


def with_finding(site: Site, finding: Weakness) -> Site:
    return structs.replace(site, findings=tuple(each for each in Weakness if each is finding or each in site.findings))


def explain(site: Site, finding: Weakness) -> str:
    """Says what a finding means at this site."""
    if finding is Weakness.UNHEEDED:
        return "a failure would not fail the test"
    if finding is Weakness.VACUOUS:
        return "the Jacobian is zero, or below the tolerance"
    if finding is Weakness.NEVER_RAN:
        where = f"not reached in {site.missed:,} of its test's cases" if site.runs else "not reached"
        if site.missed_for == "a_failure":
            return f"{where}: the test fails before it"
        return f"{where}, which make another check" if site.runs and site.missed_for else where
    names = [name for name in PLANTED if name in site.passes]
    faults = " or ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
    return "; ".join(filter(None, [f"passes a {faults} gradient", tolerance_advice(site)]))


def tolerance_advice(site: Site) -> str:
    if site.tightest is None:
        return ""
    pairs = zip(("atol", "rtol"), site.tightest, (site.atol, site.rtol), strict=True)
    tighter = [f"{name}={least:g} in place of {given:g}" for name, least, given in pairs if least < given]
    return f"passes with {' and '.join(tighter)}" if tighter else "needs its loose tolerance"
