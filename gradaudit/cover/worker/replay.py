"""Gives a recorded call to `check_grads`, and tells a wrong gradient from one that only looks wrong."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from numbers import Number
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec import structs

from gradaudit.check import GradientMismatch, Inconclusive
from gradaudit.check.errors import Topic
from gradaudit.common.records import storable
from gradaudit.cover.records import CallResult
from gradaudit.cover.worker import conventions
from gradaudit.cover.worker.session import WatchedSuite
from gradaudit.cover.worker.snapshot import Snapshot
from gradaudit.cover.worker.trial import Rerun, nearby
from gradaudit.ops.samples import Call
from gradaudit.tensors.structure import Structure, essential, structures
from gradaudit.tensors.trees import map_leaves
from gradaudit.watch.taps import Form
from gradaudit.watch.torch_private import has_cpp_backward, is_from_the_engine


class Replayed(NamedTuple):
    comparison: CallResult
    trial: Rerun | None = None  # in the dtypes and with the inputs that were checked
    along: dict[int, Structure] = {}  # noqa: RUF012
    has_backward: bool = True


replayed: dict[str, Replayed] = {}  # by file, for the database


def replay(suite: WatchedSuite, file: Path) -> tuple[CallResult, tuple[str, ...]] | None:
    """Also names the inputs that get a gradient. Gives nothing for a compiled op with no backward of its own."""
    suite.taps.listeners.clear()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(True)
    call = ""
    try:
        snapshot = Snapshot.load(file)
        call = _described(snapshot.given(snapshot.tensors))
        found = compared(snapshot)
    except Exception as error:
        found = Replayed(CallResult("inconclusive", f"It cannot be replayed: {_gist(error)}"))
    comparison = structs.replace(found.comparison, call=storable(call), note=storable(found.comparison.note))
    replayed[file.name] = found
    names = tuple(snapshot.inputs[number] for number in found.trial.chosen) if found.trial else ()
    return (comparison, names) if found.has_backward else None


def _described(call: Call) -> str:
    """Shows other objects by their class, since their own text may be pages long or hold an address."""

    def shown(value: object) -> object:
        is_data = isinstance(value, torch.Tensor | Number | str | Enum | slice | torch.Size | torch.dtype | None)
        is_data = is_data or isinstance(value, torch.device)
        return value if is_data else _Bare(f"<{type(value).__name__}>")

    return Call(call.function, *map_leaves((call.args, call.kwargs), shown)).describe()


class _Bare(str):
    __repr__ = str.__str__


def compared(snapshot: Snapshot) -> Replayed:
    given = Rerun(snapshot, snapshot.tensors, tuple(snapshot.inputs))
    if snapshot.form is Form.COMPILED and not _has_cpp_backward(given):
        return Replayed(CallResult("inconclusive"), has_backward=False)
    if not given.chosen:
        return Replayed(CallResult("inconclusive", "The call has no floating-point tensor."))
    try:
        trial = _differentiable(given)
    except Exception as error:
        if snapshot.form is not Form.COMPILED and is_from_the_engine(error):
            return Replayed(CallResult("differs", f"Autograd refuses its result: {_gist(error)}"), given)
        given.run()  # if this raises too, the backward is not to blame
        return Replayed(CallResult("inconclusive", f"The backward raises {_gist(error)}", excused=True))
    pairs = zip(trial.chosen, trial.returned(trial.cotangents), strict=True)
    chosen = tuple(number for number, found in pairs if number in snapshot.differentiated or found is not None)
    if not chosen or not trial.outputs:
        return Replayed(CallResult("inconclusive", "The backward gives no input a gradient, and no test asks for one."))
    return _judge(replace(trial, chosen=chosen))


def _has_cpp_backward(trial: Rerun) -> bool:
    with suppress(Exception):  # a bare kernel may refuse tensors that require grad
        inputs, outputs = trial.graph()
        return has_cpp_backward(outputs, inputs)
    return False


def _differentiable(given: Rerun) -> Rerun:
    """Finds the widest trial whose backward runs: in float64, if it allows that."""
    with suppress(Exception):
        found = _of_most_inputs(given.in_double())
        if all(y.dtype in (torch.float64, torch.complex128) for y in found.outputs):
            return found
    return _of_most_inputs(given)


def _of_most_inputs(trial: Rerun) -> Rerun:
    """Leaves out those that the test did not differentiate, and for which the op refuses to be."""
    with suppress(Exception):
        return _with_gradients(trial)
    allowed = set(trial.snapshot.differentiated)
    for number in set(trial.chosen) - allowed:
        with suppress(Exception):
            if _with_gradients(replace(trial, chosen=(number,))).gradients[0].any():
                allowed.add(number)
    return _with_gradients(replace(trial, chosen=tuple(sorted(allowed)) or trial.chosen))


def _with_gradients(trial: Rerun) -> Rerun:
    """Leaves out the outputs that are marked as having no derivative. Raises if the backward does."""
    trial = replace(trial, kept=tuple(index for index, y in enumerate(trial.graph()[1]) if y.requires_grad))
    assert len(trial.gradients) == len(trial.chosen)
    return trial


def _judge(trial: Rerun) -> Replayed:
    if trial.check() is None and not any(map(_is_degenerate, trial.inputs)) and all(g.any() for g in trial.gradients):
        return Replayed(CallResult("agrees"), trial)
    singles = [replace(trial, chosen=(number,)) for number in trial.chosen]
    found, along = [], {}
    for single in singles:
        comparison, structure = _judge_input(single)
        found.append(structs.replace(comparison, about=single.name))
        if structure:
            along[single.chosen[0]] = structure
    # A surrogate's other gradients, such as that of a quantiser's scale, follow from it.
    ranks = ("surrogate", "differs", "inconclusive", "agrees")
    informative = [comparison for comparison in found if comparison.replay != "not_called"]
    nothing = CallResult("inconclusive", "Its derivative is zero at the recorded values, which proves little.")
    worst = min(
        informative, key=lambda each: (ranks.index(each.replay), not each.excused, not each.note), default=nothing
    )
    if worst.replay == "differs" and (note := _first([conventions.natural_gradient], trial)):
        worst = CallResult("inconclusive", note, about=worst.about, in_tangent_space=(worst.about,), excused=True)
        return Replayed(worst, trial, along)
    tangents = tuple(name for comparison in found for name in comparison.in_tangent_space)
    return Replayed(structs.replace(worst, in_tangent_space=tangents), trial, along)


def _is_degenerate(x: torch.Tensor) -> bool:
    """Whether its values are all 0 or 1, at which many wrong formulas give the right number."""
    return x.layout is torch.strided and bool(((x == 0) | (x == 1)).all())


def _judge_input(trial: Rerun) -> tuple[CallResult, Structure | None]:
    """Compares at the recorded values, and where those show nothing, near them. A zero derivative is `not_called`."""
    (x,) = trial.inputs
    obeyed = essential(structures(x)) if x.layout is torch.strided else []
    if note := _first([conventions.binary_input], trial):
        return CallResult("surrogate", note), None
    found = _compare(trial, obeyed)
    if x.layout is torch.strided and (found is None or (found[0].replay == "agrees" and _is_degenerate(x))):
        near = nearby(x)
        for structure in obeyed[:1]:
            near = structure.along(near)
        with suppress(Exception):
            found = _compare(trial.at(near), obeyed[:1]) or found
    if found:
        return found
    if note := _first(conventions.SURROGATES, trial):
        return CallResult("surrogate", note), None
    error = trial.check()
    return CallResult("inconclusive", _gist(error)) if error else CallResult("not_called"), None


def _compare(trial: Rerun, obeyed: list[Structure]) -> tuple[CallResult, Structure | None] | None:
    """Gives nothing if the check can tell nothing at this point."""
    if (error := trial.check()) is None:
        return (CallResult("agrees"), None) if trial.gradients[0].any() else None
    if note := _first([conventions.tangent_space], trial):
        return CallResult("inconclusive", note, in_tangent_space=(trial.name,), excused=True), None
    if isinstance(error, GradientMismatch) and (note := _first(conventions.SURROGATES, trial)):
        return CallResult("surrogate", note), None
    failures = []
    for structure in obeyed:
        failures.append((kept := replace(trial, along=structure), kept.check()))
        if failures[-1][1] is None:
            note = f"Right as long as {trial.name} stays {structure}."
            if conventions.may_be_transposed(trial, structure):
                note += " That is a convention, or a missing transpose."
                return CallResult("inconclusive", note, excused=True), structure
            return CallResult("agrees", note), structure
    if not all(isinstance(each, GradientMismatch) for _, each in failures or [(trial, error)]):
        return None
    free, (trial, error) = trial, failures[0] if failures else (trial, error)
    assert isinstance(error, GradientMismatch)
    in_context = any(cause.topic is Topic.CONTEXT for cause in error.causes)
    excuses = [*(() if in_context else conventions.EXCUSES_OF_VALUES), *conventions.EXCUSES]
    for each in dict.fromkeys([trial, free]):  # the input may have its structure by chance
        if note := _first(excuses, each):
            return CallResult("inconclusive", note, excused=True), None
    return CallResult("differs", _difference(trial, error)), trial.along


def _first(shapes: Iterable[Callable[[Rerun], str]], trial: Rerun) -> str:
    for shape in shapes:
        with suppress(Exception):  # it has left the op's domain
            if note := shape(trial):
                return note
    return ""


def _difference(trial: Rerun, mismatch: GradientMismatch) -> str:
    if not (witness := mismatch.witness):
        return _gist(mismatch)
    entry = f"{trial.name}{list(witness.input.index) or ''}"
    return f"For {entry}, the backward gives {witness.analytic:.4g} and finite differences give {witness.numeric:.4g}."


def _gist(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, GradientMismatch | Inconclusive) else f"{type(error).__name__}: {line}"
