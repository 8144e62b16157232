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


class _Arena:
    def __init__(self) -> None:
        self.lock = Lock()
        self._block: Any = None
        self._oversized_leases = 0

    def block(self, memory: Memory, nbytes: int) -> Any:
        held = -1 if self._block is None else len(self._block)
        self._oversized_leases = self._oversized_leases + 1 if held > max(2 * nbytes, 1 << 20) else 0
        if held < nbytes or self._oversized_leases > _LEASES_BEFORE_SHRINKING:
            self._block = None
            self._block = memory.allocate_arena(nbytes)
        return self._block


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
            function.run(inputs, outputs, (arena.block(self._memory, arena_bytes),))
        return outputs

    def release(self) -> None:
        """Free the arenas. One that is out goes when its task ends."""
        self.renew()
