"""Runs a task on the GPU, replaying as CUDA graphs whatever can be captured.

A graph fixes its addresses, so it holds only launches that stay within the arena and the constants. The
few steps that read a task's inputs or write its outputs are launched directly, just before and after it,
which saves copying those. Shared implementations allocate as they go, and run between graphs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import cupy

from dataflow_rt.backends.cuda.functions import Launched
from dataflow_rt.backends.cuda.launching import Lane, capture
from dataflow_rt.backends.cuda.loops import copy_launch
from dataflow_rt.backends.cuda.memory import LEAST_ALIGNMENT, MEMORY, Lease, on_device
from dataflow_rt.scheduler.function import Step
from dataflow_rt.scheduler.lifetimes import find_lifetimes
from dataflow_rt.scheduler.plan import TaskPlan, plan_task
from dataflow_rt.scheduler.sequence import POISON
from dataflow_rt.scheduler.tensors import Buffer, Tensor

# Whole lines of the cache, for the copy engine and the libraries.
_ALIGNMENT = 256
# The GPU waits for the host to launch the first steps, whereas the last are launched while it works.
_MOST_FIRST_STEPS = 3
_MOST_LAST_STEPS = 6


def plan_for_capture(
    steps: Sequence[Step], inputs: Sequence[Tensor], outputs: Sequence[Tensor], planner: str
) -> TaskPlan:
    """A plan in which an input or output that the middle of the task uses has a copy in the arena."""
    first = _first_steps(steps, {tensor.buffer for tensor in inputs})
    steps = [*first, *(step for step in steps if step not in first)]
    lifetimes = find_lifetimes(steps)
    late = {buffer for buffer, lifetime in lifetimes.items() if lifetime.last >= len(first)}
    early = {
        buffer for buffer, lifetime in lifetimes.items() if lifetime.first < len(steps) - _MOST_LAST_STEPS
    }
    is_long = sum(isinstance(step.function, Launched) for step in steps) > _MOST_FIRST_STEPS
    given, taken = (
        [
            replace(x, buffer=replace(x.buffer)) if is_long and x.buffer.nbytes and x.buffer in used else x
            for x in side
        ]
        for side, used in ((inputs, late), (outputs, early))
    )
    steps = [*_copies(given, inputs), *steps, *_copies(outputs, taken)]
    return plan_task(steps, given, taken, planner, _ALIGNMENT)


def _first_steps(steps: Sequence[Step], inputs: set[Buffer]) -> list[Step]:
    """Launches that need only the task's inputs. Results then live longer, so only one may be large."""
    lifetimes = find_lifetimes(steps)
    small = max((lifetime.nbytes for lifetime in lifetimes.values()), default=0) // 8
    first: list[Step] = []
    has_large = False
    for index, step in enumerate(steps):
        read = {x.buffer for x in step.inputs if x and x.buffer.constant is None}
        written = [lifetimes[x.buffer] for x in step.outputs]
        is_large = any(lifetime.nbytes > small for lifetime in written)
        can_move = all(lifetime.first == index for lifetime in written) and not (is_large and has_large)
        if isinstance(step.function, Launched) and read and read <= inputs and can_move:
            first.append(step)
            has_large |= is_large
    return first[:_MOST_FIRST_STEPS]


def _copies(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> list[Step]:
    return [
        Step(Launched(copy_launch(source, target)), (source,), (target,), (), source.buffer.name, "Permute")
        for source, target in zip(sources, targets, strict=True)
        if source != target
    ]


@dataclass(frozen=True, eq=False)
class _Placed:
    """A step, with each tensor as a buffer outside the arena (or None) and an offset or an address."""

    step: Step
    launch: Any
    places: list[tuple[Buffer | str | None, int]]
    allocated: list[Tensor]
    released: list[Buffer]


class CapturedSequence:
    """An `IFunction` whose outputs are all dynamic and whose one scratch is a `Lease`."""

    def __init__(self, plan: TaskPlan, poison: bool) -> None:
        self.plan = plan
        self._poison = poison
        self._inputs = [(x, not x.is_dynamic and x.is_contiguous()) for x in plan.inputs]
        self._plain_outputs = {x.buffer for x in plan.outputs if not x.is_dynamic and x.is_contiguous()}
        placed = [
            _Placed(
                step, getattr(step.function, "launch", None), list(map(self._place, step.tensors)), [], []
            )
            for step in plan.steps
        ]
        outputs = {tensor.buffer: tensor for tensor in plan.outputs}
        for buffer, lifetime in plan.lifetimes.items():
            if buffer in outputs:
                placed[lifetime.first].allocated.extend([outputs[buffer]] * (buffer.nbytes is not None))
            elif poison or buffer not in plan.offsets:
                placed[lifetime.last].released.append(buffer)
        self._runs = [(is_fixed, list(run)) for is_fixed, run in groupby(placed, _is_fixed)]

    def prepare(self) -> None:
        for step in self.plan.steps:
            step.function.prepare()

    @on_device
    def run(self, inputs: Sequence[Any], outputs: list[Any], scratch: Sequence[Any]) -> None:
        (lease,) = scratch
        stream = cupy.cuda.get_current_stream()
        if stream.ptr or any(isinstance(value, cupy.ndarray | list) for value in inputs):
            return self._run_to_end(inputs, outputs, lease, stream)
        with lease.stream:  # Nothing on the device to wait for, so this call can overlap with others.
            self._run_to_end(inputs, outputs, lease, lease.stream)

    def _run_to_end(self, inputs: Sequence[Any], outputs: list[Any], lease: Lease, stream: Any) -> None:
        blocks: dict[Buffer, Any] = {}
        try:
            self._queue(inputs, blocks, lease, stream)
            outputs[:] = [
                blocks[x.buffer] if x.buffer in self._plain_outputs else self._value(x, blocks, lease)
                for x in self.plan.outputs
            ]
        finally:  # After a failure too, since the arena is about to be leased again.
            lease.finish(stream)

    def _queue(self, inputs: Sequence[Any], blocks: dict[Buffer, Any], lease: Lease, stream: Any) -> None:
        bases: dict[Any, int] = {None: 0, "arena": lease.data.ptr}
        for (tensor, is_plain), value in zip(self._inputs, inputs, strict=True):
            if tensor.is_dynamic:
                blocks[tensor.buffer] = MEMORY.adopt(value)
                continue
            value = value if isinstance(value, cupy.ndarray) else MEMORY.adopt(value)
            fits = is_plain and value.shape == tensor.shape and value.dtype == tensor.dtype
            if not (fits and value.flags.c_contiguous and not value.data.ptr % LEAST_ALIGNMENT):
                value = MEMORY.block_of(value, tensor)
            blocks[tensor.buffer], bases[tensor.buffer] = value, value.data.ptr
        lane = lease.lane(stream)
        if self._poison:
            _spoil(bases["arena"], self.plan.arena_bytes, lane)
        for index, (is_fixed, run) in enumerate(self._runs):
            if not is_fixed:
                self._run_steps(run, blocks, bases, lease, lane)
                continue
            graphs = lease.graphs.setdefault(self, {})
            if index not in graphs:
                own = lease.lane(lease.stream)
                graphs[index] = capture(lease.stream, lambda: self._run_steps(run, blocks, bases, lease, own))  # noqa: B023
            graphs[index].launch(stream)

    def _run_steps(
        self,
        run: Sequence[_Placed],
        blocks: dict[Buffer, Any],
        bases: dict[Any, int],
        lease: Lease,
        lane: Lane,
    ) -> None:
        for placed in run:
            for tensor in placed.allocated:
                blocks[tensor.buffer] = block = cupy.ndarray(tensor.shape, tensor.dtype)
                bases[tensor.buffer] = block.data.ptr
            if placed.launch:
                placed.launch([bases[base] + offset for base, offset in placed.places], lane)
            else:
                self._run_on_arrays(placed.step, blocks, lease)
            for buffer in placed.released:
                if buffer in self.plan.offsets:
                    _spoil(bases["arena"] + self.plan.offsets[buffer], buffer.nbytes or 0, lane)
                elif buffer.nbytes is None and not _is_input(buffer, self.plan):
                    del blocks[buffer]

    def _run_on_arrays(self, step: Step, blocks: dict[Buffer, Any], lease: Lease) -> None:
        inputs, results, scratch = (
            [self._value(x, blocks, lease) for x in side]
            for side in (step.inputs, step.outputs, step.scratch)
        )
        step.function.run(inputs, results, scratch)
        blocks.update(
            (x.buffer, result) for x, result in zip(step.outputs, results, strict=True) if x.is_dynamic
        )

    def _value(self, tensor: Tensor | None, blocks: dict[Buffer, Any], lease: Lease) -> Any:
        if tensor is None:
            return None
        if tensor.buffer in self.plan.offsets:
            return MEMORY.view(lease, tensor, self.plan.offsets[tensor.buffer])
        block = blocks.get(tensor.buffer, tensor.buffer.constant)
        return block if tensor.is_dynamic else MEMORY.view(block, tensor, 0)

    def _place(self, tensor: Tensor) -> tuple[Buffer | str | None, int]:
        buffer, start = tensor.buffer, tensor.offset * tensor.dtype.itemsize
        if buffer in self.plan.offsets:
            return "arena", self.plan.offsets[buffer] + start
        if buffer.constant is not None and not tensor.is_dynamic:
            return None, buffer.constant.data.ptr + start
        return buffer, start


def _is_fixed(placed: _Placed) -> bool:
    return bool(placed.launch) and not any(isinstance(base, Buffer) for base, _ in placed.places)


def _is_input(buffer: Buffer, plan: TaskPlan) -> bool:
    """Those may belong to another stream's pool, and so are held until the task has finished."""
    return any(tensor.buffer is buffer for tensor in plan.inputs)


def _spoil(address: int, nbytes: int, lane: Lane) -> None:
    if nbytes:
        cupy.cuda.runtime.memsetAsync(address, POISON, nbytes, lane.stream)
