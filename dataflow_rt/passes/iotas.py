"""Indexing by counters, as in `mask[arange(batch)[:, None], positions]`.

Exporters spell that with a Range over the batch, which hides that each row reads only itself. Ensures:
such a read indexes only the other axis, and a Gather of every index in order is a Reshape.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from dataflow_rt.ir.dims import Dim, is_nonnegative
from dataflow_rt.ir.graph import Operand, Operation
from dataflow_rt.passes.matching import either_way, scalar
from dataflow_rt.passes.rewriting import Replacement, Rewriter, pattern

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def _before_reshapes(graph: Rewriter, operand: Operand) -> Operand:
    while reshape := graph.producer(operand, *_RESHAPES):
        operand = reshape.operands[0]
    return operand


def _is_iota(graph: Rewriter, operand: Operand) -> bool:
    """Whether its elements are 0, 1, 2 and so on, in row-major order."""
    if operand.type.dtype not in (np.int32, np.int64):
        return False
    source = _before_reshapes(graph, operand)
    if (value := source.type.value) is not None:
        return np.array_equal(value.ravel(), np.arange(value.size))
    counter = graph.producer(source, "Range")
    return counter is not None and scalar(counter.input(0)) == 0 and scalar(counter.input(2)) == 1


def _counts_rows(graph: Rewriter, operand: Operand, rows: Dim, rank: int) -> bool:
    return operand.type.shape == (rows, *[1] * (rank - 1)) and _is_iota(graph, operand)


def _is_shared_by_rows(operand: Operand, rank: int) -> bool:
    return operand.type.rank < rank or operand.type.shape[0] == 1


def _reshaped_like(graph: Rewriter, x: Operand, operation: Operation) -> Replacement:
    shape = graph.dimensions(operation.outputs[0].type.shape)
    return shape and graph.op("Reshape", x, shape, allowzero=1)


@pattern("Gather")
def gather_of_everything(graph: Rewriter, gather: Operation) -> Replacement:
    x, indices = gather.operands
    if indices.type.size == x.type.shape[gather.attributes["axis"]] and _is_iota(graph, indices):
        return _reshaped_like(graph, x, gather)
    return None


def _flat_reads(graph: Rewriter, gather: Operation) -> Iterator[tuple[Operand, Operand]]:
    """x and positions, for each way to see a Gather as flatten(x)[row * length + positions]."""
    flat, indices = gather.operands
    x = _before_reshapes(graph, flat)
    if gather.attributes["axis"] != 0 or x.type.rank < 2 or indices.type.dtype != np.int64:
        return
    rows, length = x.type.shape[:2]
    if flat.type.shape[0] != rows * length:
        return
    for starts, positions in either_way(graph.producer(indices, "Add")):
        for row, step in either_way(graph.producer(starts, "Mul")):
            if _counts_rows(graph, row, rows, indices.type.rank) and step.type.dims() == [length]:
                yield x, positions


@pattern("Gather")
def gather_by_flat_index(graph: Rewriter, gather: Operation) -> Replacement:
    """A position past its row's end is out of range in the last row, so the error stays."""
    for x, positions in _flat_reads(graph, gather):
        if _is_shared_by_rows(positions, gather.operands[1].type.rank) and _is_iota(graph, positions):
            return _reshaped_like(graph, graph.op("Gather", x, positions, axis=1), gather)
    return None


def _coordinate(graph: Rewriter, column: Operand) -> Operand | None:
    """One of GatherND's coordinates, before it was expanded and given a last axis."""
    source = _before_reshapes(graph, column)
    expand = graph.producer(source, "Expand")
    return expand.operands[0] if expand and (*source.type.shape, 1) == column.type.shape else None


@pattern("GatherND")
def gather_by_row_and_position(graph: Rewriter, gather: Operation) -> Replacement:
    x, indices = gather.operands
    pairs, rank = graph.producer(indices, "Concat"), indices.type.rank - 1
    if not pairs or len(pairs.operands) != 2 or indices.type.shape[-1] != 2:
        return None
    row, positions = (_coordinate(graph, column) for column in pairs.operands)
    if gather.attributes["batch_dims"] or not row or not positions:
        return None
    rows, spread = x.type.shape[0], (1,) * (rank - positions.type.rank) + positions.type.shape
    if (
        _counts_rows(graph, row, rows, rank)
        and spread[0] == 1
        and indices.type.shape == (rows, *spread[1:], 2)
    ):
        return _reshaped_like(graph, graph.op("Gather", x, positions, axis=1), gather)
    return None


@pattern("GatherND")
def pick_by_coordinates(graph: Rewriter, gather: Operation) -> Replacement:
    """x[arange(batch), positions], as in pooling each text at its last token."""
    x, indices = gather.operands
    pairs, rows = graph.producer(indices, "Concat"), x.type.shape[0]
    if not pairs or gather.attributes["batch_dims"] or indices.type.shape != (rows, 2):
        return None
    if [column.type.shape for column in pairs.operands] != [(rows, 1)] * 2:
        return None
    row, positions = pairs.operands
    return graph.op("GatherND", x, positions, batch_dims=1) if _is_iota(graph, row) else None


@pattern("Gather")
def pick_by_flat_index(graph: Rewriter, gather: Operation) -> Replacement:
    """The same as flatten(x)[row * length + positions], where an ArgMax keeps each position in its row."""
    for x, positions in _flat_reads(graph, gather):
        found = graph.producer(positions, "ArgMax", "ArgMin")
        if found is None or positions.type.shape != x.type.shape[:1] or gather.operands[1].type.rank != 1:
            continue
        if found.operands[0].type.shape[found.attributes["axis"]] == x.type.shape[1]:
            picked = graph.op("GatherND", x, graph.op("Unsqueeze", positions, [1]), batch_dims=1)
            return _reshaped_like(graph, picked, gather)
    return None


@pattern("GatherND")
def gather_by_one_coordinate(graph: Rewriter, gather: Operation) -> Replacement:
    x, indices = gather.operands
    if gather.attributes["batch_dims"] or indices.type.shape[-1] != 1:
        return None
    return graph.op("Gather", x, graph.op("Squeeze", indices, [-1]))


@pattern("GreaterOrEqual")
def iota_is_never_negative(graph: Rewriter, comparison: Operation) -> Replacement:
    """This is how a mask that lets every query see every key begins."""
    counter, bound = comparison.operands
    if bound.type.size != 1 or not _is_iota(graph, counter) or not is_nonnegative(-bound.type.dims()[0]):
        return None
    shape = graph.dimensions(comparison.outputs[0].type.shape)
    return shape and graph.op("Expand", np.array(True), shape)


IOTA_REWRITES = (
    gather_of_everything,
    gather_by_flat_index,
    gather_by_row_and_position,
    pick_by_coordinates,
    pick_by_flat_index,
    gather_by_one_coordinate,
    iota_is_never_negative,
)
