"""What a collected test says about itself."""

import pytest

TAG = "gradaudit_marker"  # the mark that ties a test to a marker, by the marker's number


def tags(item: pytest.Item) -> set[int]:
    return {mark.args[0] for mark in item.iter_markers(TAG)}


def parameters(item: pytest.Item) -> dict[str, object]:
    return dict(item.callspec.params) if hasattr(item, "callspec") else {}


def without_parameters(item: pytest.Item) -> str:
    """Gives the node id that it shares with the other cases of its test."""
    return item.nodeid.partition("[")[0]
