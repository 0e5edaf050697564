"""Lets runs share a checkout for as long as none leaves a file, and has each start without those of others."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gradaudit.common.files import site_packages
from gradaudit.workers.litter import JOURNAL, Litter


@dataclass(eq=False)
class Turn:
    """One run's use of the checkout. What it says of files is known once it has ended."""

    journal: Path
    alone: bool
    crowded: bool = False  # whether another run overlapped it
    littered: bool = False  # whether it, or such a run, made files. Its worker has been stopped then
    unsure: bool = False  # whether files changed that could not be put back

    @property
    def is_void(self) -> bool:
        """Whether another run's files may have helped or harmed it."""
        return self.crowded and self.littered


class Checkout:
    def __init__(self, scratch: Path, out: Path | None) -> None:
        self._scratch, self._out = scratch, out
        self._began = scratch.stat().st_mtime_ns  # by the file system's clock
        self._litter: Litter | None = None
        self._numbers = itertools.count()
        self._change = threading.Condition()
        self._turns: list[Turn] = []
        self._waiting_alone, self._littered = 0, False

    @contextmanager
    def turn(self, root: str, stop: Callable[[], object], *, alone: bool) -> Iterator[Turn]:
        """Holds a run. `stop` must end its processes, which might write on."""
        turn = Turn(self._scratch / f"{next(self._numbers)}{JOURNAL}", alone)
        with self._change:
            own = None if site_packages(Path(root)) else Path(root)
            litter = self._litter = self._litter or Litter(own, self._scratch, self._out, self._began)
            self._waiting_alone += alone
            self._change.wait_for(lambda: not self._turns if alone else self._has_room())
            self._waiting_alone -= alone
            for other in self._turns:
                other.crowded = turn.crowded = True
            self._turns.append(turn)
        try:
            yield turn
        finally:
            with self._change:
                self._end(turn, litter, stop)

    def changed(self) -> list[Path]:
        return self._litter.changed() if self._litter else []

    def _has_room(self) -> bool:
        return not (self._littered or self._waiting_alone or any(turn.alone for turn in self._turns))

    def _end(self, turn: Turn, litter: Litter, stop: Callable[[], object]) -> None:
        made, unsure = litter.find()
        for each in self._turns:
            each.unsure |= unsure
        turn.littered = self._littered = self._littered or bool(made)
        self._turns.remove(turn)
        if not self._littered:
            turn.journal.unlink(missing_ok=True)
        else:
            stop()
            if not self._turns:
                litter.remove()
                self._littered = False
        self._change.notify_all()
