"""Rewriting by patterns.

A pattern is a function of a `Rewriter` and an operation. It looks back through the operation's
producers, and returns what should replace its outputs, or None. Whatever that leaves unused is removed.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dataflow_rt.ir.builder import GraphBuilder, constant_operand
from dataflow_rt.ir.dims import Undecided
from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.passes.dead_code import remove_dead_code

Replacement: TypeAlias = Operand | Sequence[Operand] | None


class Rewriter(GraphBuilder):
    """Builds the new graph, and answers questions about the part that is built."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.name)
        self.adopt_inputs(graph.inputs)
        self.graph = graph
        self._root_name = ""
        self._producers: dict[Operand, Operation] = {}
        self._positions: dict[Operand, int] = {}
        self._uses = Counter([*graph.outputs, *(x for op in graph.operations for x in op.operands)])

    def producer(self, operand: Operand | None, *types: str) -> Operation | None:
        operation = self._producers.get(operand) if operand else None
        return operation if operation and (not types or operation.type in types) else None

    def sole_producer(self, operand: Operand | None, *types: str) -> Operation | None:
        """The producer, if nothing else reads the operand, so that it can be absorbed."""
        return self.producer(operand, *types) if operand and self.uses(operand) == 1 else None

    def uses(self, operand: Operand) -> int:
        return self._uses[operand]

    def position(self, operand: Operand) -> int:
        """How late in the graph the operand is made."""
        return self._positions.get(operand, -1)

    def op(self, operator: str, /, *inputs: Any, name: str = "", **attributes: Any) -> Operand:
        return self.add_op(operator, *inputs, outputs=1, name=name, **attributes)[0]

    def add_op(
        self, operator: str, /, *inputs: Any, outputs: int, name: str = "", **attributes: Any
    ) -> tuple[Operand, ...]:
        """Add an operation, named after the one being replaced. Arrays become constants with no copy."""
        operands = [constant_operand(x) if isinstance(x, np.ndarray) else x for x in inputs]
        results = self.add(operator, operands, attributes, outputs=outputs, name=name or self._root_name)
        self._uses.update(self.operations[-1].operands)
        return results

    def redo(
        self, operation: Operation, inputs: Mapping[int, Any] | None = None, **attributes: Any
    ) -> Operand:
        """An operation again, with some inputs (by position) or attributes changed."""
        merged = {**dict(enumerate(operation.inputs)), **(inputs or {})}
        operands = [merged.get(index) for index in range(max(merged) + 1)]
        return self.op(
            operation.type, *operands, name=operation.name, **{**operation.attributes, **attributes}
        )

    def append(self, operation: Operation) -> None:
        self._producers.update(dict.fromkeys(operation.outputs, operation))
        self._positions.update(dict.fromkeys(operation.outputs, len(self.operations)))
        super().append(operation)

    def sweep(self, patterns: Mapping[str, Sequence[Pattern]]) -> Graph | None:
        """The graph after trying the patterns once on each operation, or None if none matched."""
        replaced: dict[Operand, Operand] = {}
        for operation in self.graph.operations:
            if any(operand in replaced for operand in operation.inputs):
                operation = replace(
                    operation, inputs=tuple(x and replaced.get(x, x) for x in operation.inputs)
                )
            results = self._first_match(operation, patterns.get(operation.type, ()))
            if results is None:
                self.append(operation)
                continue
            for old, new in zip(operation.outputs, results, strict=True):
                replaced[old] = new
                self._uses[new] += self._uses[old]
            self._forget_reads(operation)
        if not replaced:
            return None
        outputs = tuple(replaced.get(output, output) for output in self.graph.outputs)
        return remove_dead_code(replace(self.graph, outputs=outputs, operations=tuple(self.operations)))

    def _first_match(self, operation: Operation, patterns: Iterable[Pattern]) -> Sequence[Operand] | None:
        self._root_name = operation.name
        for pattern_ in patterns:
            with suppress(Undecided):
                if (results := pattern_.rewrite(self, operation)) is not None:
                    return [results] if isinstance(results, Operand) else results
        return None

    def _forget_reads(self, operation: Operation) -> None:
        """Keep the counts exact, so that a chain of fusions completes in one sweep."""
        dead = [operation]
        while dead:
            for operand in dead.pop().operands:
                self._uses[operand] -= 1
                producer = self._producers.get(operand)
                if producer and not any(self._uses[output] for output in producer.outputs):
                    dead.append(producer)


class Pattern(NamedTuple):
    roots: tuple[str, ...]
    rewrite: Callable[[Rewriter, Operation], Replacement]


def pattern(*roots: str) -> Callable[[Callable[[Rewriter, Operation], Replacement]], Pattern]:
    """Declare a pattern that is tried on operations of these types."""
    return lambda rewrite: Pattern(roots, rewrite)


def apply_patterns(graph: Graph, patterns: Iterable[Pattern]) -> Graph:
    """Rewrite until nothing matches."""
    by_root = defaultdict(list)
    for pattern_ in patterns:
        for root in pattern_.roots:
            by_root[root].append(pattern_)
    while rewritten := Rewriter(graph).sweep(by_root):
        graph = rewritten
    return graph
