"""Estimates of work, for graphs with concrete shapes. A dynamic tensor counts as nothing."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from dataflow_rt.ir.dims import Undecided
from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.ops.registry import find_operator
from dataflow_rt.scheduler.lifetimes import Lifetime, live_bytes


@dataclass(frozen=True)
class Workload:
    """One run of a graph: its arithmetic, the weights that it multiplies by, and the most bytes live."""

    flops: int
    weight_bytes: int
    live_bytes: int


def nbytes_of(operand: Operand) -> int:
    type_ = operand.type
    return int(type_.size) * type_.dtype.itemsize if type_.is_static and type_.dtype is not None else 0


def count_flops(operation: Operation) -> int:
    operator = find_operator(operation.type)
    with suppress(Undecided):
        per_element = 0 if operator.view else 1
        if operator.flops:
            types = operation.input_types
            per_element = operator.apply(operator.flops, types, operation.attributes, len(operation.outputs))
        return int(per_element * operation.outputs[0].type.size)
    return 0


def estimate_seconds(operation: Operation, flops_per_second: float, bytes_per_second: float) -> float:
    operator = find_operator(operation.type)
    if operator.view:
        return 0.0
    # Only arithmetic reads its constants whole: a Gather takes a few rows of its table.
    read = [operand for operand in operation.operands if operator.flops or not operand.is_constant]
    traffic = _total_bytes([*read, *operation.outputs])
    return max(count_flops(operation) / flops_per_second, traffic / bytes_per_second)


def measure_workload(graph: Graph) -> Workload:
    first: dict[Operand, int] = {}
    last: dict[Operand, int] = {}
    weights: set[Operand] = set()
    for index, operation in enumerate(graph.operations):
        operator = find_operator(operation.type)
        last.update(dict.fromkeys([*operation.operands, *operation.outputs], index))
        first.update(dict.fromkeys(() if operator.view else operation.outputs, index))
        weights.update(operand for operand in operation.operands if operand.is_constant and operator.flops)
    live = live_bytes(Lifetime(first[operand], last[operand], nbytes_of(operand)) for operand in first)
    return Workload(sum(map(count_flops, graph.operations)), _total_bytes(weights), max(live, default=0))


def _total_bytes(operands: Iterable[Operand]) -> int:
    return sum(map(nbytes_of, operands))
