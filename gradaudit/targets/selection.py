"""Which cases the filters choose."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

from gradaudit.common.errors import InputError, require_known, unknown
from gradaudit.ops.checks import TORCH_TESTS
from gradaudit.ops.dtypes import DEVICES, DTYPES
from gradaudit.targets.records import Case


@cache
def _pattern(glob: str) -> re.Pattern[str]:
    """Compiles a glob. Only `*` and `?` are wild, since test ids have brackets. A test goes by its last names too."""
    body = re.escape(glob).replace(r"\*", ".*").replace(r"\?", ".")
    return re.compile(rf"(?:.*::)?{body}(?:\[.*\]|::.*)?", re.DOTALL)


@dataclass(frozen=True)
class Selection:
    """The filters of a command. An empty one chooses everything."""

    ops: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_known("check", self.checks, TORCH_TESTS)
        require_known("dtype", self.dtypes, DTYPES)
        require_known("device", self.devices, DEVICES)

    def has_op(self, name: str) -> bool:
        return not self.ops or any(_pattern(glob).fullmatch(name) for glob in self.ops)

    def has(self, case: Case) -> bool:
        """Whether the filters choose the case, leaving its device aside."""
        return (
            (not self.checks or case.check in self.checks)
            and (not self.dtypes or case.dtype in self.dtypes)
            and self.has_op(case.op)
        )

    def require_ops(self, names: Collection[str]) -> None:
        for glob in self.ops:
            if not any(map(_pattern(glob).fullmatch, names)):
                raise unknown("op or test", glob, {name.rpartition("::")[2] for name in names})

    def require_cases(self, cases: Collection[Case]) -> None:
        self.require_ops({case.op for case in cases})
        if cases and not any(map(self.has, cases)):
            raise InputError("No case matches all of --ops, --check and --dtype.")
