"""Gives each fork of a pytest session its own files for captured output."""

import os
import sys
import tempfile

import pytest


class ForkedCapture:
    """Forks would share pytest's files. Errors go to the worker's log instead, where a crash leaves its last words."""

    def __init__(self, config: pytest.Config) -> None:
        self._descriptors: tuple[int, int] | None = None
        self._owner = 0
        manager = config.pluginmanager.get_plugin("capturemanager")
        if manager and config.getoption("capture") == "fd":
            manager.resume_global_capture()
            self._descriptors = sys.stdout.fileno(), sys.stderr.fileno()
            manager.suspend_global_capture(in_=True)

    def claim(self) -> None:
        if self._descriptors and self._owner != os.getpid():
            self._owner = os.getpid()
            with tempfile.TemporaryFile() as file:
                os.dup2(file.fileno(), self._descriptors[0])
            os.dup2(2, self._descriptors[1])
