"""Nested arguments and strides. The first tests fail when torch changes a private name."""

from collections import namedtuple

import torch
from hypothesis import given
from hypothesis import strategies as st

from gradaudit.tensors import trees
from gradaudit.tensors.binding import Binding
from gradaudit.tensors.strides import copy_with_strides, extent
from gradaudit.tensors.torch_private import base_of, schema_of


def test_trees_flatten_and_nest_again():
    tree = ([1], {"a": 2})
    leaves, nest = trees.flatten(tree)
    assert (trees.paths(tree), leaves, trees.leaves(tree)) == (["[0][0]", "[1]['a']"], [1, 2], [1, 2])
    assert nest([3, 4]) == ([3], {"a": 4})


def test_a_view_knows_its_base_and_an_op_its_schema():
    @torch.library.custom_op("gradaudit_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    x = torch.ones(2)
    assert base_of(x[:1]) is x and base_of(x) is None
    assert [schema_of(op).arguments[0].name for op in (torch.ops.aten.sin, twice)] == ["self", "x"]
    assert schema_of(torch.sin) is None


def test_finding_and_mapping_reach_the_same_tensors():
    x = torch.ones(2)
    tree = [namedtuple("Pair", "a b")(x, 1), {"top": x.max(0)}, torch.Size([2])]
    mapped = trees.map_tensors(tree, torch.zeros_like)
    assert [t.count_nonzero() for t in trees.tensors_in(mapped)] == [0] * len(trees.tensors_in(tree)) == [0] * 3
    assert mapped[0].b == 1 and type(mapped[2]) is torch.Size


def test_results_are_found_in_subclasses_of_containers():
    class Output(dict):
        pass

    x = torch.ones(1)
    assert trees.tensors_returned((Output(y=[x]), torch.Size([2]))) == [x]


def test_a_tensor_that_is_given_twice_stays_one():
    x, constant, new = torch.ones(1, requires_grad=True), torch.ones(1), torch.zeros(1)
    binding = Binding.nested([x, {"c": constant, "x": x}])
    first, rest = binding.given([new])
    assert binding.places == [0] and first is rest["x"] is new and rest["c"] is constant


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9)), max_size=3), st.booleans())
def test_a_copy_has_the_strides_unless_elements_may_share_memory(dims, other_values):
    shape, strides = [size for size, _ in dims], [stride for _, stride in dims]
    like = torch.arange(100.0).as_strided(shape, strides)
    values = -like.contiguous() if other_values else like
    copy = copy_with_strides(values, like=like if other_values else None)
    assert torch.equal(copy, values) and copy.data_ptr() != values.data_ptr() and extent(copy) is not None
    if extent(like) is not None:
        assert like.unique().numel() == like.numel()
        assert all(size == 1 or new == old for size, new, old in zip(shape, copy.stride(), strides, strict=True))
