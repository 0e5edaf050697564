from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gradaudit.common.records import Cause, Outcome
from gradaudit.scan import shards
from gradaudit.scan.decide import decide
from gradaudit.scan.evidence import Evidence
from gradaudit.scan.plan import Plan
from gradaudit.scan.records import Engine, Policy, Verdict
from gradaudit.source.reasons import About
from tests.records import decisions, marker, row

CPU, GPU, CPU_COMPLEX = "a/cpu/float64", "a/cuda/float64", "a/cpu/complex128"
SLOW = {"seconds": 1.0, "outcome": "timeout"}
NOT_RUN = {"outcome": "not_run"}


@pytest.mark.parametrize(
    ("rows", "verdict"),
    [
        ([row(CPU), row(GPU)], "remove"),
        ([row(CPU, 1.0)], "remove"),
        ([row(CPU, outcome="xfail")], "remove"),
        ([row(CPU), row(GPU, **NOT_RUN)], "narrow"),
        ([row(CPU), row(CPU_COMPLEX, **SLOW)], "narrow"),
        ([row(CPU), row(CPU_COMPLEX, **SLOW), row(GPU, **NOT_RUN)], "keep"),
        ([row(CPU, (0.1, 1.01, 0.1))], "keep"),
        ([row(CPU, outcome="out_of_memory")], "keep"),
        ([row(CPU), row(CPU, 2.0, environment="m2")], "keep"),
        ([row(CPU, **SLOW), row(CPU, engine="gradaudit")], "switch"),
        ([row(CPU, **SLOW), row(CPU, engine="gradaudit"), row(GPU, **NOT_RUN)], "keep"),
        ([row(CPU, **SLOW), row(CPU, outcome="fail", engine="gradaudit")], "broken"),
        ([row(CPU), row(GPU, outcome="crash")], "broken"),
        ([row(CPU, outcome="error"), row(CPU, environment="m2")], "broken"),
        ([row(CPU, (0.1, 0.1))], "unproven"),
        ([row(CPU, outcome="skipped")], "unproven"),
        ([row(CPU, engine="gradaudit")], "unproven"),
        ([row(CPU, 0.5, "timeout")], "unproven"),
        ([row(CPU, 0.5, "timeout"), row(CPU, 0.7)], "remove"),
        ([row(CPU, 0.5, "timeout"), row(CPU, 0.1, environment="m2")], "unproven"),
        ([row(CPU, (0.5,), from_log=True)], "remove"),
        ([row(CPU, (0.51,), from_log=True)], "unproven"),
        ([row(CPU, (0.1,), "xfail", from_log=True)], "unproven"),
        ([row(CPU, full_checks=0, fast_checks=0)], "ignored"),
    ],
)
def test_verdict(rows, verdict):
    assert decisions([marker(rows)], rows)[0].verdict == verdict


@pytest.mark.parametrize(
    ("fields", "verdict"),
    [
        ({"about": About.MIXED}, "ignored"),
        ({"about": About.OTHER}, "ignored"),
        ({"gradients": False}, "ignored"),
        ({"obstacle": "covers other tests"}, "unproven"),
        ({"action": "fast_mode"}, "unproven"),
    ],
)
def test_fitting_is_not_enough(fields, verdict):
    rows = [row(CPU, full_checks=0, fast_checks=1)]
    assert decisions([marker(rows, **fields)], rows)[0].verdict == verdict


def test_ci_devices_choose_what_counts():
    rows = [row(CPU), row(GPU, **NOT_RUN)]
    assert decisions([marker(rows)], rows)[0].narrow_to == {"device": ["cuda"]}
    (found,) = decisions([marker(rows)], rows, ci_devices=("cpu",))
    assert (found.verdict, found.enables) == ("remove", (CPU,))
    assert decisions([marker(rows[1:])], rows, ci_devices=("cpu",))[0].verdict == "unproven"


def test_a_marker_stays_with_the_one_that_shares_its_case():
    rows = [row(CPU), row("b/cpu/float64", **SLOW)]
    quick, wide = decisions([marker(rows[:1]), marker(rows, line=2)], rows)
    assert (quick.verdict, wide.verdict) == ("keep", "keep")
    assert "db.py:2" in quick.note


def test_the_total_budget_goes_to_the_cheapest():
    rows = [row("a/cpu/float64", 0.9), row("b/cpu/float64", 0.2), row("c/cpu/float64", 0.3)]
    found = decisions([marker([r], line) for line, r in enumerate(rows)], rows, total_budget=0.6)
    assert [d.verdict for d in found] == ["keep", "remove", "remove"]


def test_the_total_budget_covers_switches_too():
    quick = row("a/cpu/float64", 0.3)
    slow = [row(f"{op}/cpu/float64", **SLOW) for op in "bc"]
    ours = [row("b/cpu/float64", 0.4, engine="gradaudit"), row("c/cpu/float64", 0.2, engine="gradaudit")]
    markers = [marker([r], line) for line, r in enumerate([quick, *slow])]
    found = decisions(markers, [quick, *slow, *ours], total_budget=0.6)
    assert [(d.verdict, len(d.enables)) for d in found] == [("remove", 1), ("switch", 0), ("switch", 1)]


@pytest.mark.parametrize("doubt", [Cause.FLAKY, Cause.LEAKS_STATE, Cause.UNSETTLED])
def test_a_pass_elsewhere_does_not_clear_a_doubt(doubt):
    rows = [row(CPU), row(CPU, outcome="skipped", cause=doubt, environment="m2")]
    assert decisions([marker(rows)], rows)[0].verdict == "unproven"


def test_a_test_that_skips_itself_on_the_cpu_is_proven_on_the_gpu():
    rows = [row("t/cpu/", outcome="skipped", check="", cause=Cause.SKIPS_WITHOUT_GPU), row("t/cuda/", check="")]
    (found,) = decisions([marker(rows, axes=())], rows)
    assert (found.verdict, found.enables) == ("remove", ("t/cuda/",))
    for other in (None, Cause.FLAKY, Cause.UNCONFIRMED):
        skipped = replace(rows[0], cause=other, message="needs a GPU")
        assert decisions([marker(rows, axes=())], [skipped, rows[1]])[0].verdict == "unproven"


NAMES = ["/".join(parts) for parts in product("ab", ("cpu", "cuda"), ("float64", "complex128"))]
TIMES = st.sampled_from([0.1, 0.1, 0.1, 0.1, 0.1, 0.5, 0.6, 1.0, 1.5])


@st.composite
def measurements(draw, name):
    if draw(st.integers(0, 2)):
        return [row(name)]
    outcome = st.sampled_from(["pass"] * 6 + [outcome.value for outcome in Outcome])
    one = st.builds(
        row,
        st.just(name),
        st.lists(TIMES, min_size=1, max_size=3).map(tuple) | TIMES,
        outcome,
        st.sampled_from(["torch", "torch", "gradaudit"]),
        st.sampled_from(["m1", "m2"]),
        from_log=st.booleans(),
    )
    return [row(name, **NOT_RUN), *draw(st.lists(one, max_size=3))]


@st.composite
def marker_sets(draw):
    return [
        marker(
            [row(name) for name in draw(st.lists(st.sampled_from(NAMES), unique=True, min_size=1))],
            line,
            draw(st.lists(st.sampled_from(["op", "device", "dtype"]), unique=True)),
            about=draw(st.sampled_from([About.TIME] * 5 + list(About))),
            action=draw(st.sampled_from(["skip", "fast_mode"])),
            joint_axes=draw(st.booleans()),
            obstacle=draw(st.sampled_from([""] * 9 + ["no"])),
        )
        for line in range(draw(st.integers(1, 4)))
    ]


POLICIES = st.builds(
    Policy,
    budget=st.sampled_from([0.5, 1.0, 2.0]),
    total_budget=st.sampled_from([None, 0.3, 3.0]),
    ci_devices=st.sampled_from([("cpu",), ("cuda",), ("cpu", "cuda")]),
)


def measured_to_fit(name, rows, budget):
    """The rule, stated apart from the code that applies it."""
    mine = [r for r in rows if r.id == name and r.outcome != "not_run"]
    torch = [r for r in mine if r.engine == "torch"]
    if any(r.outcome in ("fail", "error", "crash") for r in mine):
        return False
    if any(
        r.outcome == "out_of_memory" or ((r.outcome != "skipped" or r.from_log) and max(r.seconds) > budget)
        for r in torch
    ):
        return False
    return any(
        r.outcome == "pass" and max(r.seconds) <= budget / 2
        if r.from_log
        else r.outcome in ("pass", "xfail") and len(r.seconds) == 3
        for r in torch
    )


def still_held(decision, case):
    """By the marker as the patch leaves it."""
    if decision.verdict is Verdict.NARROW:
        return all(getattr(case, axis) in values for axis, values in decision.narrow_to.items())
    return decision.verdict is not Verdict.REMOVE


@settings(max_examples=600)
@given(marker_sets(), st.tuples(*map(measurements, NAMES)), st.sets(st.sampled_from(NAMES), max_size=2), POLICIES)
def test_no_patch_enables_a_case_that_was_not_measured_to_fit(markers, measured, filtered_out, policy):
    rows = [
        r
        for name, own in zip(NAMES, measured, strict=True)
        for r in ([row(name, **NOT_RUN)] if name in filtered_out else own)
    ]
    found = decide(markers, Evidence(rows, policy.budget), policy)
    freed = set()
    for decision in found:
        for case in map(row, decision.marker.covers):
            if case.device in policy.ci_devices and not still_held(decision, case):
                assert decision.marker.about is About.TIME and not decision.marker.obstacle
                assert measured_to_fit(case.id, rows, policy.budget)
                assert not any(still_held(d, case) for d in found if d.marker.candidate and case.id in d.marker.covers)
                freed.add(case.id)
    assert freed == {case for d in found if d.verdict is not Verdict.SWITCH for case in d.enables}
    if policy.total_budget:
        times = [
            max(r.worst for r in rows if r.id == case and r.engine == "torch" and r.outcome != "skipped")
            for case in freed
        ]
        assert sum(times) <= policy.total_budget + 1e-9


def scan(markers, truth, cases, policy):
    """What a scan with one worker would measure."""
    evidence = Evidence([row(name, **NOT_RUN) for name in NAMES], policy.budget)
    plan, rows = Plan(markers, evidence, policy, Engine.TORCH), []
    for case in plan.order(cases):
        if plan.needs(case):
            rows.append(truth[case.id])
            plan.record(rows[-1])
    return rows


@given(marker_sets(), st.sets(st.sampled_from(NAMES)), POLICIES, st.integers(1, 4))
def test_stopping_early_and_sharding_lose_no_edit(markers, slow, policy, count):
    truth = {name: row(name, 9.0, "timeout") if name in slow else row(name) for name in NAMES}
    parts = [shards.take(markers, NAMES, index, count, {})[0] for index in range(1, count + 1)]
    assert sorted(case for part in parts for case in part) == sorted(NAMES)

    def edits(rows):
        evidence = Evidence([*(row(name, **NOT_RUN) for name in NAMES), *rows], policy.budget)
        return [d.enables for d in decide(markers, evidence, policy)]

    whole = edits(truth.values())
    assert edits(scan(markers, truth, NAMES, policy)) == whole
    assert edits([r for part in parts for r in scan(markers, truth, part, policy)]) == whole


def test_a_marker_that_cannot_narrow_stops_at_its_likely_slowest_case():
    rows = [replace(row(name, **NOT_RUN), weight=len(name)) for name in NAMES]
    plan = Plan([marker(rows, axes=())], Evidence(rows, 1.0), Policy(), Engine.TORCH)
    first, *rest = plan.order(NAMES)
    assert first.id == "a/cuda/complex128"
    plan.record(row(first.id, **SLOW))
    assert not any(map(plan.needs, rest))


def test_a_wrong_gradient_in_the_inventory_is_broken_unless_full_mode_passes():
    def verdict(**measured):
        rows = [replace(row("a/cpu/float64", **measured), id="a (full mode)")]
        pin = marker(rows, axes=(), action="fast_mode", about=About.OTHER, review=True, hides="a")
        return decisions([pin], rows, ci_devices=("cpu",))[0].verdict

    assert (verdict(**SLOW), verdict()) == ("broken", "review")


def test_shards_are_balanced_by_earlier_durations():
    seconds = dict.fromkeys(NAMES, 1.0) | {NAMES[3]: 7.0}
    assert shards.take([], NAMES, 1, 2, seconds)[0] == {NAMES[3]}
