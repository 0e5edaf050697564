"""`check_grads`: any call, any order, any nesting of modes."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import torch

from gradaudit.check.differences.draws import seed_from
from gradaudit.check.entrances.call import PureCall
from gradaudit.check.entrances.nesting import Request, check_nesting
from gradaudit.check.entrances.report import Report
from gradaudit.check.entrances.versions import versions_of
from gradaudit.check.errors import Mode
from gradaudit.check.notices import Stopwatch
from gradaudit.check.state import count_check


def check_grads(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    order: int = 1,
    modes: Sequence[Mode] = ("rev",),
    atol: float | None = None,
    rtol: float | None = None,
    seed: int | None = None,
    time_limit: float | None = None,
    max_calls: int | None = None,
) -> Report:
    """Checks the derivatives of `fn(*args, **kwargs)` up to `order`, in every nesting of `modes`.

    They are taken with respect to each tensor that requires grad: in `args` and `kwargs`, however nested, and in
    `fn` if that is a module, a bound method or a partial. With a `reference`, which takes the same arguments, the
    outputs and derivatives are compared with its own instead of with finite differences.

    Tolerances default to what the dtypes allow, and the seed to one made from the inputs. `time_limit` is in seconds.
    Where probing cannot settle a derivative, `max_calls` is the most calls that comparing its entries may take.

    Raises `GradientMismatch`, a `GradcheckError`, for a wrong derivative. Raises `Inconclusive` where finite
    differences cannot tell, or at either limit. An unsupported mode raises torch's own error.
    """
    count_check()
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or list of arguments, such as (x,), not a {type(args).__name__}.")
    if not (reference is None or callable(reference)):
        raise TypeError(f"reference must be a function of the same arguments as fn, not a {type(reference).__name__}.")
    if not isinstance(order, int) or order < 1:
        raise ValueError(f"order must be a whole number from 1 up, not {order!r}.")
    if not modes or any(mode not in ("rev", "fwd") for mode in modes):
        raise ValueError(f'modes must hold "rev", "fwd" or both, such as ("rev",), not {modes!r}.')
    if time_limit is not None and not time_limit > 0:
        raise ValueError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
    if max_calls is not None and not max_calls > 0:
        raise ValueError(f"max_calls must be a positive number, not {max_calls!r}.")
    stopwatch = Stopwatch(time_limit)
    chosen = sorted(set(modes), reverse=True)  # forward over forward, the least supported, comes last
    call = PureCall(fn, args, kwargs or {}, reference)
    request = Request(
        atol=atol,
        rtol=rtol,
        seed=seed_from(call.differentiable) if seed is None else seed,
        stopwatch=stopwatch,
        max_calls=max_calls or math.inf,
    )
    try:
        with torch.inference_mode(False), torch.enable_grad():
            versions = versions_of(call, chosen[0], request)
            nestings = (n for depth in range(order) for n in product(chosen, repeat=depth + 1))
            checked = tuple(check_nesting(versions, nesting, request) for nesting in nestings)
    finally:
        call.random_state.restore()
    inputs, outputs = tuple(versions.given.input_names), tuple(versions.given.output_names)
    return Report(inputs, outputs, checked, request.seed, call.unchecked(), tuple(dict.fromkeys(request.notes)))
