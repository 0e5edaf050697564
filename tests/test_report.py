import io
import re

import msgspec
import pytest
from expecttest import assert_expected_inline
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from msgspec.structs import replace

from gradaudit.common.errors import InputError
from gradaudit.common.records import Cause
from gradaudit.common.sites import Site, Weakness, add, explain
from gradaudit.render import terminal
from gradaudit.render.document import COMMENT_LIMIT
from gradaudit.render.table import Table, printable, to_markdown
from gradaudit.scan import results_file
from gradaudit.scan.conclude import conclude
from gradaudit.scan.merge import merge
from gradaudit.scan.records import Patch, Policy
from gradaudit.scan.report import markdown
from gradaudit.targets.records import TargetSpec
from tests.helpers import ROOT, wait_for
from tests.records import conclusion, marker, results, row


def example_results():
    quick = [
        row("fft.fft/cpu/float64", 0.251),
        row("fft.fft/cpu/complex128", 0.562),
        row("fft.rfft/cpu/float64", 0.234),
    ]
    slow = [row("pool/cpu/float64", 1.0, "timeout"), row("pool/cpu/float64", 0.02, engine="gradaudit")]
    wrong = [
        row(
            "bad/cuda/float64",
            outcome="fail",
            cause=Cause.WRONG_GRADIENT,
            message="Jacobian mismatch",
            environment="m2",
        )
    ]
    return results([marker(quick, 3), marker(slow, 7), marker(wrong, 9)], quick + slow + wrong)


def test_the_report():
    assert_expected_inline(
        markdown.render(conclusion(example_results())),
        """\
## Gradient checks in db.py:op_db

- 1 case failed.
- 1 marker can go or shrink. That brings back 3 cases, and adds 1.05 s to CI.
- gradaudit's checker makes the cases of 1 more marker strict: they take 0 s today, and 0.02 s with it.

### Failures

| Case | Checker | Outcome | Message |
|---|---|---|---|
| bad/cuda/float64 | torch | fail (B) | Jacobian mismatch |

### Markers

| Verdict | Place | On | Reason | Cases | Worst, torch | Worst, gradaudit | Note |
|---|---|---|---|---|---|---|---|
| broken | db.py:9 | ops | too slow | 1 |  |  | `bad/cuda/float64: fail with torch's checker` |
| remove | db.py:3 | ops | too slow | 3 | 0.562 s (A) |  |  |
| switch | db.py:7 | ops | too slow | 1 | > 1 s (A) | 0.020 s (A) |  |

Verdicts: 1 broken, 1 remove, 1 switch.

### Seconds for gradgrad on cpu, full mode, machine A

| Op | complex128 | float64 |
|---|--:|--:|
| fft.fft | 0.562 | 0.251 |
| fft.rfft | - | 0.234 |
| pool | - | > 1 |

### Seconds for gradgrad on cuda, full mode, machine B

| Op | float64 |
|---|--:|
| bad | fail |

### Seconds for gradgrad on cpu, gradaudit's checker, machine A

| Op | float64 |
|---|--:|
| pool | 0.020 |

### Machines

| Machine | Hardware | System | Python | torch | gradaudit | Threads |
|---|---|---|---|---|---|---|
| A | Laptop |  |  | `2.13.0+cpu` |  | 1 |
| B | GPU box |  |  |  |  |  |

A case fits when three runs pass, each within 1 s. Times are the slowest run. The verdicts are for a CI that runs on cpu and cuda. To repeat:

```sh
gradaudit scan db.py:op_db
```
""",
    )


def test_a_long_report_fits_a_comment_and_says_what_it_left_out():
    rows = [row(f"op{n}/cpu/float64") for n in range(3000)]
    broken = row("last/cpu/float64", outcome="fail")
    text = markdown.render(
        conclusion(results([marker([r], n) for n, r in enumerate([*rows, broken])], [*rows, broken]))
    )
    assert 0.9 * COMMENT_LIMIT < len(text) <= COMMENT_LIMIT
    assert "more rows are left out" in text and "| broken |" in text and text.endswith("```\n")


@given(st.text(st.sampled_from("a |`\\<>[]()*_&;#@!~\n\x1b/:."), max_size=12))
@example("<img src=x> | [a](b) `` &amp;")
def test_any_text_stays_text_in_a_table(text):
    tokens = (
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(to_markdown(Table("T", "ab", [[text, "z"]])))
    )
    *_, cell, last = (token for token in tokens if token.type == "inline")
    assert {child.type for child in cell.children} <= {"text", "code_inline"}
    assert ("".join(child.content for child in cell.children), last.content) == (printable(text), "z")


def test_a_terminal_gets_no_markup_or_escapes_from_a_test_id(monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr("sys.stdout", screen)
    terminal.show(Table("T", ["Test"], [["a[red]b[/]:smile:\x1b[2J"]]))
    assert "a[red]b[/]:smile:\\x1b[2J" in re.sub(r"\x1b\[[\d;]*m", "", screen.getvalue())


def test_the_chart_is_a_png_with_a_row_per_marker():
    chart = pytest.importorskip("gradaudit.scan.report.chart", exc_type=ImportError)
    rows = [row(f"op{n}/cpu/float64") for n in range(9)]
    few, many = (
        chart.draw(conclusion(results([marker([r], n, subject="$x^") for n, r in enumerate(rows[:size])], rows)))
        for size in (0, 9)
    )
    assert few.startswith(b"\x89PNG") and int.from_bytes(many[20:24], "big") > int.from_bytes(few[20:24], "big")


def test_merging_keeps_every_measurement_and_all_that_any_machine_saw_covered():
    cpu, gpu = row("a/cpu/float64"), row("a/cuda/float64", environment="m2")
    waiting = row(gpu.id, outcome="not_run")
    merged = merge({"a": results([marker([cpu])], [cpu, waiting]), "b": results([marker([gpu])], [gpu, cpu])})
    assert merged.cases == [cpu, gpu]
    assert list(merged.markers[0].covers) == [cpu.id, gpu.id]


def test_two_lists_of_one_module_do_not_merge():
    whole, spelt, smoke = (results([], [], target=TargetSpec(n, ".")) for n in ("db.py:op_db", "a.db:op_db", "db.py:b"))
    assert merge({"a": whole, "b": spelt}).target == whole.target
    with pytest.raises(InputError, match="different targets"):
        merge({"a": whole, "b": smoke})


def test_the_report_shows_every_marker_that_the_patch_edits():
    rows = [row("a/cpu/float64")]
    found = conclude(results([marker(rows, in_scope=False)], rows, policy=Policy(ci_devices=("cpu",))), None)
    assert found.decided == found.edits(Patch.UNSKIP) != []


def test_piped_progress_is_a_line_now_and_then(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "QUIET_SECONDS", 0.01)
    with terminal.progress() as progress:
        progress("Timing", 40, 1000)
        wait_for(lambda: "Timing: 40 of 1,000" in capsys.readouterr().err)
    assert not capsys.readouterr().out


def test_a_check_that_was_not_reached_says_what_its_cases_came_to():
    ran, missed = Site(file="a", line=1, runs=1), Site(file="a", line=1, missed=1, missed_for="another_check")
    assert explain(add(ran, missed), Weakness.NEVER_RAN).endswith("cases, which make another check")
    assert explain(add(ran, add(missed, replace(missed, missed_for=""))), Weakness.NEVER_RAN).endswith("cases")
    assert explain(replace(missed, missed_for="a_failure"), Weakness.NEVER_RAN).endswith("the test fails before it")


def test_a_file_of_format_1_opens_whole():
    """The fixture is a released format: add a new one beside it rather than change it."""
    found = results_file.load(ROOT / "tests/data/results-format-1.json")
    assert found == replace(example_results(), markers=found.markers)
    assert [d.verdict for d in conclusion(found).decisions] == ["remove", "switch", "broken"]


@pytest.mark.parametrize(
    ("outcome", "message", "more", "cause", "verdict"),
    [
        ("skipped", "needs a GPU", {}, "skips_without_gpu", "remove"),
        ("skipped", "no scipy", {}, None, "unproven"),
        ("skipped", "needs a GPU", {"from_log": True}, "unconfirmed", "unproven"),
        ("skipped", "failed once, then passed in a fresh process: cuda differs", {}, "flaky", "unproven"),
        ("skipped", "could break later tests: it leaves grad mode changed", {}, "leaks_state", "unproven"),
        ("fail", "GradcheckError: Jacobian mismatch for output 0", {}, "wrong_gradient", "broken"),
        ("not_run", "left out by the filters", {}, "filtered", "unproven"),
        ("not_run", "t.py:3 holds it too", {}, "held_elsewhere", "unproven"),
    ],
)
def test_a_released_file_gets_the_causes_that_it_lacks(tmp_path, outcome, message, more, cause, verdict):
    rows = [row("t/cpu/", outcome=outcome, check="", message=message, **more), row("t/cuda/", check="")]
    written = msgspec.to_builtins(results([marker(rows, axes=())], rows, kind="suite"))
    (tmp_path / "now.json").write_bytes(msgspec.json.encode(written))
    assert results_file.load(tmp_path / "now.json").cases[0].cause is None  # today's messages are never read
    del written["revision"]
    for case in written["cases"]:
        del case["cause"]
    (tmp_path / "released.json").write_bytes(msgspec.json.encode(written))
    found = results_file.load(tmp_path / "released.json")
    assert (found.cases[0].cause, conclusion(found).decisions[0].verdict) == (cause, verdict)
