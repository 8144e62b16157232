"""A task's steps, with a place for every buffer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dataflow_rt.scheduler.function import Step
from dataflow_rt.scheduler.lifetimes import Lifetime, find_lifetimes, live_bytes
from dataflow_rt.scheduler.planners import place
from dataflow_rt.scheduler.tensors import Buffer, Tensor
from dataflow_rt.scheduler.verifier import verify


@dataclass(frozen=True, eq=False)
class TaskPlan:
    """Buffers with an offset live in the arena. The rest are inputs, outputs, constants or dynamic."""

    steps: tuple[Step, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    lifetimes: Mapping[Buffer, Lifetime]
    offsets: Mapping[Buffer, int]
    arena_bytes: int
    planner: str = ""

    def live_bytes(self) -> list[int]:
        """The bytes of the arena that are in use at each step."""
        every_step = Lifetime(0, len(self.steps) - 1, 0)
        return live_bytes([every_step, *(self.lifetimes[buffer] for buffer in self.offsets)])


def plan_task(
    steps: Sequence[Step],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    planner: str = "auto",
    alignment: int = 1,
) -> TaskPlan:
    """Plan activations and scratch together. What enters or leaves the task is never in its arena."""
    lifetimes = find_lifetimes(steps)
    outside = {tensor.buffer for tensor in (*inputs, *outputs)}
    inside = [buffer for buffer in lifetimes if buffer not in outside and buffer.nbytes is not None]
    # Sizes that are all multiples of `alignment` give offsets that are too.
    needed = [
        Lifetime(first, last, -(-nbytes // alignment) * alignment)
        for first, last, nbytes in map(lifetimes.__getitem__, inside)
    ]
    placement = place(needed, planner)
    offsets = dict(zip(inside, placement.offsets, strict=True))
    verify(steps, offsets, placement.nbytes)
    return TaskPlan(
        tuple(steps), tuple(inputs), tuple(outputs), lifetimes, offsets, placement.nbytes, placement.planner
    )
