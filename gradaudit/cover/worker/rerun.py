"""A recorded call as a function of some of its tensors, to evaluate, differentiate and check."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradaudit.check import check_grads
from gradaudit.cover.worker.snapshot import Snapshot
from gradaudit.tensors.strides import copy_with_strides
from gradaudit.tensors.structure import Structure
from gradaudit.tensors.trees import tensors_returned
from gradaudit.tensors.widths import in_double, is_inexact
from gradaudit.workers.serving import pulse

_LIMITS: dict[str, Any] = {"time_limit": 5.0, "max_calls": 3000}


@dataclass(frozen=True, eq=False)
class Rerun:
    snapshot: Snapshot
    tensors: list[Tensor]
    chosen: tuple[int, ...]  # the numbers of those that are differentiated
    along: Structure | None = None  # that the chosen ones keep to as they move
    before: Callable[[Tensor], Tensor] = lambda x: x  # is applied to each of them
    kept: tuple[int, ...] | None = None  # the outputs that count
    after: Callable[[list[Tensor]], list[Tensor]] = list  # is applied to those

    @property
    def inputs(self) -> list[Tensor]:
        return [self.tensors[number] for number in self.chosen]

    @property
    def name(self) -> str:
        return ", ".join(self.snapshot.inputs[number] for number in self.chosen)

    def in_double(self) -> "Rerun":
        return replace(self, tensors=list(map(in_double, self.tensors)))

    def at(self, *inputs: Tensor) -> "Rerun":
        moved = dict(zip(self.chosen, inputs, strict=True))
        return replace(self, tensors=[moved.get(number, tensor) for number, tensor in enumerate(self.tensors)])

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """Gives every evaluation copies of its own, and the same numbers from Python's generator."""
        pulse()
        moved = map(self.along.along, inputs) if self.along else inputs
        given = dict(zip(self.chosen, map(self.before, moved), strict=True))
        tensors = [copy_with_strides(given.get(number, tensor)) for number, tensor in enumerate(self.tensors)]
        for number in self.snapshot.differentiated - given.keys():  # a backward may count on what the test asked for
            tensors[number].requires_grad_()
        call = self.snapshot.given(tensors)
        random.seed(0)
        with self.snapshot.settings.of_the_forward():
            outputs = [y for y in tensors_returned(call.run()) if is_inexact(y)]
        return self.after(outputs if self.kept is None else [outputs[index] for index in self.kept])

    def run(self, *inputs: Tensor, seed: int = 0) -> list[Tensor]:
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
        return self(*(inputs or self.inputs))

    def gives_the_same(self, *inputs: Tensor, seed: int = 0) -> bool:
        """Whether these inputs, or this seed, leave every output exactly as it is."""
        return all(map(torch.equal, self.run(*inputs, seed=seed), self.outputs))

    def graph(self, seed: int = 0) -> tuple[list[Tensor], list[Tensor]]:
        inputs = [tensor.detach().requires_grad_() for tensor in self.inputs]
        return inputs, self.run(*inputs, seed=seed)

    @cached_property
    def outputs(self) -> list[Tensor]:
        return [output.detach() for output in self.graph()[1]]

    @cached_property
    def cotangents(self) -> list[Tensor]:
        return [noise(output, seed) for seed, output in enumerate(self.outputs)]

    @cached_property
    def gradients(self) -> list[Tensor]:
        return self.pulled(self.cotangents)

    def pulled(self, cotangents: Sequence[Tensor], seed: int = 0) -> list[Tensor]:
        """Runs the backward. Where it returns None, that is zeros."""
        pairs = zip(self.inputs, self.returned(cotangents, seed), strict=True)
        return [torch.zeros_like(x).to_dense() if found is None else found.to_dense() for x, found in pairs]

    def returned(self, cotangents: Sequence[Tensor], seed: int = 0) -> Sequence[Tensor | None]:
        inputs, outputs = self.graph(seed)
        pairs = [(y, cotangent.clone()) for y, cotangent in zip(outputs, cotangents, strict=True) if y.requires_grad]
        if not pairs:
            return [None] * len(inputs)
        return torch.autograd.grad([y for y, _ in pairs], inputs, [v for _, v in pairs], allow_unused=True)

    def check(self, **options: Any) -> Exception | None:
        """Gives what `check_grads` raises, if anything."""
        return self._checked(**options) if options else self._checked_as_it_is

    @cached_property
    def _checked_as_it_is(self) -> Exception | None:
        return self._checked()

    def _checked(self, **options: Any) -> Exception | None:
        """Infinite values are a mask, and stay as they are."""
        torch.manual_seed(0)
        masks = {i: x.isinf() for i, x in enumerate(self.inputs) if x.layout is torch.strided and x.isinf().any()}
        inputs = [(x.masked_fill(masks[i], 1) if i in masks else x).detach() for i, x in enumerate(self.inputs)]

        def function(*moved: Tensor) -> list[Tensor]:
            return self(*(self.inputs[i].where(masks[i], x) if i in masks else x for i, x in enumerate(moved)))

        try:
            check_grads(function, [x.requires_grad_() for x in inputs], **_LIMITS, **options)
        except Exception as error:
            return error
        return None


def noise(like: Tensor, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed + 1000)
    return torch.randn(like.shape, dtype=like.dtype, generator=generator).to(like.device)


def nearby(x: Tensor) -> Tensor:
    """Breaks ties, and leaves kinks. Values move towards zero, and zeros up, since most domains allow that."""
    share = noise(x, 0).real.sigmoid() / 4
    return torch.where(x == 0, share / 4, x * (1 - share))
