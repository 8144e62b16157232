"""Removes operations that no output depends on."""

from __future__ import annotations

from dataclasses import replace

from dataflow_rt.ir.graph import Graph


def remove_dead_code(graph: Graph) -> Graph:
    needed = set(graph.outputs)
    kept = []
    for operation in reversed(graph.operations):
        if not needed.isdisjoint(operation.outputs):
            kept.append(operation)
            needed.update(operation.operands)
    return replace(graph, operations=tuple(reversed(kept)))
