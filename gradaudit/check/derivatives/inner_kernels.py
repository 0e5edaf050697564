"""Looks for a hand-written backward that skips cotangents, where it stands inside a larger function.

Its tiles are then not those of the function's output. So it is tested where it stands, and each place where it is not
linear leads to an output that reaches that place.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradaudit.check.derivatives import handwritten
from gradaudit.check.differences.layout import Layout, halve, largest, only
from gradaudit.check.differences.passes import Style
from gradaudit.check.differences.problem import Problem
from gradaudit.check.torch_private import backward, edge_of, graph_edges, is_native

_MOST_KERNELS = 4  # of different names
_MOST_PLACES = 2  # that are followed to an output


def suspect_rows(problem: Problem) -> Iterator[int]:
    if problem.point.passes.style is not Style.KEPT:
        return
    outputs = [output for output in problem.point.outputs if output.requires_grad]
    last = set(map(edge_of, outputs))
    custom = [edge for edge in graph_edges(outputs) if edge not in last and not is_native(edge[0])]
    custom.sort(key=lambda edge: (edge[0].name(), edge[1]))
    kinds = {(node.name(), number): GradientEdge(node, number) for node, number in custom}
    for edge in list(kinds.values())[:_MOST_KERNELS]:
        with problem.point.passes.around():
            suspects = list(_suspects_of(problem, edge))
        yield from suspects


def _suspects_of(problem: Problem, edge: GradientEdge) -> Iterator[int]:
    point, rows, live = problem.point, problem.rows, problem.point.live

    def arriving(weights: Tensor) -> Tensor | None:
        problem.count_call()
        return backward([point.outputs[i] for i in live], (edge,), [rows.piece(weights, i) for i in live])[0]

    weights = problem.draws.weights(rows.size)
    cotangent = arriving(weights)
    if cotangent is None or cotangent.layout is not torch.strided or not cotangent.numel():
        return
    layout = Layout([cotangent], ["cotangent"], rows.device)

    def leaving(vector: Tensor) -> Tensor:
        problem.count_call()
        return problem.columns.flatten(backward([edge], point.inputs, [layout.piece(vector, 0)]))

    dense = layout.flatten([cotangent])
    places = [place for place in handwritten.corners(layout, live=dense != 0) if dense[place]]
    for place in islice(_not_additive(leaving, layout, places, problem), _MOST_PLACES):

        def reaches(some: Tensor, place: int = place) -> Tensor:
            return layout.flatten([arriving(only(weights, some))])[place].abs()

        yield halve(rows.indices(), reaches)


def _not_additive(
    linear: Callable[[Tensor], Tensor], layout: Layout, places: list[int], problem: Problem
) -> Iterator[int]:
    """Finds the places where a lone one has another effect than one that is added to a dense cotangent."""
    dense = problem.draws.weights(layout.size)
    base = linear(dense)
    precision = problem.options.precision
    allowed = problem.options.atol / 2 + precision.margin * precision.unit * largest(base)
    for place in places:
        one = layout.unit(place)
        if largest(linear(dense + one) - base - linear(one)) > allowed:
            yield place
