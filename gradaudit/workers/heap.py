"""Python's garbage collector walks every object again and again while a large heap is being built."""

import gc

_USUAL = gc.get_threshold()


def grow() -> None:
    """Collects rarely from now on."""
    gc.set_threshold(500_000, 1000, 1000)


def settle() -> None:
    """Collects as usual again, but leaves out what is there: looking at it would copy its pages in a fork."""
    gc.freeze()
    gc.set_threshold(*_USUAL)
