"""What the methods ask of a mode of automatic differentiation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gradaudit.check.differences.layout import Layout
from gradaudit.check.differences.options import DOUBLE
from gradaudit.check.differences.problem import Problem

_MOST_KEPT = 16  # products


def gaps(expected: Tensor, found: Tensor) -> Tensor:
    """Gives their distances, with the error that a huge sum could have swallowed. NaN counts as infinite."""
    distance = (expected - found).abs_().add_(expected.abs(), alpha=DOUBLE.unit)
    return distance.nan_to_num_(torch.inf, torch.inf)


class Projection(Protocol):
    """Some rows of the Jacobian, seen cheaply. One wrong entry shows in the residual at about its own size."""

    def residual(self, directions: Sequence[Tensor], slopes: Sequence[Tensor]) -> float:
        """Gives the most by which the slopes along the directions miss the derivative's."""

    def noise(self, errors: Tensor) -> float:
        """Gives the residual to expect from independent errors of these sizes in all the slopes."""

    def worst_row(self, directions: Sequence[Tensor], slopes: Sequence[Tensor]) -> int:
        """Finds the row that is most to blame for the residual."""


class Singles(NamedTuple):
    """Rows and columns to check one at a time, since a hand-written rule may treat a single one apart."""

    rows: Sequence[int] = ()
    columns: Sequence[int] = ()


class Analytic(ABC):
    """A linear map from `source` to `target`: the Jacobian in forward mode, its transpose in reverse mode."""

    def __init__(self, problem: Problem, source: Layout, target: Layout) -> None:
        self.problem = problem
        self.source = source
        self.target = target
        self.is_reverse = source is problem.rows
        self._products: dict[int, tuple[Tensor, Tensor]] = {}  # by the identity of the weights, which are held

    @abstractmethod
    def apply(self, weights: Tensor, span: range) -> Tensor:
        """Evaluates the map at weights that are zero outside the span."""

    @abstractmethod
    def begin(self) -> None:
        """Takes the first passes of a comparison of entries, before any other forward can disturb them."""

    @abstractmethod
    def project(self, rows: Tensor | None = None) -> Projection:
        """Looks at these rows, or at all."""

    @abstractmethod
    def singles(self, slope: Tensor) -> Singles:
        """Chooses what to check one at a time, given the slopes along a random direction."""

    @abstractmethod
    def rows(self, rows: Tensor) -> Tensor:
        """Gives whole rows of the Jacobian, or the best guess at them that is cheap."""

    @abstractmethod
    def products(self, known: Tensor, rows: Tensor, direction: Tensor) -> Sequence[Tensor]:
        """Gives each account of these rows' slopes along the direction. `known` is what `rows` gave."""

    @abstractmethod
    def block(self, columns: Sequence[int], rows: Tensor) -> Tensor:
        """Gives entries of the Jacobian, with a row of the result for each column."""

    @abstractmethod
    def tile(self, columns: int, rows: int) -> tuple[int, int]:
        """Says how many of so many columns and rows to compare at a time."""

    @abstractmethod
    def cost(self, columns: int, rows: int) -> int:
        """Counts the calls that it takes to compare all the entries of so many columns and rows."""

    @abstractmethod
    def terms(self, cotangent: Tensor, direction: Tensor) -> Tensor:
        """Gives terms that add up to `cotangent @ jacobian @ direction`."""

    @abstractmethod
    def gradient(self, cotangent: Tensor) -> Tensor:
        """Gives `cotangent @ jacobian`, or zeros if there is no cheap way to it."""

    @abstractmethod
    def at(self, position: Tensor) -> "Analytic":
        """Gives the same derivative at other inputs."""

    def product(self, weights: Tensor, known: Tensor | None = None) -> Tensor:
        """Evaluates the map, unless it has lately met this very tensor or the result is `known`."""
        if id(weights) not in self._products:
            if len(self._products) >= _MOST_KEPT:
                del self._products[next(iter(self._products))]
            self._products[id(weights)] = weights, self.apply(weights, self.source.whole) if known is None else known
        return self._products[id(weights)][1]

    def line(self, coordinate: int) -> Tensor:
        """Gives one row of the Jacobian in reverse mode, one column in forward mode."""
        return self.apply(self.source.unit(coordinate), range(coordinate, coordinate + 1))
