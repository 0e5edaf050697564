"""Arguments survive the trip to `fuzz.json`, and to source code."""

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradaudit import Make
from gradaudit.fuzz.records import Value
from gradaudit.fuzz.worker import values
from gradaudit.fuzz.worker.reproduction import _wrapped
from gradaudit.source.literals import string
from gradaudit.strategies import shapes, tensors
from gradaudit.tensors.trees import map_tensors

TENSORS = st.tuples(
    st.sampled_from([torch.float64, torch.complex128, torch.int64, torch.bool, torch.bfloat16]),
    st.integers(0, 4).flatmap(lambda ndim: shapes(ndim, low=0, most=40)),
).flatmap(lambda pair: tensors(Make("cpu", pair[0]), pair[1], requires_grad=False))
ATOMS = st.one_of(
    st.sampled_from([None, True, ..., torch.float32, torch.channels_last, torch.device("cpu"), torch.Size([2])]),
    st.integers() | st.floats() | st.complex_numbers() | st.text() | st.slices(5),
    st.just("long, 'quoted' \"text\", " * 9),
)
ARGUMENTS = st.recursive(
    ATOMS | TENSORS,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


def shown(value):
    return repr(map_tensors(value, lambda t: (t.dtype, t.shape, t.stride(), t.is_conj(), t.resolve_conj().tolist())))


@settings(max_examples=80)
@given(ARGUMENTS)
def test_round_trips(value):
    encoded = msgspec.json.decode(msgspec.json.encode(values.encode(value)), type=Value)
    assert shown(values.decode(encoded, "cpu", None)) == shown(value)

    lines = []

    def name(tensor):
        lines.extend(values.tensor_source(tensor, variable := f"x{len(lines)}", "cpu"))
        return variable

    lines.append(f"value = [{values.source(encoded, name)}]")
    exec("\n".join(_wrapped(lines)), scope := {"torch": torch})
    assert shown(scope["value"]) == shown([value])


@given(st.text())
def test_text_stays_text(text):
    assert eval(string(text)) == text


@pytest.mark.parametrize("value", [[print], torch.eye(2).to_sparse()])
def test_refuses_what_it_cannot_write(value):
    with pytest.raises(values.NotData):
        values.encode(value)
