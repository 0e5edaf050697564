"""Starts pytest inside a worker, so that it leaves nothing in the checkout and starts no process of its own."""

import os
import sys
import tempfile
from collections.abc import Generator
from contextlib import redirect_stderr
from pathlib import Path

import pytest

from gradaudit.common.errors import InputError
from gradaudit.targets.records import TargetSpec
from gradaudit.targets.suite.discovery import adopt_test_files
from gradaudit.workers.process import SCRATCH

# Plugins that would start processes of their own, or change a test's time.
_NEUTRAL = {"xdist": "-n0", "pytest_cov": "--no-cov"}


def start_pytest(spec: TargetSpec, plugin: object) -> InputError:
    """`plugin` is to take over once the tests are collected, and never return. If pytest ends first, gives why."""
    sys.path.append(spec.cwd)  # as `python -m pytest` would, but behind what is installed
    scratch = os.environ["PYTEST_DEBUG_TEMPROOT"] = tempfile.mkdtemp(dir=os.environ[SCRATCH])
    options = ["--color=no", "--maxfail=0", "-o", f"cache_dir={scratch}/cache"]
    options += ["-W", "ignore::pytest.PytestAssertRewriteWarning"]  # about our own package, which is loaded already
    errors, guest = Path(scratch, "errors"), _Guest(spec)
    with errors.open("w") as file, redirect_stderr(file):
        pytest.main([*spec.names, *spec.pytest_args, *options], plugins=[guest, plugin])
    text = errors.read_text(errors="replace") + guest.error
    lines = [line.removeprefix("E  ").strip() for line in text.splitlines() if line.strip()]
    why = [line for line in lines if "error:" in line] or lines[:1] + lines[1:][-1:] or ["it ran no collection"]
    return InputError(f"pytest could not start on {spec.label}: {' '.join(why)}")


class _Guest:
    def __init__(self, spec: TargetSpec) -> None:
        self._spec = spec
        self.error = ""  # that ended the session

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config, args: list[str]) -> Generator[None]:
        args += (option for name, option in _NEUTRAL.items() if early_config.pluginmanager.has_plugin(name))
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.option.basetemp = None  # each worker would empty it under the others
        adopt_test_files(config, self._spec.names)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        session.config.option.tbstyle = "no"  # drawing a traceback that nobody reads takes a tenth of a second

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.error = excinfo.exconly()

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.error = excinfo.exconly()
