"""Owns the arenas that tasks lease. Their number bounds how many tasks run at once."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from threading import Lock
from typing import Any

from dataflow_rt.scheduler.forking import ForkAware
from dataflow_rt.scheduler.function import IFunction
from dataflow_rt.scheduler.memory import Memory

# An arena that has been over twice too large for this many leases is given back.
_LEASES_BEFORE_SHRINKING = 32
_SMALL_BYTES = 1 << 20


class _Arena:
    def __init__(self) -> None:
        self.lock = Lock()
        self.block: Any = None
        self.oversized_leases = 0


class TensorManager(ForkAware):
    def __init__(self, memory: Memory, arenas: int) -> None:
        self._memory = memory
        self._count = arenas
        self._turn = count()
        super().__init__()

    def renew(self) -> None:
        self._arenas = [_Arena() for _ in range(self._count)]

    def run(self, function: IFunction, inputs: Sequence[Any], arena_bytes: int) -> list[Any]:
        """Run a function sequence on a leased arena, waiting for one if all are out."""
        arenas = self._arenas
        for arena in arenas:
            if not arena.lock.locked():
                break
        else:
            arena = arenas[next(self._turn) % len(arenas)]
        outputs: list[Any] = []
        # A plain lock for each arena: unlike a semaphore or a queue, Ctrl-C cannot leak it.
        with arena.lock:
            block = arena.block
            if block is not None and arena_bytes <= len(block) <= max(2 * arena_bytes, _SMALL_BYTES):
                arena.oversized_leases = 0
            else:
                del block
                block = self._resize(arena, arena_bytes)
            function.run(inputs, outputs, (block,))
        return outputs

    def release(self) -> None:
        """Free the arenas. One that is out goes when its task ends."""
        self.renew()

    def _resize(self, arena: _Arena, nbytes: int) -> Any:
        block = arena.block
        if block is not None and len(block) >= nbytes:
            arena.oversized_leases += 1
            if arena.oversized_leases <= _LEASES_BEFORE_SHRINKING:
                return block
            for other in self._arenas:  # Small calls may never lease these, which would then stay large.
                if not other.lock.locked():
                    other.block = None
        arena.block = block = None  # Freed first, so that the old and the new are never both held.
        arena.block = block = self._memory.allocate_arena(nbytes)
        arena.oversized_leases = 0
        return block
