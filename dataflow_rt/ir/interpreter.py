"""The plain reference: runs a graph as written, with no passes, plan or tasks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dataflow_rt.ir.dims import evaluate
from dataflow_rt.ir.graph import Graph, Operand
from dataflow_rt.ir.types import Array
from dataflow_rt.ops.registry import run_operation


def interpret(graph: Graph, inputs: Sequence[Array], sizes: Mapping[str, int] | None = None) -> list[Array]:
    """The outputs, given the inputs in the graph's order. `sizes` are those that the inputs do not name."""
    values: dict[Operand | None, Array] = {operand: operand.type.value for operand in graph.constants()}
    values[None] = None
    values.update(zip(graph.inputs, inputs, strict=True))
    if sizes is None:
        sizes = graph.named_sizes(getattr(value, "shape", None) for value in inputs)
    for operation in graph.operations:
        bound: dict[str, Any] = {name: partial(interpret, body) for name, body in operation.subgraphs.items()}
        if operation.type == "Dimensions":
            bound["dims"] = [evaluate(dim, sizes) for dim in operation.attributes["dims"]]
        results = run_operation(operation, np, [values[operand] for operand in operation.inputs], bound)
        values.update(zip(operation.outputs, results, strict=True))
    return [values[operand] for operand in graph.outputs]
