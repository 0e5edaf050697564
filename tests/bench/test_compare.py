"""Judging two runs, and the command that does it."""
# ruff: noqa: E501  (snapshots)

import codecs
import json
from itertools import combinations
from pathlib import Path

import pytest
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st

from gradaudit.bench import records
from gradaudit.bench import run as bench_run
from gradaudit.bench.verdicts import alpha, can_tell, enough_processes, judge, p_value
from gradaudit.cli.options import percent
from gradaudit.common import store
from gradaudit.common.errors import InputError
from gradaudit.common.records import Outcome
from tests import helpers
from tests.bench.rows import STEADY, row, run

FORMAT_1 = Path(__file__).with_name("format-1.json")
times = st.lists(st.floats(0.5, 2), min_size=1, max_size=12)


def verdict(before, after, min_change=0.15):
    (change,) = judge(run(before), run(after), min_change)
    return f"{change.verdict}: {change.note}".removesuffix(": ")


@pytest.fixture
def compare(tmp_path, capsys):
    def compare(before, after, min_change="15%"):
        store.save(before, tmp_path / "before.json")
        store.save(after, tmp_path / "after.json")
        return bench_run.compare(
            tmp_path / "before.json", tmp_path / "after.json", percent("--min-change", min_change)
        ), capsys.readouterr().out

    return compare


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (row(), "unchanged"),
        (row(scale=1.3), "slower"),
        (row(scale=0.7), "faster"),
        (row(scale=1.1), "unchanged"),  # significant, but small
        (row(samples=(0.9, 0.9, 0.9, 0.9, 1.4, 1.4, 1.4, 1.4, 1.4, 1.4)), "unsure: too noisy"),  # the reverse
        (row(samples=(1.05, *[1.4] * 9)), "unsure: too noisy"),  # it can still be as fast as it was
        (row(samples=(*STEADY[:8], 9, 30)), "unchanged"),
        (row(scale=1.3, samples=(1,)), "unsure: too few processes"),
        (row(scale=1.5, machine=1.9), "unsure: the machine itself was slower too"),
        (row(scale=0.6, machine=0.55), "unsure: the machine itself was faster too"),
        (row(machine=0.6), "unsure: the machine itself was faster, which may hide a slowdown"),
        (row(scale=3, machine=1.9), "slower"),
        (row(scale=1.3, machine=0.6), "slower"),
        (row(scale=1.3, kernel="slow_sin"), "slower: kernel sin is now slow_sin"),
        (row(scale=2, inputs="float32[16]"), "unsure: the inputs differ"),
        (row(samples=(), outcome=Outcome.NOT_RUN), "unsure: the run was interrupted"),
        (row(samples=(), outcome=Outcome.SKIPPED, message="no kernel"), "removed: no kernel"),
        (row(samples=(), outcome=Outcome.TIMEOUT, message="killed"), "broken: killed"),
        (row(outcome=Outcome.CRASH, message="in the last round"), "broken: in the last round"),
    ],
)
def test_verdicts(after, expected):
    assert verdict(row(), after) == expected


def test_another_python_does_not_pass_for_a_slower_machine():
    (change,) = judge(run(row()), run(row(scale=1.3, machine=1.3), python="3.10.0"), 0.15)
    assert change.verdict == "slower"


@given(st.integers(1, 5), st.integers(1, 5), st.randoms(use_true_random=False))
def test_p_is_the_share_of_orders_that_are_as_extreme(m, n, random):
    def disorder(fast):
        return sum(a > b for a in fast for b in set(range(m + n)) - set(fast))

    orders = list(combinations(range(m + n), m))
    fast = random.choice(orders)
    expected = sum(disorder(other) <= disorder(fast) for other in orders) / len(orders)
    assert p_value(fast, sorted(set(range(m + n)) - set(fast))) == pytest.approx(expected)


def test_ties_are_no_evidence():
    assert p_value([1] * 10, [1] * 10) == 1


@given(st.integers(1, records.MAX_CASES))
def test_the_advised_number_of_processes_is_the_fewest_that_can_tell(cases):
    enough, fewer = (row(samples=[1] * (enough_processes(cases) - less)) for less in (0, 1))
    assert can_tell(enough, enough, alpha(cases)) and not can_tell(fewer, fewer, alpha(cases))


def test_one_case_among_many_needs_stronger_evidence():
    others, before = [row(f"op{n}") for n in range(70)], row(samples=STEADY[:5])
    after = row(scale=1.3, samples=STEADY[:5])
    assert verdict(before, after) == "slower"
    assert judge(run(before, *others), run(after, *others), 0.15)[0].note == "too few processes"
    assert judge(run(row(), *others), run(row(scale=1.3), *others), 0.15)[0].verdict == "slower"


@given(times, times, st.floats(0.01, 1))
def test_slower_one_way_is_faster_the_other(a, b, min_change):
    there, back = (
        verdict(row(samples=a), row(samples=b), min_change),
        verdict(row(samples=b), row(samples=a), min_change),
    )
    assert (there == "slower") == (back == "faster")


@given(times, st.randoms(use_true_random=False), st.floats(0, 1))
def test_the_same_samples_never_regress(samples, random, min_change):
    shuffled = random.sample(samples, len(samples))
    assert verdict(row(samples=samples), row(samples=shuffled), min_change) != "slower"


def test_the_table(compare):
    before = run(row("same"), row("slow"), row("quick"), row("gone"), row("dead"))
    dead = row("dead", samples=(), outcome=Outcome.CRASH, message="Segmentation fault")
    status, text = compare(before, run(row("same"), row("slow", 1.3), row("quick", 0.5), row("new"), dead))
    assert status == 1
    assert_expected_inline(
        text,
        """\
## Benchmarks, before and after

**2 regressions**: 1 broken, 1 slower, 1 faster, 1 added, 1 removed, 1 unchanged. In every row: device cpu, dtype float32, autocast off, threads 1.

### Cases

| Op | Point | Mode | Backend | Verdict | Note | Before | After | Change | p |
|---|---|---|---|---|---|--:|--:|--:|--:|
| dead | `n=8` | train | native | **broken** | Segmentation fault | 1.00 ms (2%) | crash | - | - |
| slow | `n=8` | train | native | **slower** |  | 1.00 ms (2%) | 1.30 ms (2%) | +30.0% | 5.4e-06 |
| quick | `n=8` | train | native | faster |  | 1.00 ms (2%) | 500 us (2%) | -50.0% | 5.4e-06 |
| new | `n=8` | train | native | added |  | - | 1.00 ms (2%) | - | - |
| gone | `n=8` | train | native | removed |  | 1.00 ms (2%) | - | - | - |
| same | `n=8` | train | native | unchanged |  | 1.00 ms (2%) | 1.00 ms (2%) | +0.0% | 0.78 |

### Machines

| Machine | Hardware | System | Python | torch | gradaudit |
|---|---|---|---|---|---|
| before, cpu | Some CPU, 8 cores | Linux x86_64 | 3.12.0 | 2.13.0 | 0.1.0 |
| after, cpu | Some CPU, 8 cores | Linux x86_64 | 3.12.0 | 2.13.0 | 0.1.0 |

A time is the median over fresh processes, with their interquartile range. A case is slower or faster if both the medians and the fastest samples differ by 15% or more, beyond any change in the machine's own speed, and a one-sided Mann-Whitney test gives p <= 0.01.
""",
    )


def test_added_removed_and_faster_cases_do_not_fail(compare):
    status, text = compare(run(row("gone"), row("quick")), run(row("new"), row("quick", 0.5)))
    assert status == 0
    assert "**No regression**: 1 faster, 1 added, 1 removed." in text


@pytest.mark.parametrize("axis", [{"threads": 4}, {"autocast": "bfloat16"}, {"asked": "native"}, {"mode": "plain"}])
def test_only_like_is_compared_with_like(compare, axis):
    status, text = compare(run(row()), run(row(scale=9, **axis)))
    assert status == 0 and "1 added, 1 removed" in text and "Nothing was compared" in text


def test_different_machines_and_interrupted_runs_are_called_out(compare):
    status, text = compare(run(row()), run(row(scale=3), hardware="Other CPU", complete=False))
    assert status == 0 and "slower, but on another machine" in text
    assert "**Different machines**" in text and "Other CPU" in text
    assert "**The run after was interrupted**" in text


def test_min_change(compare):
    assert [compare(run(row()), run(row(scale=1.1)), size)[0] for size in ("5%", "12.5 %")] == [1, 0]
    with pytest.raises(InputError, match="--min-change takes a percentage"):
        compare(run(row()), run(row()), "0.1")


def test_runs_that_could_never_fail_are_refused(compare):
    with pytest.raises(InputError, match="--processes 5"):
        compare(run(row(samples=STEADY[:3])), run(row(scale=9, samples=STEADY[:3])))


def test_users_text_stays_text(compare):
    _, text = compare(run(), run(row("a|b <img src=x> @all\n\x1b[2J")))
    assert "| `a\\|b <img src=x> @all \\x1b[2J` |" in text


def test_format_1_still_opens():
    bench = records.load(FORMAT_1)
    assert [case.mode for case in bench.cases if case.timed] == ["no_grad", "train"]
    assert [finding.kind for finding in bench.findings] == ["unused_buffer"]


def edited(change):
    data = json.loads(FORMAT_1.read_text())
    change(data)
    return json.dumps(data).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (FORMAT_1.read_bytes()[:300], "damaged"),
        (edited(lambda data: data.update(format=2)), "Upgrade gradaudit"),
        (edited(lambda data: data.update(kind="opinfo")), "not this command's kind"),
        (edited(lambda data: data["cases"][0].update(seconds=[0])), r"cases\[0\].seconds"),
        (edited(lambda data: data["cases"][0].update(seconds=[1] * 101)), "length <= 100"),
        (edited(lambda data: data["cases"].append(data["cases"][0])), "twice"),
    ],
    ids=["empty", "cut", "newer", "scan", "zero", "long", "twice"],
)
def test_bad_files_are_refused(tmp_path, content, message):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        records.load(tmp_path / "bad.json")


def test_the_command_reads_a_windows_file_and_needs_no_torch(tmp_path):
    def slow_down(data):
        data["cases"][0]["seconds"] = [2 * seconds for seconds in data["cases"][0]["seconds"]]

    (tmp_path / "after.json").write_bytes(codecs.BOM_UTF8 + edited(slow_down).replace(b", ", b",\r\n", 1))
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    done = helpers.gradaudit("compare", FORMAT_1, "after.json", cwd=tmp_path, status=1)
    assert "**1 regression**: 1 slower, 1 unchanged." in done.stdout
    assert "Cannot read none.json" in helpers.gradaudit("compare", "none.json", FORMAT_1, cwd=tmp_path, status=2).stderr
