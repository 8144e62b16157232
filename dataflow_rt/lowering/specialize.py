"""Gives a graph concrete shapes, checking every operation and computing what depends on shapes alone."""

from __future__ import annotations

import pickle
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from dataflow_rt.errors import InputError
from dataflow_rt.ir.builder import constant_operand
from dataflow_rt.ir.dims import evaluate
from dataflow_rt.ir.graph import Graph, Operand, Operation, types_of
from dataflow_rt.ir.inference import TRACKED_ELEMENTS, infer_outputs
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
    inferred: dict[Hashable, list[TensorType]] = {}
    for operation in graph.operations:
        operands = tuple(operand and concrete.get(operand, operand) for operand in operation.inputs)
        key = _likeness(operation, operands)
        if (types := inferred.get(key)) is None:
            types = _output_types(operation, operands, sizes)
            if key is not None:
                inferred[key] = types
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


def _likeness(operation: Operation, operands: Sequence[Operand | None]) -> Hashable:
    """What the rules of a view or a product depend on, since a network repeats its layers. Otherwise None."""
    operator, first = find_operator(operation.type), operands[0] if operands else None
    if not (operator.view or operator.flops) or first is None or first.type.value is not None:
        return None
    key: list[Hashable] = [operation.type, pickle.dumps(operation.attributes), len(operation.outputs)]
    for type_ in types_of(operands):
        if type_ is not None and (type_.symbolic is not None or not type_.is_static):
            return None
        key.append(type_ and (type_.dtype, type_.known_shape))
        # Only a product's weights are large, and no rule reads those.
        if type_ and type_.value is not None and (operator.view or type_.value.size <= TRACKED_ELEMENTS):
            key.append(type_.value.tobytes())
    return tuple(key)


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
