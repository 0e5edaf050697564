"""Stands around each check of one test, and records its site."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from msgspec.structs import replace
from torch.autograd.gradcheck import GradcheckError

from gradaudit.check.audit.aside import aside, fails_at_a_finer_step, forecast, with_our_checker
from gradaudit.check.audit.glimpse import Glimpse, moving_inputs, real_size
from gradaudit.check.audit.heed import Loss, loss
from gradaudit.check.audit.planting import Tolerances, plant, strict, tighter_tolerances
from gradaudit.check.intercept import CheckCall
from gradaudit.check.torch_private import GRADCHECK, torch_checker
from gradaudit.common import clock
from gradaudit.common.records import storable
from gradaudit.common.sites import Place, Site, Weakness, add

SLOW = 0.05  # seconds: a full-mode check that is forecast to take longer is not waited for
_TINY = 4  # input numbers. Up to so many, no checker is quicker than full mode

# Given the frames from a check outwards, gives its site, and the frames up to the test's own.
Locate = Callable[[list[FrameType]], tuple[Place, list[FrameType]]]


class Onlooker:
    """Lets each check run, and plants faults in those that pass."""

    def __init__(self, locate: Locate, known: dict[Place, Site]) -> None:
        """`known` adds up the sites of all tests in this process, so that nothing is found out twice."""
        self._locate, self._known = locate, known
        self.sites: dict[Place, Site] = {}
        self.losses: dict[Place, Loss] = {}
        self.failed: set[Place] = set()

    def __call__(self, check: CheckCall) -> Any:
        __tracebackhide__ = True
        place, site = self._arrive(check)
        try:
            passed = check.run()
            site = self._planted(check, site, glimpse=None)
            return passed
        except GradcheckError:
            self.failed.add(place)
            raise
        finally:
            self._record(place, site)

    def place(self) -> tuple[Place, Loss]:
        """Finds the site of the check that is starting."""
        frames = list(_frames())
        entrance = next(frame for frame in frames if frame.f_globals is vars(GRADCHECK))
        outside = [frame for frame in frames[frames.index(entrance) :] if not _is_a_checkers(frame)]
        place, between = self._locate(outside)
        return place, loss(between, raises=entrance.f_locals.get("raise_exception", True))

    def _arrive(self, check: CheckCall) -> tuple[Place, Site]:
        place, lost = self.place()
        self.losses[place] = max(lost, self.losses.get(place, lost))
        return place, Site(
            file=place[0],
            line=place[1],
            mode="fast" if check.is_fast else "full",
            runs=1,
            judged=1,
            atol=float(check.options["atol"]),
            rtol=float(check.options["rtol"]),
            size=real_size(moving_inputs(check.inputs)),
        )

    def _record(self, place: Place, site: Site) -> None:
        for sites in (self.sites, self._known):
            sites[place] = add(sites[place], site) if place in sites else site

    def _planted(self, check: CheckCall, site: Site, glimpse: Glimpse | None) -> Site:
        known, written = self._known.get((site.file, site.line)), (site.atol, site.rtol)
        could_be_blind = check.is_fast or written != strict(written)
        if (
            known
            and Weakness.VACUOUS not in known.findings
            and (Weakness.BLIND in known.findings or not could_be_blind)
        ):
            return site
        with aside(check):
            glimpse = glimpse or Glimpse(check.func, check.inputs)
            vacuous, passes = plant(glimpse, check.func, check.inputs, check.options, fast=check.is_fast)
            if vacuous:
                site = replace(site, findings=(Weakness.VACUOUS,))
            elif passes:
                site = replace(site, findings=(Weakness.BLIND,), passes=passes)
        return site


class Auditor(Onlooker):
    """Also times each check under both checkers, and forecasts a slow one in place of running it."""

    def __init__(self, locate: Locate, known: dict[Place, Site]) -> None:
        super().__init__(locate, known)
        self.spent = 0.0  # seconds in checks, with the auditor's own work
        self.settled = True  # whether our checker has passed each check that torch's has

    def __call__(self, check: CheckCall) -> Any:
        __tracebackhide__ = True
        start = clock.now()
        place, site = self._arrive(check)
        glimpse, full_mode = None, 0.0
        if not check.is_fast and not check.is_ours and site.size > _TINY:
            glimpse, full_mode = forecast(check, precise_over=SLOW)
        try:
            if full_mode > SLOW:
                site = replace(site, seconds=round(full_mode, 6), forecast=True)
            else:
                before = clock.now()
                try:
                    check.run()
                finally:
                    site = replace(site, seconds=round(clock.now() - before, 6))
            site = self._tightened(check, self._with_ours(check, site))
            if not site.failure:
                site = self._planted(check, site, glimpse)
            return True
        except GradcheckError:
            self.failed.add(place)
            if (written := (site.atol, site.rtol)) != strict(written):
                site = replace(site, tightest=written)  # whatever its other calls would allow
            raise
        finally:
            self._record(place, site)
            self.spent += clock.now() - start

    def _with_ours(self, check: CheckCall, site: Site) -> Site:
        """Runs our checker, at a bounded cost. Where torch's was only forecast, its verdict is the check's."""
        if check.is_ours or (not check.is_fast and site.size <= _TINY):
            return replace(site, seconds_ours=site.seconds)
        start, failure, passed = clock.now(), None, False
        with aside(check) as weak:
            try:
                passed = with_our_checker(check)
            except GradcheckError as error:
                failure = error
        if failure and site.forecast:
            raise failure
        self.settled &= passed
        seconds = site.seconds if weak and not check.is_fast else round(clock.now() - start, 6)
        wrong = storable(str(failure)) if failure and check.is_fast and fails_at_a_finer_step(check) else ""
        return replace(site, seconds_ours=seconds, weak=int(bool(weak) and check.is_fast), failure=wrong)

    def _tightened(self, check: CheckCall, site: Site) -> Site:
        written = site.atol, site.rtol
        if written == strict(written):
            return site
        known = self._known.get((site.file, site.line))
        least = known.tightest if known and known.tightest else (0.0, 0.0)

        def passes(tolerances: Tolerances) -> bool:
            tighter = {"atol": tolerances[0], "rtol": tolerances[1]}
            with aside(check):
                if check.is_ours or site.forecast:
                    return with_our_checker(check, **tighter)
                return bool(torch_checker(check.func, check.inputs, **check.options | tighter))
            return False

        steps = (step for step in tighter_tolerances(written) if step >= least)
        return replace(site, tightest=next(filter(passes, steps), written))


class Flipper(Onlooker):
    """Runs no check: gives those at one site the other verdict than before, and all others the same."""

    def __init__(self, earlier: Onlooker, flipped: Place) -> None:
        super().__init__(earlier._locate, {})
        self._failing, self._seen = earlier.failed ^ {flipped}, set(earlier.sites)
        self.flipped, self.reached = flipped, False

    def __call__(self, check: CheckCall) -> bool:
        place, _ = self.place()
        self.reached |= place == self.flipped
        if place in self._failing or place not in self._seen:  # a second try would meet the same fault
            raise GradcheckError("Jacobian mismatch for output 0 with respect to input 0, planted by gradaudit")
        return True


def _is_a_checkers(frame: FrameType) -> bool:
    return frame.f_globals is vars(GRADCHECK) or str(frame.f_globals.get("__name__")).startswith("gradaudit.")


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back
