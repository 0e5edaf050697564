"""Which of a project's hand-written backwards its gradient checks reach."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gradaudit.source.backwards import Backward, Backwards
from gradaudit.watch.reach import Reached, Reaches
from gradaudit.watch.taps import Taps


class Coverage:
    """Changes torch for the rest of the process's life.

    Make one, before the suite is imported: modules keep `Function.apply` and `gradcheck` under names of their own.
    """

    def __init__(self, root: Path) -> None:
        self.taps = Taps(Backwards(root))
        self.reaches = Reaches(self.taps)

    @contextmanager
    def checked(self) -> Iterator[set[Backward]]:
        """Gives a set that fills with each backward that a check in the block runs."""
        found: set[Backward] = set()

        def note(reached: Reached) -> None:
            if reached.ran_backward:
                found.add(reached.backward)

        before, self.reaches.on_new = self.reaches.on_new, note
        self.reaches.found.clear()
        try:
            yield found
        finally:
            self.reaches.on_new = before
