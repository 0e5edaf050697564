"""Inside a worker: Hypothesis draws examples and proposes smaller ones. Other workers run them.

So an example can kill its worker without ending the search, and a crash shrinks like any other fault.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import Unsatisfiable

from gradaudit.common.errors import InputError
from gradaudit.fuzz.records import Batch, Example
from gradaudit.fuzz.worker.subject import subject
from gradaudit.targets.database.base import Database
from gradaudit.workers.process import SCRATCH


class _Fails(Exception):
    pass


class _Stop(BaseException):
    """Ends the shrinking. Not an Exception, so that Hypothesis does not take it for a failure to shrink."""


def explore(strategy: st.SearchStrategy[Example], number: int, size: int, test: Callable[[Example], object]) -> None:
    """Calls `test` on `size` examples, and shrinks the one on which it raises."""

    @seed(number)
    @settings(
        settings.get_profile("default"),  # not the one that the target or a CI variable has loaded
        max_examples=size,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        verbosity=Verbosity.quiet,
    )
    @given(strategy)
    def run(example: Example) -> None:
        test(example)

    run()


def warm(database: Database) -> None:
    """Has Hypothesis read the constants in every local module once, and cache them out of sight."""
    set_hypothesis_home_dir(Path(os.environ[SCRATCH], "hypothesis"))
    for name in database.ops:
        if (op := subject(database, name)).caller.declared:
            with suppress(Exception):  # reported if the op is selected
                op.examples("cpu")
    explore(st.integers().map(lambda _: Example("", "", (), ())), 0, 50, id)


def draw(database: Database, batch: Batch) -> list[Example] | str:
    """Draws the examples, or says why there are none."""
    op, drawn = subject(database, batch.op), list[Example]()
    try:
        explore(op.examples(batch.device), batch.seed, batch.size, drawn.append)
    except InputError:
        raise
    except Exception as error:
        why = f"{type(error).__name__}: {error}".partition("\n")[0]
        if op.caller.declared:
            raise InputError(f"The strategy of {batch.op} fails: {why}") from None
        return "no sample has a tensor that requires grad" if isinstance(error, Unsatisfiable) else f"samples: {why}"
    return list(dict.fromkeys(drawn))


class _Shrinker:
    """Hypothesis as something to ask. It wants to call its test, so it runs in a thread that waits for each answer."""

    def __init__(self, strategy: st.SearchStrategy[Example], batch: Batch, start: Example) -> None:
        self.proposals: SimpleQueue[Example | None] = SimpleQueue()
        self.answers: SimpleQueue[bool | None] = SimpleQueue()
        self._start, self._fails = start, dict[Example, bool]()
        threading.Thread(target=self._run, args=(strategy, batch), daemon=True).start()

    def _run(self, strategy: st.SearchStrategy[Example], batch: Batch) -> None:
        with suppress(Exception, _Stop):
            explore(strategy, batch.seed, batch.size, self._test)
        self.proposals.put(None)

    def _test(self, example: Example) -> None:
        if example == self._start:  # the batch has been drawn again, up to here
            self._fails[example] = True
        elif self._fails and example not in self._fails:
            self.proposals.put(example)
            if (answer := self.answers.get()) is None:
                raise _Stop
            self._fails[example] = answer
        if self._fails.get(example):
            raise _Fails


_shrinker: _Shrinker


def first_proposal(database: Database, batch: Batch, start: Example) -> Example | None:
    global _shrinker
    _shrinker = _Shrinker(subject(database, batch.op).examples(batch.device), batch, start)
    return _shrinker.proposals.get()


def next_proposal(_: Database, fails: bool | None) -> Example | None:
    """Gives the next proposal, once told whether the last has the fault. None as the answer ends the shrinking."""
    _shrinker.answers.put(fails)
    return _shrinker.proposals.get()
