"""The table of checks: what each differentiates, and how torch runs it. Needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple


class TorchTest(NamedTuple):
    """A test of PyTorch's own suite."""

    cls: str
    method: str


@dataclass(frozen=True, kw_only=True)
class Check:
    name: str
    modes: tuple[Literal["rev", "fwd"], ...]  # in the order applied
    inplace: bool = False  # of the op's in-place variant
    weight: float = 1.5  # a guess at relative cost
    torch_test: TorchTest | None = None  # None where torch's checker cannot do it
    torch_options: Mapping[str, bool] = field(default_factory=dict)  # of `torch_function`
    torch_flags: tuple[str, ...] = ()  # the fields by which one of torch's OpInfos claims it

    @property
    def torch_function(self) -> str:
        """Names the function of `torch.autograd` that runs it."""
        return "gradcheck" if len(self.modes) == 1 else "gradgradcheck"

    @property
    def options(self) -> dict[str, Any]:
        """Gives the order and modes of `check_grads` that include it."""
        return {"order": len(self.modes), "modes": tuple(mode for mode in ("rev", "fwd") if mode in self.modes)}


def _in_place(check: Check, *, weight: float, method: str) -> Check:
    assert check.torch_test
    test = TorchTest(cls=check.torch_test.cls, method=method)
    return replace(check, name=f"inplace_{check.name}", inplace=True, weight=weight, torch_test=test)


_GRAD = Check(
    name="grad",
    modes=("rev",),
    weight=2,
    torch_test=TorchTest(cls="TestBwdGradients", method="test_fn_grad"),
    torch_flags=("supports_autograd",),
)
_GRADGRAD = Check(
    name="gradgrad",
    modes=("rev", "rev"),
    weight=8,
    torch_test=TorchTest(cls="TestBwdGradients", method="test_fn_gradgrad"),
    torch_flags=("supports_autograd", "supports_gradgrad"),
)
_FORWARD_AD = Check(
    name="forward_ad",
    modes=("fwd",),
    torch_test=TorchTest(cls="TestFwdGradients", method="test_forward_mode_AD"),
    torch_options={"check_forward_ad": True, "check_backward_ad": False},
    torch_flags=("supports_forward_ad",),
)
_FORWARD_OVER_REVERSE = Check(
    name="fwgrad_bwgrad",
    modes=("rev", "fwd"),
    weight=6,
    torch_test=TorchTest(cls="TestFwdGradients", method="test_fn_fwgrad_bwgrad"),
    torch_options={"check_fwd_over_rev": True, "check_rev_over_rev": False, "check_undefined_grad": False},
    torch_flags=("supports_autograd", "supports_fwgrad_bwgrad"),
)

# Reports list checks in this order, and of several faults the fuzzer reports the earliest.
CHECKS = {
    check.name: check
    for check in (
        _GRAD,
        _GRADGRAD,
        _FORWARD_AD,
        _FORWARD_OVER_REVERSE,
        _in_place(_GRAD, weight=1.9, method="test_inplace_grad"),
        _in_place(_GRADGRAD, weight=7, method="test_inplace_gradgrad"),
        _in_place(_FORWARD_AD, weight=1.5, method="test_inplace_forward_mode_AD"),
        Check(name="fwgrad_fwgrad", modes=("fwd", "fwd")),
        Check(name="bwgrad_fwgrad", modes=("fwd", "rev")),
    )
}
TORCH_TESTS = {name: check.torch_test for name, check in CHECKS.items() if check.torch_test}  # what a scan can run
NESTINGS = {name: check.modes for name, check in CHECKS.items() if not check.inplace}  # what the fuzzer can run
PLAIN_CHECKS = tuple(name for name in NESTINGS if name in TORCH_TESTS)  # what our OpInfos can claim
