"""The built-in database: its gradient checks, and what it promises to cover."""

import inspect
from fnmatch import fnmatch

import pytest
import torch
import torch.nn.functional as F

from gradaudit import Make, make_tests
from gradaudit.ops.checks import PLAIN_CHECKS
from gradaudit.ops.dtypes import DOUBLE_DTYPES, LOW_DTYPES
from opinfos import op_db

test_gradients = make_tests(op_db)

NAMES = [op.name for op in op_db]
# The variants that show a fault have one sample, chosen for it.
ORDINARY = [op for op in op_db if all(marker.action != "xfail" for marker in op.markers)]


def each(ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.name)


def matching(pattern):
    ops = [op for op in ORDINARY if fnmatch(op.name, pattern)]
    assert ops, f"no op matches {pattern}"
    return ops


def samples(op, dtype=None):
    return list(op.samples(Make("cpu", dtype or op.dtypes[0])))


def test_has_at_least_sixty_ops_with_unique_names():
    assert len(set(NAMES)) == len(NAMES) >= 60


def test_has_every_transform_and_shift():
    functions = [name for name in dir(torch.fft) if "fft" in name and "freq" not in name and name[0] != "_"]
    assert {name for name in NAMES if name.startswith("fft.")} == {f"fft.{name}" for name in functions}
    assert {"stft", "istft"} <= set(NAMES)


@pytest.mark.parametrize("pattern", ["[!_]*pool[123]d", "conv[123]d", "conv_transpose[123]d"])
def test_has_the_family_in_every_dimension(pattern):
    expected = {f"nn.functional.{name}" for name in dir(F) if fnmatch(name, pattern)}
    assert expected and expected <= set(NAMES)


def test_has_every_interpolation_mode():
    documented = inspect.getdoc(F.interpolate).partition("mode (str)")[2].partition("Default")[0]
    reached = {s.kwargs["mode"] for op in matching("*.interpolate.*") for s in samples(op)}
    assert reached == set(documented.split("'")[1::2])


def test_has_every_padding_mode():
    reached = {s.kwargs["mode"] for op in matching("*.pad.*") for s in samples(op)}
    assert reached == {"constant", "reflect", "replicate", "circular"}


@each(op_db)
def test_claims_every_check(op):
    # torch has a formula for each; where one is wrong, an expected failure says so.
    assert tuple(op.checks) == PLAIN_CHECKS


@each(op_db)
@pytest.mark.parametrize("name", DOUBLE_DTYPES)
def test_claims_exactly_the_dtypes_that_torch_takes(op, name):
    dtype = getattr(torch, name)

    def runs(sample):
        try:
            op.function(sample.input, *sample.args, **sample.kwargs)
        except (RuntimeError, TypeError):
            return False
        return True

    assert all(map(runs, samples(op, dtype))) == (dtype in op.dtypes)


@each(op_db)
def test_samples_build_in_low_precision(op):
    for low, double in LOW_DTYPES.items():
        if getattr(torch, double) in op.dtypes:
            dtype = getattr(torch, low)
            assert {(s.input.dtype, s.input.requires_grad) for s in samples(op, dtype)} == {(dtype, True)}


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("fft.*fft", "n dim norm"),
        ("fft.*fft[2n]", "s dim norm"),
        ("fft.*shift", "dim"),
        ("*stft", "hop_length win_length window center normalized onesided"),
        ("*.max_pool?d", "stride padding dilation ceil_mode return_indices"),
        ("*.avg_pool?d", "stride padding ceil_mode count_include_pad"),
        ("*.avg_pool[23]d", "divisor_override"),
        ("*.lp_pool?d", "stride ceil_mode"),
        ("*.fractional_*", "output_size output_ratio"),
        ("*.max_unpool?d", "stride padding output_size"),
        ("*.conv*", "stride padding dilation groups"),
        ("*.conv_transpose?d", "output_padding"),
        ("*.interpolate.*", "size scale_factor"),
        ("*.interpolate.*linear", "align_corners"),
        ("*_antialias", "antialias align_corners"),
    ],
)
def test_samples_reach_the_options(pattern, options):
    for op in matching(pattern):
        reached = {name for sample in samples(op) for name in sample.kwargs}
        assert set(options.split()) <= reached, op.name


@each(ORDINARY)
def test_samples_reach_a_noncontiguous_input(op):
    assert any(not sample.input.is_contiguous() for sample in samples(op))


@pytest.mark.parametrize(
    "pattern",
    ["*pool[23]d", "*.conv*[23]d", "*.interpolate.[!l]*", "*.pad.*", "*.batch_norm", "*.layer_norm"],
)
def test_samples_reach_a_channels_last_input(pattern):
    def channels_last(tensor):
        return tensor.ndim > 3 and tensor.movedim(1, -1).is_contiguous() and not tensor.is_contiguous()

    for op in matching(pattern):
        assert any(channels_last(sample.input) for sample in samples(op)), op.name
