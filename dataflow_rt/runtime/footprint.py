"""The memory that one binding takes, over all of its tasks."""

from __future__ import annotations

from dataflow_rt.lowering.binding import Binding
from dataflow_rt.scheduler.lifetimes import Lifetime, live_bytes


def peak_bytes(binding: Binding, lanes: int = 1) -> int:
    """Its arenas, with `lanes` tasks at once, and the values between its tasks."""
    arenas = 0
    for backend in {task.backend for task in binding.tasks}:
        arenas += max(task.plan.arena_bytes for task in binding.tasks if task.backend == backend)
    if lanes > 1:  # An arena grows to the largest task that it has served.
        others = _overlapping_arenas(binding)
        arenas += min(lanes - 1, len(others) - 1) * max(others) if others else 0
    return arenas + max(held_bytes(binding))


def held_bytes(binding: Binding) -> list[int]:
    """The bytes between tasks while each task runs, if they run in the order planned."""
    return live_bytes([*between_tasks(binding), Lifetime(0, len(binding.tasks) - 1, 0)])


def between_tasks(binding: Binding) -> list[Lifetime]:
    """Lifetimes that count tasks, not steps. The model's own outputs are left out."""
    last = {operand: index for index, task in enumerate(binding.tasks) for operand in task.inputs}
    results = set(binding.graph.outputs)
    return [
        Lifetime(index, last[operand], tensor.buffer.nbytes or 0)
        for index, task in enumerate(binding.tasks)
        for operand, tensor in zip(task.outputs, task.plan.outputs, strict=True)
        if operand not in results
    ]


def _overlapping_arenas(binding: Binding) -> list[int]:
    """The arenas of the tasks that may run beside another. Sets of tasks are the bits of an integer."""
    waits_for: dict[object, int] = {}
    overlapping = 0
    for index, task in enumerate(binding.tasks):
        ancestors = 0
        for operand in task.inputs:
            ancestors |= waits_for.get(operand, 0)
        if unrelated := ancestors ^ ((1 << index) - 1):
            overlapping |= unrelated | 1 << index
        waits_for.update(dict.fromkeys(task.outputs, ancestors | 1 << index))
    return [task.plan.arena_bytes for index, task in enumerate(binding.tasks) if overlapping >> index & 1]
