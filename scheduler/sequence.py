"""Runs a task's steps in order, giving each tensor memory at its first use and taking it after its last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dataflow_rt.scheduler.function import Step
from dataflow_rt.scheduler.memory import HOST, Memory
from dataflow_rt.scheduler.plan import TaskPlan
from dataflow_rt.scheduler.tensors import Buffer, Tensor

# As a float this is a NaN, and as an index it is far out of range.
POISON = 0xFF


class FunctionSequence:
    """An `IFunction` whose outputs are all dynamic and whose one scratch array is the arena.

    With `poison`, arena memory is overwritten when it is released, so that any later read shows.
    """

    def __init__(self, plan: TaskPlan, memory: Memory, poison: bool = False) -> None:
        self.plan = plan
        self._memory = memory
        self._poison = poison
        self._constants = {
            tensor.buffer: tensor.buffer.constant
            for step in plan.steps
            for tensor in step.tensors
            if tensor.buffer.constant is not None
        }
        self._allocated: list[list[Buffer]] = [[] for _ in plan.steps]
        self._released: list[list[Buffer]] = [[] for _ in plan.steps]
        outputs = {tensor.buffer for tensor in plan.outputs}
        for buffer, lifetime in plan.lifetimes.items():
            if buffer in outputs:
                self._allocated[lifetime.first] += [buffer] * (buffer.nbytes is not None)
            elif poison or buffer not in plan.offsets:
                self._released[lifetime.last].append(buffer)

    def prepare(self) -> None:
        for step in self.plan.steps:
            step.function.prepare()

    def run(self, inputs: Sequence[Any], outputs: list[Any], scratch: Sequence[Any]) -> None:
        (arena,) = scratch
        memory, offsets = self._memory, self.plan.offsets
        blocks = dict(self._constants)
        if memory is not HOST:
            inputs = [*map(memory.adopt, inputs)]
        for tensor, value in zip(self.plan.inputs, inputs, strict=True):
            blocks[tensor.buffer] = value if tensor.is_dynamic else memory.block_of(value, tensor)

        def value_of(tensor: Tensor | None) -> Any:
            if tensor is None:
                return None
            if tensor.buffer in offsets:
                return memory.view(arena, tensor, offsets[tensor.buffer])
            block = blocks.get(tensor.buffer)
            return block if tensor.is_dynamic else memory.view(block, tensor, 0)

        def run_step(step: Step) -> None:
            results = [*map(value_of, step.outputs)]
            step.function.run([*map(value_of, step.inputs)], results, [*map(value_of, step.scratch)])
            for tensor, result in zip(step.outputs, results, strict=True):
                if tensor.is_dynamic:
                    blocks[tensor.buffer] = result

        if self._poison:
            arena[: self.plan.arena_bytes] = POISON
        for step, allocated, released in zip(self.plan.steps, self._allocated, self._released, strict=True):
            for buffer in allocated:
                blocks[buffer] = memory.allocate(buffer.nbytes or 0)
            run_step(step)
            for buffer in released:
                if buffer in offsets:
                    arena[offsets[buffer] : offsets[buffer] + (buffer.nbytes or 0)] = POISON
                else:
                    del blocks[buffer]
        outputs[:] = map(value_of, self.plan.outputs)
