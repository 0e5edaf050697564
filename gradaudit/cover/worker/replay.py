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
from gradaudit.cover.worker.rerun import Rerun, nearby
from gradaudit.cover.worker.session import WatchedSuite
from gradaudit.cover.worker.snapshot import Snapshot
from gradaudit.ops.samples import Call, Verbatim
from gradaudit.tensors.structure import Structure, essential, structures
from gradaudit.tensors.trees import map_leaves
from gradaudit.watch.taps import Form
from gradaudit.watch.torch_private import has_cpp_backward, is_from_the_engine

_PROJECTIONS = 5  # that bring a point back onto a curved structure
_DATA = torch.Tensor | Number | str | Enum | slice | torch.Size | torch.dtype | torch.device | None


class Replayed(NamedTuple):
    result: CallResult
    rerun: Rerun | None = None  # in the dtypes and with the inputs that were checked
    along: dict[int, Structure] = {}  # noqa: RUF012
    has_backward: bool = True


replayed: dict[str, Replayed] = {}  # by file, for the database


def warm(_: WatchedSuite) -> None:
    """Runs a backward with cotangents. The first imports much of torch's Python, which no replay's limit should pay."""
    with suppress(Exception), torch.enable_grad():  # the suite's imports may have replaced anything
        x = torch.ones(1, device="cpu", requires_grad=True)
        torch.autograd.grad(x.sin(), x, x.detach())


def replay(suite: WatchedSuite, file: Path) -> tuple[CallResult, tuple[str, ...]] | None:
    """Judges a call, and names the inputs that get a gradient. None for a compiled op with no backward of its own."""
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
    result = structs.replace(found.result, call=storable(call), note=storable(found.result.note))
    replayed[file.name] = found
    names = tuple(snapshot.inputs[number] for number in found.rerun.chosen) if found.rerun else ()
    return (result, names) if found.has_backward else None


def _described(call: Call) -> str:
    """Shows other objects by their class, since their own text may be pages long or hold an address."""

    def shown(value: object) -> object:
        return value if isinstance(value, _DATA) else Verbatim(f"<{type(value).__name__}>")

    return Call(call.function, *map_leaves((call.args, call.kwargs), shown)).describe()


def compared(snapshot: Snapshot) -> Replayed:
    with snapshot.settings.of_both_passes():
        return _compared(Rerun(snapshot, snapshot.tensors, tuple(snapshot.inputs)))


def _compared(given: Rerun) -> Replayed:
    snapshot = given.snapshot
    if snapshot.form is Form.COMPILED and not _has_cpp_backward(given):
        return Replayed(CallResult("inconclusive"), has_backward=False)
    if not given.chosen:
        return Replayed(CallResult("inconclusive", "The call has no floating-point tensor."))
    try:
        rerun = _differentiable(given)
    except Exception as error:
        if snapshot.form is not Form.COMPILED and is_from_the_engine(error):
            return Replayed(CallResult("differs", f"Autograd refuses its result: {_gist(error)}"), given)
        given.run()  # if this raises too, the backward is not to blame
        return Replayed(CallResult("inconclusive", f"The backward raises {_gist(error)}", excused=True))
    pairs = zip(rerun.chosen, rerun.returned(rerun.cotangents), strict=True)
    chosen = tuple(number for number, found in pairs if number in snapshot.differentiated or found is not None)
    if not chosen or not rerun.outputs:
        return Replayed(CallResult("inconclusive", "The backward gives no input a gradient, and no test asks for one."))
    return _judge(replace(rerun, chosen=chosen))


def _has_cpp_backward(rerun: Rerun) -> bool:
    with suppress(Exception):  # a bare kernel may refuse tensors that require grad
        inputs, outputs = rerun.graph()
        return has_cpp_backward(outputs, inputs)
    return False


def _differentiable(given: Rerun) -> Rerun:
    """Finds the widest rerun whose backward runs: in float64, if it allows that."""
    with suppress(Exception):
        found = _of_most_inputs(given.in_double())
        if all(y.dtype in (torch.float64, torch.complex128) for y in found.outputs):
            return found
    return _of_most_inputs(given)


def _of_most_inputs(rerun: Rerun) -> Rerun:
    """Leaves out the inputs that the test did not differentiate, if the op refuses to be differentiated in them."""
    with suppress(Exception):
        return _with_gradients(rerun)
    allowed = set(rerun.snapshot.differentiated)
    for number in set(rerun.chosen) - allowed:
        with suppress(Exception):
            if _with_gradients(replace(rerun, chosen=(number,))).gradients[0].any():
                allowed.add(number)
    return _with_gradients(replace(rerun, chosen=tuple(sorted(allowed)) or rerun.chosen))


def _with_gradients(rerun: Rerun) -> Rerun:
    """Leaves out the outputs that are marked as having no derivative. Raises if the backward does."""
    rerun = replace(rerun, kept=tuple(index for index, y in enumerate(rerun.graph()[1]) if y.requires_grad))
    assert len(rerun.gradients) == len(rerun.chosen)
    return rerun


def _judge(rerun: Rerun) -> Replayed:
    if rerun.check() is None and not any(map(_is_degenerate, rerun.inputs)) and all(g.any() for g in rerun.gradients):
        return Replayed(CallResult("agrees"), rerun)
    singles = [replace(rerun, chosen=(number,)) for number in rerun.chosen] if len(rerun.chosen) > 1 else [rerun]
    found, along = [], {}
    for single in singles:
        result, structure = _judge_input(single)
        if result:
            found.append(structs.replace(result, about=single.name))
        if structure:
            along[single.chosen[0]] = structure
    # A surrogate's other gradients, such as that of a quantiser's scale, follow from it.
    ranks = ("surrogate", "differs", "inconclusive", "agrees")
    nothing = CallResult("inconclusive", "Its derivative is zero at the recorded values, which proves little.")
    worst = min(found, key=lambda each: (ranks.index(each.replay), not each.excused, not each.note), default=nothing)
    if worst.replay == "differs" and (note := _first([conventions.natural_gradient], rerun)):
        worst = CallResult("inconclusive", note, about=worst.about, in_tangent_space=(worst.about,), excused=True)
        return Replayed(worst, rerun, along)
    tangents = tuple(name for result in found for name in result.in_tangent_space)
    return Replayed(structs.replace(worst, in_tangent_space=tangents), rerun, along)


def _is_degenerate(x: torch.Tensor) -> bool:
    """Whether its values are all 0 or 1, at which many wrong formulas give the right number."""
    return x.layout is torch.strided and bool(((x == 0) | (x == 1)).all())


def _judge_input(rerun: Rerun) -> tuple[CallResult | None, Structure | None]:
    """Compares at the recorded values, and where those show nothing, near them. None for a derivative of zero."""
    (x,) = rerun.inputs
    obeyed = essential(structures(x)) if x.layout is torch.strided else []
    if note := _first([conventions.unread_input], rerun):
        return CallResult("inconclusive", note, excused=True), None
    if note := _first([conventions.binary_input], rerun):
        # Any forward may jump at one point. Only a backward that is no derivative beside it either is a surrogate.
        if not isinstance(rerun.at(nearby(x)).check(), Inconclusive | None):
            return CallResult("surrogate", note), None
        return CallResult("inconclusive", f"The forward jumps at the recorded values of {rerun.name}."), None
    found = _compare(rerun, obeyed)
    if x.layout is torch.strided and (found is None or (found[0].replay == "agrees" and _is_degenerate(x))):
        found = _compare_nearby(rerun, obeyed) or found
    if found:
        return found
    if note := _first(conventions.SURROGATES, rerun):
        return CallResult("surrogate", note), None
    if error := rerun.check():
        return CallResult("inconclusive", _gist(error)), None
    return None, None


def _compare_nearby(rerun: Rerun, obeyed: list[Structure]) -> tuple[CallResult, Structure | None] | None:
    """Keeps to the first structure. Values like the identity have many, and the op may count on any of them."""

    def along(kept: list[Structure]) -> tuple[CallResult, Structure | None] | None:
        with suppress(Exception):
            near = nearby(rerun.inputs[0])
            for structure in kept * _PROJECTIONS:
                near = structure.along(near)
            return _compare(rerun.at(near), kept)
        return None

    found = along(obeyed[:1])
    if found and found[0].replay == "differs":
        for structure in obeyed[1:]:
            if (other := along([structure])) and other[0].replay == "agrees":
                return _by_chance(rerun, structure)
    return found


def _by_chance(rerun: Rerun, structure: Structure) -> tuple[CallResult, Structure]:
    note = f"Right as long as {rerun.name} stays {structure}, which it may be by chance."
    return CallResult("inconclusive", note), structure


def _compare(rerun: Rerun, obeyed: list[Structure]) -> tuple[CallResult, Structure | None] | None:
    """Judges one input at one point, and names the structure that it kept to. None if the check can tell nothing."""
    if (error := rerun.check()) is None:
        return (CallResult("agrees"), None) if rerun.gradients[0].any() else None
    if note := _first([conventions.tangent_space], rerun):
        return CallResult("inconclusive", note, in_tangent_space=(rerun.name,), excused=True), None
    if isinstance(error, GradientMismatch) and (note := _first(conventions.SURROGATES, rerun)):
        return CallResult("surrogate", note), None
    failures = []
    for structure in obeyed:
        failures.append((kept := replace(rerun, along=structure), kept.check()))
        if failures[-1][1] is None:
            if structure.pattern == "rigid" and Structure("orthogonal").holds(rerun.inputs[0]):
                return _by_chance(rerun, structure)  # a rotation about the last axis looks the same
            note = f"Right as long as {rerun.name} stays {structure}."
            if conventions.may_be_transposed(rerun, structure):
                note += " That is a convention, or a missing transpose."
                return CallResult("inconclusive", note, excused=True), structure
            return CallResult("agrees", note), structure
    if not all(isinstance(each, GradientMismatch) for _, each in failures or [(rerun, error)]):
        return None
    free, (rerun, error) = rerun, failures[0] if failures else (rerun, error)
    assert isinstance(error, GradientMismatch)
    excuses = list(conventions.EXCUSES)
    if not error.is_about(Topic.CONTEXT):
        excuses[:0] = conventions.EXCUSES_OF_VALUES
    for each in dict.fromkeys([rerun, free]):  # the input may have its structure by chance
        if note := _first(excuses, each):
            return CallResult("inconclusive", note, excused=True), None
    return CallResult("differs", _difference(rerun, error)), rerun.along


def _first(shapes: Iterable[Callable[[Rerun], str]], rerun: Rerun) -> str:
    for shape in shapes:
        with suppress(Exception):  # it has left the op's domain
            if note := shape(rerun):
                return note
    return ""


def _difference(rerun: Rerun, mismatch: GradientMismatch) -> str:
    if not (witness := mismatch.witness):
        return _gist(mismatch)
    entry = f"{rerun.name}{list(witness.input.index) or ''}"
    return f"For {entry}, the backward gives {witness.analytic:.4g} and finite differences give {witness.numeric:.4g}."


def _gist(error: Exception) -> str:
    if isinstance(error, GradientMismatch | Inconclusive):
        return error.finding
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line}"
