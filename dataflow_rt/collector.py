"""Keeps Python's garbage collector from walking a large graph over and over while it is built."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 1 << 30


@contextmanager
def postponing_full_collections() -> Iterator[None]:
    """Young garbage is still collected. Where blocks overlap, the first to begin restores the setting."""
    thresholds = gc.get_threshold()
    try:
        if thresholds[2] != _NEVER:
            gc.set_threshold(*thresholds[:2], _NEVER)
        yield
    finally:
        if thresholds[2] != _NEVER:
            gc.set_threshold(*thresholds)
