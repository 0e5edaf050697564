"""Compares every entry of a block-diagonal Jacobian, as of a batched or elementwise function, in a few passes."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, takewhile
from operator import mul

import torch
from torch import Tensor

from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.differences.ladder import Direction
from gradaudit.check.differences.layout import Layout, halve, only, restrict
from gradaudit.check.differences.problem import Problem
from gradaudit.check.judges.judge import Judge
from gradaudit.check.methods.entries import compare_entries

_FEWEST_BLOCKS = 16


def diagonal_cost(analytic: Analytic, index: int) -> float:
    """Counts the fewest calls in which input `index` could be settled this way."""
    return min((_cost(analytic, index, blocks) for blocks in _candidates(analytic.problem, index)), default=math.inf)


def settle_if_diagonal(analytic: Analytic, judge: Judge, index: int, spare_calls: float) -> bool:
    """Settles input `index` if, by both accounts, each of its blocks reaches only the like block of each output."""
    span = analytic.problem.columns.spans[index]
    for blocks in _candidates(analytic.problem, index):
        if _cost(analytic, index, blocks) <= spare_calls and _is_diagonal(analytic, judge, span, blocks):
            _compare(analytic, judge, span, blocks)
            return True
    return False


def _cost(analytic: Analytic, index: int, blocks: int) -> int:
    problem = analytic.problem
    proof = 3 * (blocks.bit_length() + 5)
    return proof + analytic.cost(len(problem.columns.spans[index]) // blocks, problem.rows.size // blocks)


def _candidates(problem: Problem, index: int) -> list[int]:
    """Lists the numbers of blocks to try, the most first: all elements, and those of shared leading dimensions."""
    tensor, outputs = problem.point.inputs[index], problem.point.outputs
    shared = takewhile(lambda sizes: len(set(sizes)) == 1, zip(tensor.shape, *(o.shape for o in outputs), strict=False))
    counts = set(accumulate((sizes[0] for sizes in shared), mul))
    if all(output.numel() == tensor.numel() for output in outputs):
        counts.add(tensor.numel())
    return sorted((count for count in counts if count >= _FEWEST_BLOCKS and all(problem.rows.spans)), reverse=True)


def _masks(blocks: int, device: torch.device) -> Iterator[Tensor]:
    """For any two blocks, gives a mask that holds the first and not the second: the bits of their Berger code."""
    numbers, bits = torch.arange(blocks, device=device), (blocks - 1).bit_length()
    zeros = torch.full_like(numbers, bits)
    for bit in range(bits):
        zeros -= (mask := (numbers >> bit) & 1)
        yield mask
    for bit in range(bits.bit_length()):
        yield (zeros >> bit) & 1


def _is_diagonal(analytic: Analytic, judge: Judge, span: range, blocks: int) -> bool:
    problem = analytic.problem
    columns, rows, forward = problem.columns, problem.rows, not analytic.is_reverse

    def derive(weights: Tensor) -> Tensor:
        if forward:
            return analytic.apply(weights, span)
        return restrict(analytic.apply(weights, rows.whole), span)

    def measure(direction: Tensor) -> Tensor:
        return problem.measure(direction, problem.options.eps / 2, span).slope

    inputs, outputs = _owners(columns, [span], blocks), _owners(rows, rows.spans, blocks)
    claimed = _Account(problem, derive, *((inputs, outputs) if forward else (outputs, inputs)))
    measured = _Account(problem, measure, inputs, outputs)
    for mask in _masks(blocks, columns.device):
        leaking = [account for account in (claimed, measured) if account.leaks(mask)]
        if len(leaking) == 1:  # the two disagree, which leads straight to an entry
            source, target = leaking[0].culprit(mask)
            column, row = (source, target) if forward or leaking[0] is measured else (target, source)
            compare_entries(analytic, judge, columns.element(column), rows.indices(rows.element(row)))
        if leaking:
            return False
    return True


def _owners(layout: Layout, spans: Sequence[range], blocks: int) -> Tensor:
    """Gives each coordinate the number of its block. Those outside the spans get -1."""
    owners = torch.full((layout.size,), -1, device=layout.device)
    for span in spans:
        owners[span.start : span.stop].view(blocks, -1).copy_(torch.arange(blocks, device=layout.device)[:, None])
    return owners


class _Account:
    """One side's word on which blocks reach which. `sources` and `targets` give the block of each coordinate."""

    def __init__(self, problem: Problem, linear: Callable[[Tensor], Tensor], sources: Tensor, targets: Tensor) -> None:
        self._linear, self._sources, self._targets = linear, sources, targets
        self._weights = problem.draws.weights(len(sources)) * (sources >= 0)
        self._whole = linear(self._weights)

    def leaks(self, mask: Tensor) -> bool:
        return not torch.equal(*self._found_and_expected(mask))

    def culprit(self, mask: Tensor) -> tuple[int, int]:
        """Finds a coordinate that the mask shows to be reached from another block, and one that reaches it."""
        found, expected = self._found_and_expected(mask)
        target = int((found - expected).abs_().nan_to_num_(torch.inf).argmax())
        others = ((self._sources != self._targets[target]) & (self._sources >= 0)).nonzero()[:, 0]
        return halve(others, lambda some: self._linear(only(self._weights, some))[target].abs()), target

    def _found_and_expected(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        return self._linear(self._weights * mask[self._sources]), self._whole * mask[self._targets]


def _compare(analytic: Analytic, judge: Judge, span: range, blocks: int) -> None:
    """Measures the same entry of all the blocks at once. Those in dispute are then compared on their own."""
    problem = analytic.problem
    columns, rows, eps = problem.columns, problem.rows, problem.options.eps
    width = len(span) // blocks
    combs = [_comb(columns, span, offset, width) for offset in range(width)]
    numeric = torch.stack([judge.numeric(comb, eps, span) for comb in combs])
    products = None if analytic.is_reverse else torch.stack([analytic.apply(comb, span) for comb in combs])
    for lines in rows.spans:
        height = len(lines) // blocks
        if products is None:
            gradients = [analytic.apply(_comb(rows, lines, offset, height), lines) for offset in range(height)]
            claimed = _by_block(torch.stack(gradients), span, blocks).transpose(0, 1)
        else:
            claimed = _by_block(products, lines, blocks)
        urgency = judge.disputes(span[:width], rows.indices(lines[:height]), claimed, _by_block(numeric, lines, blocks))
        if urgency is None:
            continue
        for offset in range(width):
            row, block = (urgency[offset] >= 0).nonzero().T
            if not len(row):
                continue
            disputed = lines.start + block * height + row
            opinion = judge.second_opinion(Direction(combs[offset], span), eps, disputed, claimed[offset, row, block])
            left = urgency[offset, row, block].masked_fill(opinion.acquitted(), -1).sort(descending=True)
            for i in left.indices[left.values >= 0].tolist():
                column = columns.element(span[int(block[i]) * width + offset])
                compare_entries(analytic, judge, column, rows.elements(disputed[i : i + 1]))


def _comb(layout: Layout, span: range, offset: int, stride: int) -> Tensor:
    """Puts a one at the same place in every block of the span."""
    vector = layout.zeros()
    vector[span.start + offset : span.stop : stride].fill_(1)
    return vector


def _by_block(vectors: Tensor, span: range, blocks: int) -> Tensor:
    return vectors[:, span.start : span.stop].reshape(len(vectors), blocks, -1).transpose(1, 2)
