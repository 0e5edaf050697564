"""Which calls are kept, of those that a suite makes."""

from itertools import product

import pytest
import torch

from gradaudit.cover import journal
from gradaudit.cover.worker.recorder import Recorder
from gradaudit.cover.worker.snapshot import Snapshot
from gradaudit.source.backwards import Backward
from gradaudit.watch.taps import Form, Sighting, Tap


class Op(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, first, second: x)


@pytest.fixture
def kept(tmp_path):
    """Shows calls to a recorder, each as a length and two options, and gives back those that it keeps."""

    def record(calls):
        recorder, tap = Recorder(journal.EventLog(tmp_path)), Tap(Form.FUNCTION, "Op", Backward("op.py", 1, "Op"))
        for length, *options in calls:
            recorder(Sighting(tap, Op, (torch.ones(length), *options), {}))
        snapshots = [Snapshot.load(tmp_path / event.file) for event in journal.events(tmp_path)]
        return [(len(x), *options) for x, *options in (each.given(each.tensors).args for each in snapshots)]

    return record


@pytest.mark.parametrize("spelt", [str, lambda edge: [edge], lambda edge: {"edge": edge}])
@pytest.mark.parametrize("outer", range(3))
def test_every_pair_of_options_in_a_grid_is_kept_at_a_size_that_shows_something(kept, outer, spelt):
    grid = product([1, 2, 4, 5, 6], range(6), map(spelt, ["wrap", "mirror", "zero"]))
    found = kept(sorted(grid, key=lambda call: str(call[outer])))
    assert len({(degree, str(edge)) for length, degree, edge in found if length > 2}) == 18 and len(found) < 60


def test_an_option_is_kept_at_each_order_of_size(kept):
    assert {(100, 2, None), (5, 2, None)} <= set(kept(product([5, 100], range(3), [None])))


def test_neither_trivial_calls_nor_pairs_take_the_place_of_a_late_option(kept):
    early = list(product([1, 5, 100], "abcdefghijkl", "abcdefghijkl"))
    found = kept([*early, (5, "late", "a")])
    assert found[-1] == (5, "late", "a") and len(found) <= 128


def test_a_call_under_other_settings_is_new(kept):
    def calls():
        yield from [(5, 0, 0)] * 100
        with torch.autocast("cpu"):
            yield 5, 0, 0

    assert len(kept(calls())) == 2
