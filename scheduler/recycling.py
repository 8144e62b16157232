"""Hands out again the memory of results that their callers have dropped.

The C allocator gives blocks of middling size back to the system, and then each of their pages faults anew.
That takes several times as long as filling them, as a decoder does with its cache on every step.
"""

from __future__ import annotations

import weakref
from collections import deque
from contextlib import suppress

import numpy as np

# Smaller blocks stay in the C allocator's heap, and NumPy asks for huge pages for larger ones.
SIZES = range(128 << 10, 4 << 20)
_MOST_SPARE_BYTES = 16 << 20

# Only atomic operations touch it, since a block may come back on any thread and at any moment.
_spare: deque[np.ndarray] = deque()


def allocate(nbytes: int) -> np.ndarray:
    # Sizes are rounded up by at most an eighth, so that a tensor that grows slowly finds its blocks again.
    step = 1 << (nbytes.bit_length() - 4)
    size = -(-nbytes // step) * step
    storage = _take(size)
    # Over a memoryview, so that views refer to this array, and it lives exactly as long as any of them.
    block = np.frombuffer(storage.data, np.uint8, nbytes)
    weakref.finalize(block, _give_back, storage).atexit = False
    return block


def _take(size: int) -> np.ndarray:
    for _ in range(len(_spare)):
        try:
            storage = _spare.popleft()
        except IndexError:
            break
        if len(storage) == size:
            return storage
        _spare.append(storage)
    return np.empty(size, np.uint8)


def _give_back(storage: np.ndarray) -> None:
    _spare.append(storage)
    with suppress(IndexError):
        while sum(map(len, _spare.copy())) > _MOST_SPARE_BYTES:
            _spare.popleft()


def release() -> None:
    _spare.clear()
