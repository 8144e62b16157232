"""Functions that every backend has: shared implementations wrapped as `IFunction`, and copies."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dataflow_rt.errors import ExecutionError
from dataflow_rt.ir.graph import Operation
from dataflow_rt.ir.types import Array
from dataflow_rt.ops.registry import Namespace, run_operation
from dataflow_rt.scheduler.memory import Memory


class Unprepared:
    """For a function with no weights to pack."""

    def prepare(self) -> None:
        pass


@dataclass(frozen=True)
class ReferenceFunction(Unprepared):
    """An operator's shared implementation. `borrowed` lists the inputs whose memory will be reused."""

    operation: Operation
    xp: Namespace
    borrowed: tuple[int, ...]
    bodies: Mapping[str, Callable[..., Any]] = field(default_factory=dict)

    def run(self, inputs: Sequence[Array], outputs: list[Array], scratch: Sequence[Array]) -> None:
        for index, result in enumerate(self.compute(inputs)):
            planned = outputs[index]
            if planned is None:
                outputs[index] = self._detached(result, [inputs[position] for position in self.borrowed])
            elif result.shape != planned.shape or result.dtype != planned.dtype:
                raise ExecutionError(
                    f"{self.operation} gave {result.dtype}{list(result.shape)} "
                    f"where its rules promised {planned.dtype}{list(planned.shape)}"
                )
            else:
                planned[...] = result

    def compute(self, inputs: Sequence[Array]) -> list[Array]:
        return run_operation(self.operation, self.xp, inputs, self.bodies)

    def _detached(self, value: Array, borrowed: Sequence[Array]) -> Array:
        if isinstance(value, list):
            return [self._detached(element, borrowed) for element in value] if borrowed else value
        if hasattr(value, "shape") and any(self.xp.may_share_memory(value, other) for other in borrowed):
            return value.copy()
        return value


@dataclass(frozen=True)
class DynamicFunction(ReferenceFunction):
    """An operation whose shapes arrive with its inputs, and which is bound then, to get a tuned kernel."""

    def compute(self, inputs: Sequence[Array]) -> list[Array]:
        variables = zip(inputs, self.operation.inputs, strict=True)
        return self.bodies["alone"](
            [value for value, operand in variables if operand and not operand.is_constant]
        )


class CopyFunction(Unprepared):
    """Copies into a planned tensor, or makes a dynamic value that shares memory with nothing."""

    def run(self, inputs: Sequence[Array], outputs: list[Array], scratch: Sequence[Array]) -> None:
        if outputs[0] is None:
            outputs[0] = copy_value(inputs[0])
        else:
            outputs[0][...] = inputs[0]


@dataclass(frozen=True)
class TransferFunction(Unprepared):
    """The permute between two backends."""

    source: Memory
    target: Memory

    def run(self, inputs: Sequence[Array], outputs: list[Array], scratch: Sequence[Array]) -> None:
        value = self.target.adopt(self.source.access(inputs[0]))
        if outputs[0] is None:
            outputs[0] = value
        else:
            outputs[0][...] = value


def copy_value(value: Array) -> Array:
    if isinstance(value, list):
        return [copy_value(element) for element in value]
    return None if value is None else value.copy()
