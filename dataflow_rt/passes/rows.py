"""Proves that the rows of a batch are independent, so that it may be run in slices."""

from __future__ import annotations

from dataclasses import dataclass

from dataflow_rt.ir.dims import Sym, Undecided, exact_quotient, name_of, names_in, symbol
from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.ops.registry import find_operator, is_random


@dataclass(frozen=True)
class RowAxes:
    """The axis that carries the batch in each input (None if all rows share it) and in each output."""

    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]


def find_row_axes(graph: Graph) -> RowAxes | None:
    """None where independence cannot be proved. The batch is the first named size that leads an input."""
    shapes = [operand.type.known_shape for operand in graph.inputs]
    batch = next((name for shape in shapes if shape and (name := name_of(shape[0]))), None)
    if batch is None:
        return None
    try:
        return _Proof(graph, batch).run()
    except Undecided:
        return None


class _Proof:
    """Follows the batch through the graph. In every operand it stays the outermost part of one axis."""

    def __init__(self, graph: Graph, batch: str) -> None:
        self._graph = graph
        self._batch = batch
        self._known_sizes = names_in(dim for x in graph.inputs for dim in x.type.known_shape or ())
        self._axes: dict[Operand | None, int] = {}
        self._holds_batch_size: set[Operand] = set()

    def run(self) -> RowAxes:
        for operand in self._graph.inputs:
            if self._batch in names_in(operand.type.shape):
                self._axes[operand] = self._batch_axis(operand)
        for operation in self._graph.operations:
            self._follow(operation)
        if not all(output in self._axes for output in self._graph.outputs):
            raise Undecided("an output has no rows")
        inputs = tuple(map(self._axes.get, self._graph.inputs))
        return RowAxes(inputs, tuple(self._axes[output] for output in self._graph.outputs))

    def _follow(self, operation: Operation) -> None:
        operator = find_operator(operation.type)
        if is_random(operation):
            raise Undecided("slices would each draw their own numbers")
        if operation.type == "Dimensions":
            if self._batch in names_in(operation.attributes["dims"]):
                self._holds_batch_size.update(operation.outputs)
            return
        axes = [self._axes.get(operand) for operand in operation.inputs]
        sized = [index for index, operand in enumerate(operation.inputs) if operand in self._holds_batch_size]
        if not sized and all(axis is None for axis in axes):
            # What no row has touched is alike in every slice, even where its sizes could not be inferred.
            self._known_sizes |= names_in(dim for x in operation.outputs for dim in x.type.known_shape or ())
            return
        types = operation.input_types
        attributes = {**operation.attributes, "batch": symbol(self._batch)}
        if not (
            operator.rows
            and set(sized) <= set(operator.shape_inputs)
            and operator.apply(operator.rows, (axes, *types), attributes, len(operation.outputs))
        ):
            raise Undecided(f"{operation} may combine rows")
        self._axes.update((output, self._batch_axis(output)) for output in operation.outputs)

    def _batch_axis(self, operand: Operand) -> int:
        shape = operand.type.shape
        axes = [
            axis for axis, dim in enumerate(shape) if isinstance(dim, Sym) and self._batch in names_in([dim])
        ]
        if len(axes) == 1 and names_in(shape) <= self._known_sizes:
            per_row = exact_quotient(shape[axes[0]], symbol(self._batch))
            if per_row is not None and self._batch not in names_in([per_row]):
                return axes[0]
        raise Undecided(f"the rows of {operand.name!r}")
