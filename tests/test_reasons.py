import pytest

from gradaudit.source.reasons import classify, describes_slow_tests, is_slow_name
from tests.helpers import ROOT

LABELLED = [line.split("\t") for line in (ROOT / "tests/data/reasons.tsv").read_text("utf-8").splitlines()[1:]]
TIME = [
    "Takes ages",
    "too slow",
    "gradgrad is quite slow",
    "the second-order check needs minutes on CI",
    "the second-order check needs\nminutes on CI",
    "the full Jacobian takes too long",
    "This test takes almost 2 hours to run!",
    "takes ~40s",
    "Runs very slowly on slow gradcheck - alternatively reduce input sizes",
    "TODO Benchmark again with the new implementation\nRuns very slowly on slow-gradcheck for complex.",
    "Takes too long time (but works)",
    "These tests take a very long time to compute",
    "slow on CPU and CUDA",
    "times out in CI",
    "too slow for sparse attention",
    "too slow on Travis",
    "too slow in unit tests",
    "need --runslow option to run",
    "set RUN_SLOW=1 to run",
    "fast mode to save time",
    "This test is very slow (about 2 min)",
    "Slow test, run manually",
    "exceeds CI time limit",
    "Very slow due to numerical gradient computation",
    "gradcheck is too slow for this op in CI",
    "Disabled to keep CI fast",
]
MIXED = [
    "too slow and flaky",
    "slow, needs a license server",
    "too slow; the reference data is gone",
    "the solver was rewritten\ntoo slow",
    "takes ages and runs out of memory",
    "Runs very slowly\nhttps://github.com/pytorch/pytorch/issues/80411",
    "slow on Windows",
    "slow, and doesn't work",
    "not slow any more",
    "sometimes hangs for minutes",
    "slow convergence",
    "Faster R-CNN head is being reworked",
    "the timeout argument has gone",
    "too slow because it overwrites the shared checkpoint",
    "too slow, see #123",
    "too slow on AMD",
    "too slow with torch 1.13",
    "too slow on the cluster",
    "leaves anomaly mode on which makes later tests slow",
    "Expected values come from the script that is very slow",
]
OTHER = [
    "",
    "slow_conv3d is not implemented for this dtype",
    "This test is flaky under slow gradcheck, likely due to rounding issues",
    "differs in slow mode",
    "we can't skip on runtime arch support",
    "CUDA runs out of memory",
    "the input is too long for this kernel",
    "second order is unsupported",
    "the op takes 2 tensors",
]


@pytest.mark.parametrize(
    ("text", "about"), [*((t, "time") for t in TIME), *((t, "mixed") for t in MIXED), *((t, "other") for t in OTHER)]
)
def test_reason(text, about):
    assert classify(text) == about


def test_no_other_reason_counts_as_time():
    assert [text for label, text in LABELLED if label != "time" and classify(text) == "time"] == []


def test_most_reasons_about_time_are_recognised():
    texts = [text for label, text in LABELLED if label == "time"]
    missed = [text for text in texts if classify(text) != "time"]
    assert len(missed) <= 20, missed


@pytest.mark.parametrize("joint", [", ", "; ", " and ", " because ", "\n", " - "])
def test_a_second_reason_is_never_hidden_by_time(joint):
    # These give no reason at all.
    others = {text for label, text in LABELLED if label == "other"} - {"TODO", "run manually", "skipped by default"}
    texts = [joint.join(pair) for other in others for pair in (("too slow", other), (other, "too slow"))]
    assert [text for text in texts if classify(text) == "time"] == []


def test_a_slow_name_leaves_the_comment_free_to_describe_the_test():
    assert classify("checks the gradient of the kernel", named_slow=True) == "time"
    for harmless in ("not run by default", "not a power of two", "needs minutes", "tests that require --runslow"):
        assert classify(harmless, named_slow=True) == "time"
    for condition in ("fails on some seeds", "needs the ImageNet dataset", "not thread safe, must run serially"):
        assert classify(condition, named_slow=True) == "mixed"


def test_names():
    assert all(map(is_slow_name, ["slow", "slowTest", "very_slow", "expensive", "long_running"]))
    assert not any(map(is_slow_name, ["slow_conv3d", "not_slow", "grad", "along", "fast"]))


def test_descriptions_of_marks():
    assert describes_slow_tests("tests that take minutes, run every night")
    assert describes_slow_tests("marks tests as slow (deselect with '-m \"not slow\"')")
    assert not describes_slow_tests("Marks tests which perform 'gradcheck' evaluations, this can be slow.")
    assert not describes_slow_tests("tests that finish in under two seconds")
