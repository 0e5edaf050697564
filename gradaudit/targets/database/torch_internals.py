"""Everything that gradaudit takes from torch's private test modules.

Importing them has side effects on the whole process, so only workers do it.
"""

import copy
import random
import unittest
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from gradaudit.common.errors import InputError
from gradaudit.ops.checks import CHECKS, TORCH_TESTS, Check
from gradaudit.targets.records import Case

try:
    from torch.testing._internal.common_device_type import instantiate_device_type_tests, ops
    from torch.testing._internal.common_dtype import floating_types
    from torch.testing._internal.common_utils import TestGradients, skipIfSlowGradcheckEnv
    from torch.testing._internal.opinfo.core import DecorateInfo, OpInfo, SampleInput
except ImportError as error:
    raise InputError(
        f"The private test modules of torch {torch.__version__} are not where gradaudit expects them ({error}). "
        "Upgrade gradaudit. Targets that use none of torch's OpInfos still work."
    ) from error

__all__ = [
    "DecorateInfo",
    "OpInfo",
    "build_test",
    "effect_of",
    "skipIfSlowGradcheckEnv",
    "test_name",
    "tiny_op",
]

_NO_FORWARD_AD = NotImplementedError, "Trying to use forward AD with .* that does not support it"
_NO_GRADGRAD = RuntimeError, "derivative for .* is not implemented"


class Effect(NamedTuple):
    skip: str | None = None  # the reason
    slow: bool = False
    xfail: bool = False


def effect_of(decorator: Any) -> Effect:
    """Finds what a decorator does to any test, by trying it on an empty one."""

    def probe() -> None: ...

    with suppress(Exception):
        marks = vars(decorator(probe))
        reason = str(marks.get("__unittest_skip_why__", "")) if marks.get("__unittest_skip__") else None
        return Effect(reason, "slow_test" in marks, "__unittest_expecting_failure__" in marks)
    return Effect()


def test_name(op: Any, check: str) -> tuple[str, str]:
    """Names the class and method of PyTorch's suite that do the work of this check for this op."""
    cls, method = TORCH_TESTS[check]
    return cls, "test_fn_fail_gradgrad" if check == "gradgrad" and not op.supports_gradgrad else method


def build_test(op: Any, case: Case, repeat: int) -> unittest.TestCase:
    """Builds the case as a test of torch's own making: with its set-up, its seeds and the op's decorators."""
    cls, method = test_name(op, case.check)

    def body(self: Any, device: str, dtype: torch.dtype, op: Any) -> None:
        _check(self, CHECKS[case.check], device, dtype, op)

    # Samples are seeded from the test's qualified name, and decorators are matched against its names.
    body.__name__, body.__qualname__ = method, f"{cls}.{method}"
    if repeat:
        op = copy.copy(op)
        op.sample_inputs = partial(_other_samples, op.sample_inputs, repeat)
    scope: dict[str, Any] = {
        cls: type(cls, (TestGradients,), {method: ops([op], dtypes=[getattr(torch, case.dtype)])(body)})
    }
    instantiate_device_type_tests(scope[cls], scope, only_for=[case.device])
    (test_class,) = scope.values()
    (name,) = (name for name in vars(test_class) if name.startswith(method))
    test: unittest.TestCase = test_class(name)
    return test


def _other_samples(sample_inputs: Callable[..., Any], seed: int, *args: Any, **kwargs: Any) -> Any:
    for reseed in (torch.manual_seed, random.seed, np.random.seed):
        reseed(seed)
    return sample_inputs(*args, **kwargs, set_seed=False)


def _check(test: Any, check: Check, device: str, dtype: torch.dtype, op: Any) -> None:
    """Runs the check. An op that does not claim a derivative must say so with the usual error, which takes time too."""
    variant = test._get_safe_inplace(op.get_inplace()) if check.inplace else op.get_op()
    forward = check.modes[-1] == "fwd"
    helper, options = "gradcheck", {}
    if len(check.modes) == 2:
        helper = "fwgrad_bwgrad" if forward else "bwgrad_bwgrad"
    elif forward:
        batched = op.check_inplace_batched_forward_grad if check.inplace else op.check_batched_forward_grad
        options = {**check.torch_options, "check_batched_grad": False, "check_batched_forward_grad": batched}
    may_refuse = forward or (len(check.modes) == 2 and not check.inplace)
    refusal = _NO_FORWARD_AD if forward else _NO_GRADGRAD
    refuses = may_refuse and not getattr(op, check.torch_flags[-1])
    with test.assertRaisesRegex(*refusal) if refuses else nullcontext():
        test._check_helper(device, dtype, op, variant, helper, **options)


def tiny_op() -> Any:
    """Makes an op to warm torch's test machinery on."""

    def samples(op: Any, device: str, dtype: torch.dtype, requires_grad: bool, **_: Any) -> list[Any]:
        return [SampleInput(torch.ones(1, device=device, dtype=dtype, requires_grad=requires_grad))]

    return OpInfo("sin", dtypes=floating_types(), sample_inputs_func=samples)
