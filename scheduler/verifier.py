"""Checks every plan before it runs, since kernels write through raw addresses.

It replays the steps against the offsets, and shares no logic with the lifetimes or the planners.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence

from dataflow_rt.scheduler.errors import Error
from dataflow_rt.scheduler.function import Step
from dataflow_rt.scheduler.planners import ALIGNMENT
from dataflow_rt.scheduler.tensors import Buffer, Tensor


class PlanError(Error):
    """A planner or a kernel generator is at fault, not the model or its inputs."""


def verify(steps: Sequence[Step], offsets: Mapping[Buffer, int], arena_bytes: int) -> None:
    """Tensors stay in their buffers, and buffers in the arena: aligned, written first, and never shared."""
    touched = [step.tensors for step in steps]
    uses_left = Counter([tensor.buffer for tensors in touched for tensor in tensors])
    occupied = _Occupied(arena_bytes)
    for step, tensors in zip(steps, touched, strict=True):
        for tensor in (*step.outputs, *step.scratch):
            if tensor.buffer.nbytes and tensor.buffer in offsets and tensor.buffer not in occupied.starts:
                if any(read and read.buffer is tensor.buffer for read in step.inputs):
                    raise _unsafe(step, tensor.buffer, "is read before it is written")
                occupied.enter(step, tensor.buffer, offsets[tensor.buffer])
        for tensor in tensors:
            buffer = tensor.buffer
            if buffer.nbytes is not None and _leaves_buffer(tensor, buffer.nbytes):
                raise _unsafe(step, buffer, f"has {buffer.nbytes} bytes, and a tensor reaches outside them")
            uses_left[buffer] -= 1
            if buffer.nbytes and buffer in offsets:
                if buffer not in occupied.starts:
                    raise _unsafe(step, buffer, "is read before it is written")
                if not uses_left[buffer]:
                    occupied.leave(buffer)


def _unsafe(step: Step, buffer: Buffer, fault: str) -> PlanError:
    return PlanError(f"unsafe memory plan at {step.operator} node {step.node!r}: {buffer.name!r} {fault}")


def _leaves_buffer(tensor: Tensor, nbytes: int) -> bool:
    lowest = highest = tensor.offset
    for size, stride in zip(tensor.shape, tensor.strides, strict=True):
        if not size:
            return False
        if stride > 0:
            highest += (size - 1) * stride
        else:
            lowest += (size - 1) * stride
    return lowest < 0 or (highest + 1) * tensor.dtype.itemsize > nbytes


class _Occupied:
    """The buffers now in the arena. They do not overlap, so a new one has two neighbours to check."""

    def __init__(self, arena_bytes: int) -> None:
        self.starts: dict[Buffer, int] = {}
        self._arena_bytes = arena_bytes
        self._spans: list[tuple[int, int, str]] = []

    def enter(self, step: Step, buffer: Buffer, start: int) -> None:
        end = start + (buffer.nbytes or 0)
        if start < 0 or end > self._arena_bytes:
            raise _unsafe(step, buffer, f"lies at {start} to {end}, outside {self._arena_bytes} bytes")
        if start % ALIGNMENT:
            raise _unsafe(step, buffer, f"lies at {start}, which is not aligned")
        at = bisect_left(self._spans, (start,))
        for other_start, other_end, name in self._spans[max(at - 1, 0) : at + 1]:
            if other_start < end and start < other_end:
                raise _unsafe(step, buffer, f"overlaps {name!r}, which is still in use")
        self._spans.insert(at, (start, end, buffer.name))
        self.starts[buffer] = start

    def leave(self, buffer: Buffer) -> None:
        del self._spans[bisect_left(self._spans, (self.starts.pop(buffer),))]
