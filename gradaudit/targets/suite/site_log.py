"""Records sites during an ordinary run of pytest, for the plugin's summary."""

from collections.abc import Iterable
from functools import partial

import msgspec
import pytest

from gradaudit.check.audit.auditor import Onlooker
from gradaudit.check.audit.heed import Loss
from gradaudit.common.sites import Site, Weakness, by_place, explain, with_finding
from gradaudit.targets.imports import Overlay
from gradaudit.targets.project import Project
from gradaudit.targets.suite.modules import Modules
from gradaudit.targets.suite.reach import Reach
from gradaudit.targets.suite.sites import Sites


class SiteLog:
    def __init__(self, config: pytest.Config) -> None:
        root = config.rootpath.resolve()
        self._sites, self._reach = Sites(Modules(Project(root, root, Overlay({})))), Reach()

    def onlooker(self, item: pytest.Item) -> Onlooker:
        return Onlooker(partial(self._sites.locate, item), self._sites.known)

    def sites(self, item: pytest.Item, onlooker: Onlooker, checks: int) -> str:
        """Gives them as text, or nothing. No test is run again here, so only its source shows a lost failure."""
        if not checks and not self._reach.from_test(item):
            return ""
        xfail = item.get_closest_marker("xfail")
        is_excused = xfail is not None and not xfail.args and not xfail.kwargs.keys() & {"condition", "raises"}
        reached = [
            with_finding(site, Weakness.UNHEEDED)
            if onlooker.losses[place] is Loss.CERTAIN or (is_excused and place not in onlooker.failed)
            else site
            for place, site in onlooker.sites.items()
        ]
        sites = self._sites.completed(item, reached, ended=sum(site.runs for site in reached) >= checks)
        return msgspec.json.encode(sites).decode() if sites else ""


def findings(texts: Iterable[str]) -> list[str]:
    """Gives a line for each finding, the weightiest kind first."""
    sites = by_place(site for text in texts if text for site in msgspec.json.decode(text, type=list[Site]))
    return [
        f"{kind}: {site.place}: {explain(site, kind)}" for kind in Weakness for site in sites if kind in site.findings
    ]
