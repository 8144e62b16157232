"""A task's steps, with a place for every buffer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dataflow_rt.scheduler.function import Step
from dataflow_rt.scheduler.lifetimes import Lifetime, find_lifetimes
from dataflow_rt.scheduler.planners import aligned, largest_first
from dataflow_rt.scheduler.tensors import Buffer, Tensor


@dataclass(frozen=True, eq=False)
class TaskPlan:
    """Buffers with an offset live in the arena. The rest are inputs, outputs, constants or dynamic."""

    steps: tuple[Step, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    lifetimes: Mapping[Buffer, Lifetime]
    offsets: Mapping[Buffer, int]
    arena_bytes: int


def plan_task(steps: Sequence[Step], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> TaskPlan:
    """Plan activations and scratch together. What enters or leaves the task is never in its arena."""
    lifetimes = find_lifetimes(steps)
    outside = {tensor.buffer for tensor in (*inputs, *outputs)}
    inside = [buffer for buffer in lifetimes if buffer not in outside and buffer.nbytes is not None]
    offsets = dict(zip(inside, largest_first([lifetimes[buffer] for buffer in inside]), strict=True))
    end = max((offsets[buffer] + lifetimes[buffer].nbytes for buffer in inside), default=0)
    return TaskPlan(tuple(steps), tuple(inputs), tuple(outputs), lifetimes, offsets, aligned(end))
