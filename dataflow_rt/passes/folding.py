"""Computes ahead of time what does not depend on the inputs' contents.

Ensures: no operation has only constant inputs (unless it is random, or its result much larger than
they are), an If with a constant condition is inlined, and what follows from the inputs' sizes is one
Dimensions operation, so that exporters' Shape chains are gone and no longer hold on to activations.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from dataflow_rt.errors import ExecutionError
from dataflow_rt.ir.builder import GraphBuilder, constant_operand
from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.ir.inference import is_foldable
from dataflow_rt.ops.registry import find_operator, run_operation
from dataflow_rt.passes.dead_code import remove_dead_code

# A result may outgrow its inputs up to this many elements; past it, it is cheaper to compute than to store.
_MOST_NEW_ELEMENTS = 1 << 20


def fold_constants(graph: Graph) -> Graph:
    folder = _Folder(graph)
    outputs = folder.replay(graph, graph.inputs)
    return remove_dead_code(replace(graph, outputs=tuple(outputs), operations=tuple(folder.operations)))


class _Folder(GraphBuilder):
    """Builds the graph again, so that each type is inferred from inputs that are already folded."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.adopt_inputs(graph.inputs)

    def replay(self, graph: Graph, inputs: Sequence[Operand]) -> list[Operand]:
        new = dict(zip(graph.inputs, inputs, strict=True))
        last_reader = {x: operation for operation in graph.operations for x in operation.operands}
        for operation in graph.operations:
            operands = tuple(x and new.get(x, x) for x in operation.inputs)
            new.update(zip(operation.outputs, self._fold(replace(operation, inputs=operands)), strict=True))
            for operand in operation.operands:  # Intermediate weights can be large.
                if last_reader[operand] is operation and operand not in graph.outputs:
                    new.pop(operand, None)
        return [new.get(output, output) for output in graph.outputs]

    def _fold(self, operation: Operation) -> Sequence[Operand]:
        if operation.type == "If" and (condition := operation.operands[0].type.value) is not None:
            branch = operation.attributes["then_branch" if condition.item() else "else_branch"]
            # A branch's sizes go by the names that its own inputs give them, which mean nothing outside.
            if not any(inner.type == "Dimensions" for inner in branch.operations):
                return self.replay(branch, operation.operands[1:])
        outputs = self._add(operation)
        values = [output.type.value for output in outputs]
        if any(value is None for value in values):
            values = _evaluate(self.operations[-1])
        if values and all(isinstance(value, np.ndarray) for value in values):
            self.operations.pop()
            pairs = zip(values, operation.outputs, strict=True)
            return [constant_operand(np.asarray(value), old.name, old.quantization) for value, old in pairs]
        return [self._as_dimensions(output) for output in outputs]

    def _add(self, operation: Operation) -> tuple[Operand, ...]:
        names = [output.name for output in operation.outputs]
        quantization = operation.outputs[0].quantization
        return self.add(
            operation.type,
            operation.inputs,
            operation.attributes,
            outputs=names,
            name=operation.name,
            quantization=quantization,
        )

    def _as_dimensions(self, operand: Operand) -> Operand:
        contents = operand.type.symbolic
        return (contents is not None and self.dimensions(contents, operand.type.dtype)) or operand


def _evaluate(operation: Operation) -> list[np.ndarray | None]:
    types = operation.input_types
    if not types or not is_foldable(find_operator(operation.type), types, operation.attributes):
        return []
    growth = sum(x.type.size for x in operation.outputs if x.type.is_static) - sum(t.size for t in types if t)
    if growth <= _MOST_NEW_ELEMENTS:
        with suppress(ExecutionError):  # It may be in a branch that never runs. If it does, it fails then.
            return run_operation(operation, np, [type_ and type_.value for type_ in types], {})
    return []
