"""`gradcheck` and `gradgradcheck`, with torch's arguments and full mode's verdict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.gradcheck import GradcheckError

from gradaudit.check import notices
from gradaudit.check.causes.explain import explained_entry
from gradaudit.check.derivatives import side_checks
from gradaudit.check.derivatives.analytic import Analytic
from gradaudit.check.derivatives.forward import Forward
from gradaudit.check.derivatives.reverse import Reverse
from gradaudit.check.differences.draws import Draws, home_of, seed_from
from gradaudit.check.differences.options import CheckOptions, precision_of
from gradaudit.check.differences.passes import Tensors
from gradaudit.check.differences.problem import OutOfCalls, Point, Problem
from gradaudit.check.differences.sparse import is_sparse
from gradaudit.check.entrances.arguments import as_tuple, differentiable, outputs_of
from gradaudit.check.errors import GradientMismatch, Mode
from gradaudit.check.judges.doubting import FastModeJudge, Unsettled
from gradaudit.check.judges.full_mode import FullModeJudge
from gradaudit.check.methods.engine import check_jacobian, largest_hidden_error
from gradaudit.check.notices import WeakPass
from gradaudit.check.state import count_check, preserved
from gradaudit.check.torch_private import backward, fast_mode_passes
from gradaudit.tensors.binding import Binding, requires_grad
from gradaudit.tensors.widths import is_inexact


@dataclass(frozen=True, kw_only=True)
class _Checks:
    reverse: bool
    forward: bool
    undefined: bool
    batched: bool
    batched_forward: bool = False
    fast_mode: bool
    explain: bool  # whether anyone will read the message


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """Replaces `torch.autograd.gradcheck`. With `fast_mode` too it is as strict as full mode, or says so."""
    count_check()
    _require(check_forward_ad or check_backward_ad, "check_forward_ad or check_backward_ad must be True")
    _require(check_backward_ad or not check_batched_grad, "check_batched_grad needs check_backward_ad")
    _require(
        check_forward_ad or not check_batched_forward_grad,
        "check_batched_forward_grad needs check_forward_ad",
    )
    checks = _Checks(
        reverse=check_backward_ad,
        forward=check_forward_ad,
        undefined=check_undefined_grad,
        batched=check_batched_grad,
        batched_forward=check_batched_forward_grad,
        explain=raise_exception,
        fast_mode=fast_mode,
    )
    arguments = as_tuple(inputs)
    seed = seed_from(differentiable(arguments, reverse=check_backward_ad))
    options = CheckOptions(
        eps=eps,
        atol=atol,
        rtol=rtol,
        seed=seed,
        modes=(),
        nondet_tol=nondet_tol,
        masked=bool(masked),
        check_grad_dtypes=check_grad_dtypes,
    )
    with preserved(arguments):
        names = [f"input {i}" for i in range(len(arguments))]
        return _verdict(lambda: _run(*_evaluate(func, arguments, names), options, checks), raise_exception)


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    gen_non_contig_grad_outputs: bool = False,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    fast_mode: bool = False,
    masked: bool = False,
) -> bool:
    """Replaces `torch.autograd.gradgradcheck`. With `fast_mode` too it is as strict as full mode, or says so."""
    count_check()
    _require(check_fwd_over_rev or check_rev_over_rev, "check_fwd_over_rev or check_rev_over_rev must be True")
    _require(check_rev_over_rev or not check_undefined_grad, "check_undefined_grad needs check_rev_over_rev")
    _require(check_rev_over_rev or not check_batched_grad, "check_batched_grad needs check_rev_over_rev")
    checks = _Checks(
        reverse=check_rev_over_rev,
        forward=check_fwd_over_rev,
        undefined=check_undefined_grad,
        batched=check_batched_grad,
        explain=raise_exception,
        fast_mode=fast_mode,
    )
    arguments, given = as_tuple(inputs), () if grad_outputs is None else as_tuple(grad_outputs)
    tensors = differentiable(arguments + given, reverse=check_rev_over_rev)
    options = CheckOptions(
        eps=eps,
        atol=atol,
        rtol=rtol,
        seed=seed_from(tensors),
        nondet_tol=nondet_tol,
        masked=masked,
        check_grad_dtypes=check_grad_dtypes,
    )
    wanted = [i for i, value in enumerate(arguments) if requires_grad(value)]
    output_names: list[str] = []

    def gradient(*values: Any) -> Tensors:
        # Forward mode hands in detached tensors.
        sources = tuple(values[i].requires_grad_() for i in wanted)
        outputs = [output for output in outputs_of(func(*values[: len(arguments)])) if output.requires_grad]
        cotangents = values[len(arguments) :]
        if output_names:
            found = backward(outputs, sources, cotangents, create_graph=True)
        else:  # the first call validates the cotangents
            found = torch.autograd.grad(outputs, sources, cotangents, create_graph=True, allow_unused=True)
            output_names.extend(
                f"the gradient of input {i}" for i, g in zip(wanted, found, strict=True) if g is not None
            )
        return tuple(g for g in found if g is not None)

    with preserved(arguments + given):
        if grad_outputs is None:
            draws = Draws(options.seed, home_of(tensors[0]), "grad_outputs")
            outputs = [output for output in outputs_of(func(*arguments)) if output.requires_grad]
            if not outputs:
                raise ValueError("No output of func requires grad, so it has no gradient to differentiate.")
            given = tuple(_cotangent(draws, output, gen_non_contig_grad_outputs) for output in outputs)
        names = [f"input {i}" for i in range(len(arguments))] + [f"grad_output {i}" for i in range(len(given))]
        point, constant = _evaluate(gradient, arguments + given, names, output_names)
        return _verdict(lambda: _run(point, constant, options, checks), raise_exception)


def _verdict(check: Callable[[], None], raise_exception: bool) -> bool:
    try:
        check()
    except GradcheckError:
        if raise_exception:
            raise
        return False
    return True


def _run(point: Point, constant: bool, options: CheckOptions, checks: _Checks) -> None:
    if constant:
        options = replace(options, atol=0, rtol=0)
    precision = precision_of(point.inputs + point.outputs)
    weak: list[WeakPass] = []

    def pose(mode: Mode) -> Problem:
        return Problem(point, replace(options, modes=(*options.modes, mode), precision=precision))

    if checks.reverse or constant:
        problem = pose("rev")
        if problem.rows.size and problem.columns.size:
            reverse = Reverse(problem)
            reverse.check_repeatable()  # before another forward can overwrite state that the backward reads
            weak += _check_jacobian(reverse, checks)
        if checks.batched:
            side_checks.check_batched_cotangents(problem)
        side_checks.check_zero_cotangents(problem, undefined=checks.undefined, kinds=True)
    if checks.forward:
        if any(tensor.is_mkldnn for tensor in point.inputs):
            raise ValueError("Forward mode does not take MKLDNN inputs. Pass dense ones.")
        problem = pose("fwd")
        if problem.rows.size and problem.columns.size and not constant:
            weak += _check_jacobian(Forward(problem, detach=True), checks)
        if checks.undefined:
            side_checks.check_undefined_tangents(problem)
        if checks.batched_forward:
            side_checks.check_batched_tangents(problem)
    if weakest := notices.weakest(weak):
        notices.tell(weakest)


def _check_jacobian(analytic: Analytic, checks: _Checks) -> list[WeakPass]:
    """Raises for a wrong Jacobian. In fast mode, one that cannot be settled cheaply gets torch's own verdict."""
    problem, options = analytic.problem, analytic.problem.options
    judge = FastModeJudge(problem) if checks.fast_mode else FullModeJudge(problem)
    try:
        with problem.allowing(judge.spare_calls):
            check_jacobian(analytic, judge)
        return []
    except GradientMismatch as error:
        raise (explained_entry(error, analytic) if checks.explain else error) from None
    except Unsettled as unsettled:
        why = str(unsettled)
    except OutOfCalls:
        why = "its entries are too noisy to settle cheaply"
    tolerances = {"eps": options.eps, "atol": options.atol, "rtol": options.rtol, "nondet_tol": options.nondet_tol}
    point, forward = problem.point, not analytic.is_reverse
    if not fast_mode_passes(point.function, point.inputs, forward=forward, masked=options.masked, **tolerances):
        failure = options.mismatch(
            f"Jacobian mismatch in torch's fast mode. No single entry can be blamed, since {why}."
        )
        raise explained_entry(failure, analytic) if checks.explain else failure
    return [WeakPass(why, largest_hidden_error(analytic))]


def _evaluate(
    func: Callable[..., Any],
    arguments: tuple[Any, ...],
    names: Sequence[str],
    output_names: Sequence[str] = (),
) -> tuple[Point, bool]:
    """Gives the function of its distinct differentiable tensors, and whether autograd takes it for constant."""
    binding = Binding(arguments, tuple)
    outputs = outputs_of(func(*arguments))
    kept = [i for i, output in enumerate(outputs) if output.requires_grad]
    if any(is_sparse(outputs[i]) or outputs[i].is_mkldnn for i in kept):
        raise ValueError("func returns a sparse or MKLDNN tensor. Call to_dense() on it, or use check_grads.")
    constant = not kept
    if constant:
        kept = [i for i, output in enumerate(outputs) if is_inexact(output)]

    def function(*tensors: Tensor) -> Tensors:
        results = as_tuple(func(*binding.given(tensors)))
        return tuple([results[i] for i in kept])

    labels = [output_names[i] if output_names else f"output {i}" for i in kept]
    input_names = [names[place] for place in binding.places]
    return Point(function, tuple(binding.tensors), tuple(outputs[i] for i in kept), input_names, labels), constant


def _cotangent(draws: Draws, output: Tensor, gaps: bool) -> Tensor:
    values = draws.like(output)
    if gaps and values.numel() > 1:
        values = torch.stack([values, values], -1)[..., 0].detach()
    return values.requires_grad_()


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(f"{message}.")  # the type that torch raises for these
