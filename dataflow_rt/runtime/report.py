"""What a call will need in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dataflow_rt.lowering.binding import Binding
from dataflow_rt.runtime.engine import Part
from dataflow_rt.scheduler.lifetimes import Lifetime, live_bytes


@dataclass(frozen=True)
class MemoryPlan:
    """Activations and scratch, leaving out the model's inputs and outputs and any dynamic tensor."""

    peak_bytes: int
    """What the plan takes, over all tasks that run at once."""
    lower_bound_bytes: int
    """The most bytes live at one step, for the same tasks."""
    unshared_bytes: int
    """What they would take if no tensor's memory were reused."""
    constant_bytes: int
    """The weights that the functions read, as packed."""


def report_memory(parts: Sequence[Part], lanes: int) -> MemoryPlan:
    binding = max(parts, key=lambda part: len(part.rows or ())).binding
    copies = min(lanes, len(parts))
    inside = [[task.plan.lifetimes[buffer] for buffer in task.plan.offsets] for task in binding.tasks]
    between = _between_tasks(binding)
    held = live_bytes([*between, Lifetime(0, len(inside) - 1, 0)])
    arenas = sorted((task.plan.arena_bytes for task in binding.tasks), reverse=True)[
        : max(1, lanes // copies)
    ]
    bound = max(max(live_bytes(own), default=0) + other for own, other in zip(inside, held, strict=True))
    unshared = sum(lifetime.nbytes for lifetimes in (*inside, between) for lifetime in lifetimes)
    return MemoryPlan(
        copies * (sum(arenas) + max(held)), copies * bound, copies * unshared, _constant_bytes(binding)
    )


def _between_tasks(binding: Binding) -> list[Lifetime]:
    last = {operand: index for index, task in enumerate(binding.tasks) for operand in task.inputs}
    return [
        Lifetime(index, last[operand], tensor.buffer.nbytes or 0)
        for index, task in enumerate(binding.tasks)
        for operand, tensor in zip(task.outputs, task.plan.outputs, strict=True)
        if operand not in binding.graph.outputs
    ]


def _constant_bytes(binding: Binding) -> int:
    buffers = {x.buffer for task in binding.tasks for step in task.plan.steps for x in step.tensors}
    packings = {packing.key or id(packing): packing.nbytes for packing in binding.packings}
    return sum(buffer.nbytes or 0 for buffer in buffers if buffer.constant is not None) + sum(
        packings.values()
    )
