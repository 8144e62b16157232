"""Keeps our threads off each other's cores.

Linux often wakes a thread on its waker's core, and can leave the two there for tens of milliseconds beside
an idle one. No thread is pinned: one that collides is only barred from the cores that are taken.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable
from contextlib import suppress

# Elsewhere, `current_core` is None.
current_core = ctypes.PyDLL(None).sched_getcpu if hasattr(os, "sched_setaffinity") else None


def bar_from(thread: int, taken: Iterable[int]) -> None:
    """Let a thread run on all of the caller's cores but these."""
    with suppress(OSError):  # No other core is left, or a sandbox forbids it.
        os.sched_setaffinity(thread, os.sched_getaffinity(0).difference(taken))


def move_off(taken: Iterable[int]) -> None:
    """Move the calling thread, which may be the user's, and so keeps the affinity that it had."""
    allowed = os.sched_getaffinity(0)
    try:
        bar_from(0, taken)
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, allowed)
