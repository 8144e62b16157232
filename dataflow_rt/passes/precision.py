"""Stores float32 tensors in 16 bits, where products read and write them.

Ensures: the graph's inputs and outputs keep their types. Products take narrow operands, and operators
that only move elements follow their data. All other arithmetic, and so every sum and normalisation,
stays in float32 between casts, which a backend fuses. So do attention's masks, whose values are out of a
narrow range on purpose, and a sum that layer after layer adds to, whose roundings would pile up.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import ml_dtypes
import numpy as np

from dataflow_rt.ir.builder import constant_operand
from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.ops.registry import find_operator

STORAGE_DTYPES = {"float16": np.dtype(np.float16), "bfloat16": np.dtype(ml_dtypes.bfloat16)}

# How many of the first inputs are narrow.
_PRODUCTS = {"FusedConv": 4, "FullyConnected": 4, "MatMul": 2, "FusedAttention": 3}
# Casting their input costs no more than casting their output would.
_REARRANGING = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Split", "Concat", "Identity"}
# Pools sum in float32 whatever they store.
_POOLS = {"MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"}
_FOLLOWING = _REARRANGING | _POOLS | {"Slice", "Gather", "Expand", "Tile", "ReduceMean", "ReduceMax"}
# A shallower product gains nothing, and is often geometry, such as positions times frequencies.
_LEAST_DEPTH = 8
_LEAST_TABLE_ELEMENTS = 1 << 16


def narrow_storage(graph: Graph, dtype: np.dtype) -> Graph:
    operations: list[Operation] = []
    made_narrow: dict[Operand, Operand] = {}
    running_sums = _running_sums(graph)
    wanted_narrow = _wanted_narrow(graph, running_sums)
    largest = float(ml_dtypes.finfo(dtype).max)

    def cast(source: Operand, target: Operand) -> Operand:
        attributes = find_operator("Cast").complete_attributes([source], {"to": target.type.dtype}, "Cast")
        operations.append(Operation("Cast", (source,), (target,), attributes, target.name))
        return target

    @cache
    def narrow(operand: Operand) -> Operand:
        if operand.is_constant:
            return constant_operand(operand.type.contents.astype(dtype), operand.name)
        return made_narrow.get(operand) or cast(operand, _retyped(operand, dtype))

    def wide(operand: Operand) -> Operand:
        # A cast for each reader, so that each can be fused.
        return cast(made_narrow[operand], replace(operand)) if operand in made_narrow else operand

    def fits(operand: Operand) -> bool:
        value = operand.type.value
        return value is None or not value.size or -largest <= value.min() <= value.max() <= largest

    for operation in graph.operations:
        count = _data_count(operation, running_sums)
        data = [x for x in operation.inputs[:count] if x]
        variables = [x for x in data if not x.is_constant]
        is_narrow = count and (
            operation.type in _PRODUCTS
            or (variables and all(x in made_narrow for x in variables))
            or all(x in wanted_narrow for x in operation.outputs)
            or (operation.type == "Gather" and not variables and data[0].type.size >= _LEAST_TABLE_ELEMENTS)
        )
        count = count if is_narrow and all(map(fits, data)) else 0
        inputs = tuple(x and (narrow if at < count else wide)(x) for at, x in enumerate(operation.inputs))
        stored = operation.outputs if count and operation not in running_sums else ()
        results = {x: _retyped(x, dtype) for x in stored if x.type.dtype == np.float32}
        made_narrow.update(results)
        operations.append(
            replace(operation, inputs=inputs, outputs=tuple(results.get(x, x) for x in operation.outputs))
        )
    for output in dict.fromkeys(graph.outputs):
        if output in made_narrow:
            cast(made_narrow[output], output)
    return replace(graph, operations=tuple(operations))


def _retyped(operand: Operand, dtype: np.dtype) -> Operand:
    return Operand(operand.name, replace(operand.type, dtype=dtype, value=None))


def _running_sums(graph: Graph) -> set[Operation]:
    """Dense layers whose result is the next one's residual, or whose residual is the last one's result."""
    factors = {x for op in graph.operations if op.type in _PRODUCTS for x in op.inputs[:2]}
    sums = {
        op.outputs[0]: op
        for op in graph.operations
        if op.type == "FullyConnected" and op.input(3) and op.outputs[0] not in factors
    }
    links = {op.input(3) for op in sums.values()}.intersection(sums)
    return {op for result, op in sums.items() if result in links or op.input(3) in links}


def _data_count(operation: Operation, running_sums: set[Operation]) -> int:
    """How many of the first inputs could be narrow."""
    if operation.type not in _FOLLOWING and operation.type not in _PRODUCTS:
        return 0
    first = operation.operands[0].type
    if first.dtype != np.float32 or first.known_shape is None:
        return 0
    if operation.type in ("MatMul", "FullyConnected") and first.shape[-1] in range(_LEAST_DEPTH):
        return 0
    if operation in running_sums:
        return 2
    return len(operation.inputs) if operation.type == "Concat" else _PRODUCTS.get(operation.type, 1)


def _wanted_narrow(graph: Graph, running_sums: set[Operation]) -> set[Operand]:
    """The results of rearrangements and pools that only products go on to read."""
    wanted: set[Operand] = set()
    read_wide = set(graph.outputs)
    for operation in reversed(graph.operations):
        passes_on = operation.type in _REARRANGING | _POOLS and read_wide.isdisjoint(operation.outputs)
        wanted.update(operation.outputs if passes_on else ())
        count = _data_count(operation, running_sums) if passes_on or operation.type in _PRODUCTS else 0
        read_wide.update(x for x in operation.inputs[count:] if x)
    return wanted
