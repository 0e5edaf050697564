"""Runs the cases of a scan, and saves their results as they arrive."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from gradaudit.common import store
from gradaudit.common.errors import InputError
from gradaudit.common.files import read_unchanged
from gradaudit.common.records import Cause, Outcome
from gradaudit.ops.dtypes import LOW_DTYPES
from gradaudit.render.terminal import Progress
from gradaudit.scan import output, plan, routing, shards
from gradaudit.scan.evidence import Evidence, Fit
from gradaudit.scan.measure import Job, measure
from gradaudit.scan.merge import merge_tests
from gradaudit.scan.observed import observed
from gradaudit.scan.records import RUNS, Engine, Measurement, Policy, Results
from gradaudit.scan.survey import with_twins
from gradaudit.scan.watch import WatchJob, split, watch
from gradaudit.targets.records import Case, Lift, Watched, plain_id
from gradaudit.targets.selection import Selection
from gradaudit.workers.slots import Slot, drain

_NOT_RUN = {
    Cause.NO_GPU: "needs a CUDA GPU",
    Cause.FILTERED: "left out by the filters",
    Cause.OTHER_SHARD: "belongs to another shard",
}
_HELD_BUDGETS = 3  # the limit for watching a test that does not run today
_SAVE_SHARE = 20  # saving takes at most about one part in this many of the scan's time


@dataclass(frozen=True, kw_only=True)
class Options:
    selection: Selection
    policy: Policy  # with no ci_devices: the target's default
    out: Path
    engines: tuple[Engine, ...] = tuple(Engine)
    everything: bool = False
    exhaustive: bool = False
    timeout: float = 60.0
    memory: int = 4 << 30
    shard: tuple[int, int] | None = None
    durations: Mapping[str, float] = field(default_factory=dict)
    command: str = ""

    @property
    def thorough(self) -> bool:
        """Whether cases run up to the timeout, and whatever their marker's verdict."""
        return self.everything or self.exhaustive


class Session:
    def __init__(self, surveyed: Results, slots: Sequence[Slot], options: Options) -> None:
        self._slots, self._options = slots, options
        self._limit = options.timeout if options.thorough else options.policy.budget
        policy = replace(options.policy, ci_devices=options.policy.ci_devices or surveyed.policy.ci_devices)
        results = replace(
            with_twins(surveyed, policy.ci_devices),
            policy=policy,
            commands=(options.command,),
            timed_all=options.everything,
            engines=options.engines,
        )
        self._results, self._allowed = self._choose(results)
        earlier = output.earlier_results(options.out)
        self.resumed = 0
        if earlier and not earlier.complete and _same_scan(earlier, results):
            tests = merge_tests([*earlier.tests, *results.tests])
            resumed = replace(self._results, environments=earlier.environments, sources=earlier.sources, tests=tests)
            resumed = observed(resumed)
            known = {row.id for row in resumed.cases}
            rows = [row for row in earlier.measured if row.id in known]
            self._results, self.resumed = resumed.with_measurements(rows), len(rows)
        self._unsaved: list[Measurement] = []
        self._next_save = 0.0

    def run(self, progress: Progress) -> Results:
        output.begin(self._options.out, self._results)
        try:
            self._take_inventory(progress)
            self._evidence = Evidence(self._results.cases, self._results.policy.budget)
            self._measure_all(self._chosen(), progress)
            self._save()
            self._watch_held_tests(progress)
        finally:
            self._save()
        return replace(self._results, complete=True)  # the file says so once the report is written too

    def _choose(self, results: Results) -> tuple[Results, set[str]]:
        """Picks the cases that this scan may run, and notes on every other case why not."""
        options, selection = self._options, self._options.selection
        results.target_kind.validate_filters(selection)
        selection.require_cases(results.cases)
        if Engine.GRADAUDIT not in options.engines and (low := LOW_DTYPES.keys() & selection.dtypes):
            raise InputError(f"torch's checker means little in {min(low)}. Leave out --engine torch.")
        present = {slot.device for slot in self._slots}
        devices = selection.devices or (present if options.everything else results.policy.ci_devices)
        wanted = plan.held_back(results.markers, results.cases) | {test.id for test in results.tests}
        selected = {row.id for row in results.cases if selection.has(row)}
        why: dict[str, Cause] = {}
        for row in results.cases:
            if row.device not in present:
                why[row.id] = Cause.NO_GPU
            elif row.cause or row.id not in selected or row.device not in devices:
                why[row.id] = row.cause or Cause.FILTERED
        allowed = (selected if options.everything else selected & wanted) - why.keys()
        if options.shard:
            mine, shard = shards.take(results.markers, allowed, *options.shard, options.durations)
            why |= dict.fromkeys(allowed - mine, Cause.OTHER_SHARD)
            allowed, results = mine, replace(results, shards=(shard,))
        everything = not (selection.ops or selection.checks or selection.dtypes)
        markers = [replace(m, in_scope=everything or not selected.isdisjoint(m.covers)) for m in results.markers]
        listed = allowed.union(*(marker.covers for marker in markers))
        ops = {row.op for row in results.cases if row.id in listed}  # their other dtypes tell `-` from unmeasured
        cases = [_left_out(row, why.get(row.id)) for row in results.cases if row.op in ops]
        tests = [test for test in results.tests if test.id in selected]
        config = results.config if len(tests) == len(results.tests) else ""
        return observed(replace(results, markers=markers, cases=cases, tests=tests, config=config)), allowed

    def _chosen(self) -> set[str]:
        """Picks the cases to measure, now that it is known which markers act."""
        results, allowed = self._results, self._allowed
        cases = {row.id for row in results.cases if row.id in allowed or (row.plain in allowed and not row.cause)}
        held = plan.held_back(results.markers, results.cases)
        if not self._options.everything:
            return cases & held
        return cases - ({row.plain for row in results.cases if row.id in held and row.id != row.plain} - held)

    def _take_inventory(self, progress: Progress) -> None:
        waiting = [test for test in self._results.tests if test.outcome is Outcome.NOT_RUN]
        self._watch([test for test in waiting if test.id in self._allowed], self._options.timeout, progress)

    def _watch_held_tests(self, progress: Progress) -> None:
        """Learns what a switch of the whole suite would do to the tests that a patch or another job may run."""
        results, options, evidence = self._results, self._options, self._evidence
        if not any(routing.gains(test, options.policy.budget) for test in results.tests):
            return
        held = set()
        for marker in (marker for marker in results.markers if marker.candidate and marker.action != "fast_mode"):
            for case in (case for case in marker.covers if case in self._allowed and not evidence.failure(case)):
                row, fits = evidence.worst(case, Engine.TORCH), evidence.fit(case, Engine.TORCH) is Fit.FITS
                # What passes in full mode passes our checker. A guard that stays lets no job run its checks.
                if (row and row.fast_checks) if fits else marker.action == "skip":
                    held.add(plain_id(case))
        held -= {test.id for test in results.tests if test.lift is not Lift.NOTHING}
        tests = [replace(test, lift=Lift.SKIPS) for test in results.tests if test.id in held]
        self._watch(tests, min(options.timeout, _HELD_BUDGETS * options.policy.budget), progress)

    def _watch(self, tests: Sequence[Watched], seconds: float, progress: Progress) -> None:
        results, memory, seen = self._results, self._options.memory, list[Watched]()
        loading = results.target_kind.loading(results.target)

        def jobs(device: str) -> Iterator[WatchJob]:
            for neighbours in split((test for test in tests if test.device == device), len(self._slots)):
                yield WatchJob(loading=loading, tests=neighbours, seconds=seconds, memory=memory, root=results.root)

        try:
            for result in drain(self._slots, watch, {slot.device: jobs(slot.device) for slot in self._slots}):
                if result:
                    seen += result[0]
                    results.sources.update(result[1])
                progress("Watching the checks", len(seen), len(tests))
        finally:
            self._results = observed(replace(results, tests=merge_tests([*results.tests, *seen])))
        self._save()

    def _measure_all(self, chosen: set[str], progress: Progress) -> None:
        results, engines, wanted = self._results, self._options.engines, chosen
        low = {case for case in chosen if self._evidence.cases[case].dtype in LOW_DTYPES}
        if Engine.TORCH in engines:
            self._measure(Engine.TORCH, chosen - low, progress)
        if Engine.TORCH in engines and not self._options.exhaustive:
            wanted = low | chosen & plan.for_our_checker(results.markers, self._evidence, results.policy)
        if Engine.GRADAUDIT in engines:
            self._measure(Engine.GRADAUDIT, wanted, progress)

    def _measure(self, engine: Engine, cases: Collection[str], progress: Progress) -> None:
        order = plan.Plan(self._results.markers, self._evidence, self._results.policy, engine)
        todo = [case for case in order.order(cases) if not plan.has_run(self._evidence, case.id, engine, self._limit)]
        done = 0
        pinned = plan.only_pinned(self._results.markers) if engine is Engine.GRADAUDIT else set()

        def jobs(device: str) -> Iterator[Job]:
            nonlocal done
            for case in (case for case in todo if case.device == device):
                if self._options.thorough or order.needs(case):
                    yield self._job(case, engine, runs_today=case.id in pinned and case.dtype not in LOW_DTYPES)
                else:
                    done += 1

        for result in drain(self._slots, measure, {slot.device: jobs(slot.device) for slot in self._slots}):
            if result:
                row, environment, sources = result
                self._results.sources.update(sources)
                self._results.environments[row.environment] = environment
                self._unsaved.append(row)
                self._evidence.add(row)
                order.record(row)
                done += 1
            progress(f"Timing {engine}'s checker", done, len(todo))
            if self._unsaved and time.monotonic() > self._next_save:
                self._save()

    def _job(self, case: Case, engine: Engine, *, runs_today: bool) -> Job:
        kind = self._results.target_kind
        return Job(
            loading=kind.loading(self._results.target, case),
            reuses_workers=kind.reuses_workers,
            case=case,
            engine=engine,
            seconds=self._limit,
            memory=self._options.memory,
            root=self._results.root,
            runs=1 if runs_today and not kind.has_switch_patch else RUNS,
            runs_today=runs_today,
        )

    def _save(self) -> None:
        start = time.monotonic()
        self._results = self._results.with_measurements(self._unsaved)
        self._unsaved = []
        store.save(self._results, self._options.out / output.RESULTS)
        self._next_save = start + (time.monotonic() - start) * _SAVE_SHARE


def _left_out(row: Measurement, cause: Cause | None) -> Measurement:
    return row if cause is None or cause is row.cause else replace(row, cause=cause, message=_NOT_RUN[cause])


def _same_scan(earlier: Results, now: Results) -> bool:
    """Whether both are of one target and its sources. The earlier also knows the files that its cases imported."""
    same = (earlier.target, earlier.torch) == (now.target, now.torch) and now.sources.items() <= earlier.sources.items()
    return same and bool(read_unchanged(Path(now.root), earlier.sources))
