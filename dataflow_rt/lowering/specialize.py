"""Gives a graph concrete shapes, checking every operation and computing what depends on shapes alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dataflow_rt.errors import InputError
from dataflow_rt.ir.builder import constant_operand
from dataflow_rt.ir.dims import evaluate
from dataflow_rt.ir.graph import Graph, Operand, Operation, types_of
from dataflow_rt.ir.inference import infer_outputs
from dataflow_rt.ir.types import TensorType
from dataflow_rt.ops.registry import find_operator
from dataflow_rt.passes.dead_code import remove_dead_code

# Each binding keeps what it computes, so only small tensors are: positions, but not their embeddings.
_EVALUATED_ELEMENTS = 1 << 14


def specialize(graph: Graph, input_types: Sequence[TensorType]) -> Graph:
    """Every output of the result comes from an operation, and from one of its own."""
    inputs = tuple(replace(x, type=type_) for x, type_ in zip(graph.inputs, input_types, strict=True))
    sizes = graph.named_sizes(type_.known_shape for type_ in input_types)
    concrete = dict(zip(graph.inputs, inputs, strict=True))
    operations: list[Operation] = []
    for operation in graph.operations:
        operands = tuple(operand and concrete.get(operand, operand) for operand in operation.inputs)
        types = _output_types(operation, operands, sizes)
        outputs = tuple(
            Operand(old.name, type_, False, old.quantization)
            if type_.value is None
            else constant_operand(type_.value, old.name, old.quantization)
            for old, type_ in zip(operation.outputs, types, strict=True)
        )
        concrete.update(zip(operation.outputs, outputs, strict=True))
        if not all(output.is_constant for output in outputs):
            operations.append(
                Operation(
                    operation.type, operands, outputs, operation.attributes, operation.name, operation.backend
                )
            )

    results: list[Operand] = []
    for operand in (concrete.get(output, output) for output in graph.outputs):
        if operand.is_constant or operand in inputs or operand in results:
            copy = Operand(operand.name, replace(operand.type, value=None), False, operand.quantization)
            producer = next((op for op in operations if operand in op.outputs), None)
            backend = producer.backend if producer else ""
            operations.append(Operation("Identity", (operand,), (copy,), {}, operand.name, backend))
            operand = copy
        results.append(operand)
    return remove_dead_code(
        replace(graph, inputs=inputs, outputs=tuple(results), operations=tuple(operations))
    )


def _output_types(
    operation: Operation, operands: Sequence[Operand | None], sizes: dict[str, int]
) -> list[TensorType]:
    if operation.type == "Dimensions":
        values = [evaluate(dim, sizes) for dim in operation.attributes["dims"]]
        return [
            TensorType.of(
                np.array(values, operation.attributes["dtype"]).reshape(operation.attributes["shape"])
            )
        ]
    return infer_outputs(
        find_operator(operation.type),
        types_of(operands),
        operation.attributes,
        len(operation.outputs),
        str(operation),
        InputError,
        _EVALUATED_ELEMENTS,
    )
