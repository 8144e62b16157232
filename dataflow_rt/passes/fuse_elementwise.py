"""Joins elementwise operations into chains that a backend runs in one pass over memory."""

from __future__ import annotations

from collections.abc import Callable

from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.ops.fused import ElementStep
from dataflow_rt.ops.registry import all_operators
from dataflow_rt.passes.rewriting import Pattern, Replacement, Rewriter, apply_patterns

MOST_INPUTS = 8
MOST_STEPS = 16


def fuse_elementwise(graph: Graph, accepts: Callable[[Operation], bool]) -> Graph:
    """Ensures that each elementwise operation that the backend `accepts` is part of an Elementwise."""

    def chain(rewriter: Rewriter, operation: Operation) -> Replacement:
        if not accepts(operation):
            return None
        shape = operation.outputs[0].type.known_shape
        # A smaller operand stays apart, or it would be computed again for each element that it spreads to.
        producers = [rewriter.sole_producer(x, "Elementwise") for x in operation.operands]
        absorbed = [
            p for p in producers if p and shape is not None and p.outputs[0].type.known_shape == shape
        ]
        inputs, steps = _joined(operation, absorbed)
        if len(inputs) > MOST_INPUTS or len(steps) > MOST_STEPS:
            inputs, steps = _joined(operation, [])
        if len(inputs) > MOST_INPUTS:
            return None
        return rewriter.op("Elementwise", *inputs, steps=steps, dtype=operation.outputs[0].type.dtype)

    roots = tuple(name for name, op in all_operators().items() if op.elementwise and name != "Elementwise")
    return apply_patterns(graph, [Pattern(roots, chain)])


def _joined(operation: Operation, chains: list[Operation]) -> tuple[list[Operand], list[ElementStep]]:
    inner = {chain.outputs[0] for chain in chains}
    read = [x for op in (*chains, operation) for x in op.operands if x not in inner]
    index = {operand: position for position, operand in enumerate(dict.fromkeys(read))}
    inputs = list(index)
    steps: list[ElementStep] = []
    for chain in chains:
        first = len(inputs) + len(steps)
        moved = [index[x] for x in chain.operands] + list(
            range(first, first + len(chain.attributes["steps"]))
        )
        for step in chain.attributes["steps"]:
            steps.append(step._replace(sources=tuple(None if s is None else moved[s] for s in step.sources)))
        index[chain.outputs[0]] = moved[-1]
    sources = tuple(None if x is None else index[x] for x in operation.inputs)
    return inputs, [*steps, ElementStep(operation.type, dict(operation.attributes), sources)]
