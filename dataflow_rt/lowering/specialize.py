"""Gives a graph concrete shapes, checking every operation and computing what depends on shapes alone."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from dataflow_rt.errors import InputError
from dataflow_rt.ir.builder import constant_operand
from dataflow_rt.ir.dims import evaluate
from dataflow_rt.ir.graph import Graph, Operand, Operation, types_of
from dataflow_rt.ir.inference import infer_outputs
from dataflow_rt.ir.types import TensorType
from dataflow_rt.lowering.likeness import rule_likeness
from dataflow_rt.ops.registry import find_operator
from dataflow_rt.passes.dead_code import remove_dead_code

# Each binding keeps what it computes, so only small tensors are: positions, but not their embeddings.
_EVALUATED_ELEMENTS = 1 << 14

_RULE_NUMBERS: WeakKeyDictionary[Graph, list[int]] = WeakKeyDictionary()


def specialize(
    graph: Graph, input_types: Sequence[TensorType], sizes: Mapping[str, int] | None = None
) -> Graph:
    """Every output of the result comes from an operation, and from one of its own.

    `sizes` gives the names in its Dimensions, if the inputs do not.
    """
    rules = _Rules(graph.named_sizes(x.known_shape for x in input_types) if sizes is None else sizes)
    inputs = tuple(
        Operand(x.name, rules.shared(type_), False, x.quantization)
        for x, type_ in zip(graph.inputs, input_types, strict=True)
    )
    concrete: dict[Operand | None, Operand] = dict(zip(graph.inputs, inputs, strict=True))
    operations: list[Operation] = []
    for operation, number in zip(graph.operations, _rule_numbers(graph), strict=True):
        operands = tuple(map(concrete.get, operation.inputs, operation.inputs))
        key = (number, *[concrete[x].type for x in operation.inputs if x in concrete])
        likeness, types = rules.apply(key, operation, operands)
        outputs, is_folded = [], True
        for old, type_ in zip(operation.outputs, types, strict=True):
            is_known = type_.value is not None
            concrete[old] = new = Operand(old.name, type_, is_known, old.quantization)
            outputs.append(new)
            is_folded &= is_known
        if not is_folded:
            kind, attributes = operation.type, operation.attributes
            operations.append(
                Operation(
                    kind, operands, tuple(outputs), attributes, operation.name, operation.backend, likeness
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


def with_sizes(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """For estimates only: numbers take the place of names, and nothing is checked or folded."""
    concrete: dict[Operand | None, Operand] = {}
    for operand in (*graph.inputs, *(x for operation in graph.operations for x in operation.outputs)):
        shape = tuple(max(evaluate(dim, sizes), 0) for dim in operand.type.shape)
        concrete[operand] = Operand(operand.name, TensorType(operand.type.dtype, shape))

    def mapped(operands: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(concrete.get, operands, operands))

    operations = [
        replace(op, inputs=mapped(op.inputs), outputs=mapped(op.outputs)) for op in graph.operations
    ]
    return Graph(mapped(graph.inputs), mapped(graph.outputs), graph.output_names, tuple(operations))


def _rule_numbers(graph: Graph) -> list[int]:
    """A number for each operation, which it shares with those that have the same rules."""
    if (known := _RULE_NUMBERS.get(graph)) is None:
        numbers: dict[Hashable, int] = {}
        known = [numbers.setdefault(rule_likeness(operation), len(numbers)) for operation in graph.operations]
        _RULE_NUMBERS[graph] = known
    return known


def _is_bare(type_: TensorType) -> bool:
    """Whether a dtype and concrete sizes say all that is known of it."""
    return type_.is_static and type_.value is None and type_.symbolic is None


class _Rules:
    """Applies each rule once for all the layers that repeat it. Equal types are one object, for the keys."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._sizes = sizes
        self._types: dict[Hashable, TensorType] = {}
        self._results: dict[Hashable, tuple[int, list[TensorType]]] = {}

    def shared(self, type_: TensorType) -> TensorType:
        if type_.value is not None:
            return constant_operand(type_.value).type
        return self._types.setdefault((type_.dtype, type_.known_shape), type_) if _is_bare(type_) else type_

    def apply(
        self, key: Hashable, operation: Operation, operands: Sequence[Operand | None]
    ) -> tuple[int | None, list[TensorType]]:
        """The operation's likeness, and the types of its outputs."""
        if known := self._results.get(key):
            return known
        types = [*map(self.shared, self._infer(operation, operands))]
        # Contents may depend on weights, which the key leaves out, and a size from data equals no other.
        if not all(map(_is_bare, types)):
            return None, types
        return self._results.setdefault(key, (1 + len(self._results), types))

    def _infer(self, operation: Operation, operands: Sequence[Operand | None]) -> list[TensorType]:
        attributes = operation.attributes
        if operation.type == "Dimensions":
            values = [evaluate(dim, self._sizes) for dim in attributes["dims"]]
            return [TensorType.of(np.array(values, attributes["dtype"]).reshape(attributes["shape"]))]
        return infer_outputs(
            find_operator(operation.type),
            types_of(operands),
            attributes,
            len(operation.outputs),
            str(operation),
            InputError,
            _EVALUATED_ELEMENTS,
        )
