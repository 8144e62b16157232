"""One limit on the memory of all of a model's tasks, whoever runs them and however many calls there are.

A task waits until its arena fits beside the others. Idle arenas count too, and are given back to make
room. Work that needs more than one arena (subgraphs, dynamic tensors, values between tasks) runs alone:
two such could each wait for what the other holds.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from threading import Condition, Lock, get_ident
from typing import Any

from dataflow_rt.scheduler.errors import MemoryLimitError
from dataflow_rt.scheduler.forking import ForkAware
from dataflow_rt.scheduler.function import IFunction
from dataflow_rt.scheduler.memory import Memory
from dataflow_rt.scheduler.plan import TaskPlan
from dataflow_rt.scheduler.tensor_manager import TensorManager
from dataflow_rt.scheduler.tensors import Tensor


@dataclass(eq=False)
class _Arena:
    memory: Memory
    nbytes: int
    block: Any = None


class Budget(ForkAware):
    def __init__(self, limit: int, most_tasks: int) -> None:
        self.limit = limit
        self._most_tasks = most_tasks
        super().__init__()

    def renew(self) -> None:
        self._changed = Condition()
        # Held by whoever is next, so that small tasks cannot keep a large one waiting for ever.
        self._turn = Lock()
        self._leased: set[_Arena] = set()
        self._idle: list[_Arena] = []
        self._sole_thread: int | None = None
        self._outside_arenas = _Tally(0)

    @contextmanager
    def lease(self, memory: Memory, nbytes: int) -> Iterator[Any]:
        arena = _Arena(memory, nbytes)
        try:
            if self._sole_thread == get_ident():
                self._admit(arena)
            else:
                with self._turn, self._changed:
                    self._changed.wait_for(lambda: self._has_room(nbytes))
                    self._admit(arena)
            if arena.block is None:
                arena.block = memory.allocate_arena(nbytes)
            yield arena.block
        finally:
            with self._changed:
                if arena in self._leased:
                    self._leased.remove(arena)
                    self._idle += [arena] * (arena.block is not None)
                self._changed.notify_all()

    @contextmanager
    def alone(self, nbytes: int) -> Iterator[None]:
        """Take the whole budget for this thread, with `nbytes` of it set aside."""
        with self._turn:
            try:
                with self._changed:
                    self._changed.wait_for(lambda: not self._leased)
                    self._sole_thread, self._outside_arenas = get_ident(), _Tally(nbytes)
                    self._make_room(0)
                yield
            finally:
                self._sole_thread, self._outside_arenas = None, _Tally(0)

    def charge(self, array: Any) -> None:
        """Count a dynamic tensor for as long as it lives. Only work that runs alone makes them."""
        self._outside_arenas.add(array)
        with self._changed:
            self._make_room(0)

    def release(self) -> None:
        with self._changed:
            self._idle.clear()

    def _in_use(self) -> int:
        return self._outside_arenas.nbytes + sum(arena.nbytes for arena in self._leased)

    def _has_room(self, nbytes: int) -> bool:
        fits = self._in_use() + nbytes <= self.limit and len(self._leased) < self._most_tasks
        return fits or not self._leased

    def _admit(self, arena: _Arena) -> None:
        with self._changed:
            # A spare that is larger saves faulting pages in, but must not take another task's room.
            most = max(arena.nbytes, min(2 * arena.nbytes, self.limit // self._most_tasks))
            most = arena.nbytes if self._sole_thread else min(most, self.limit - self._in_use())
            for spare in self._idle:
                if spare.memory is arena.memory and arena.nbytes <= spare.nbytes <= most:
                    self._idle.remove(spare)
                    arena.nbytes, arena.block = spare.nbytes, spare.block
                    break
            self._make_room(arena.nbytes)
            self._leased.add(arena)

    def _make_room(self, nbytes: int) -> None:
        needed = self._in_use() + nbytes
        if needed > self.limit:
            raise MemoryLimitError(
                f"memory_limit is {self.limit:,} bytes, and this run has come to need {needed:,}: "
                "the sizes in its subgraphs or dynamic tensors were not known before it began",
                needed,
            )
        del self._idle[: -2 * self._most_tasks]
        while needed + sum(arena.nbytes for arena in self._idle) > self.limit:
            self._idle.pop(0).block = None


class _Tally:
    """Bytes set aside, and those of arrays that are still alive."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._arrays: dict[int, weakref.ref[Any]] = {}

    def add(self, array: Any) -> None:
        key, nbytes = id(array), array.nbytes

        def forget(_: object) -> None:
            self.nbytes -= nbytes
            del self._arrays[key]

        if key not in self._arrays:
            self._arrays[key] = weakref.ref(array, forget)
            self.nbytes += nbytes


class BudgetedManager(TensorManager):
    """Leases one backend's arenas from a budget that it shares with the others."""

    def __init__(self, memory: Memory, budget: Budget) -> None:
        super().__init__(memory, arenas=0)
        self._budget = budget

    def run(self, function: IFunction, inputs: Sequence[Any], arena_bytes: int) -> list[Any]:
        outputs: list[Any] = []
        with self._budget.lease(self._memory, arena_bytes) as arena:
            function.run(inputs, outputs, (arena,))
        return outputs

    def release(self) -> None:
        self._budget.release()


def charging(plan: TaskPlan, budget: Budget, exempt: Collection[Tensor]) -> TaskPlan:
    """The plan, with each dynamic tensor counted against the budget as soon as it is made."""
    steps = []
    for step in plan.steps:
        if positions := tuple(at for at, x in enumerate(step.outputs) if x.is_dynamic and x not in exempt):
            step = replace(step, function=_ChargedFunction(step.function, positions, budget))
        steps.append(step)
    return replace(plan, steps=tuple(steps))


@dataclass(frozen=True)
class _ChargedFunction:
    function: IFunction
    positions: tuple[int, ...]
    budget: Budget

    def prepare(self) -> None:
        self.function.prepare()

    def run(self, inputs: Sequence[Any], outputs: list[Any], scratch: Sequence[Any]) -> None:
        self.function.run(inputs, outputs, scratch)
        for position in self.positions:
            value = outputs[position]
            for array in value if isinstance(value, list) else [value]:
                if array is not None:
                    self.budget.charge(array)
