"""Removes operations that change nothing, and joins those that only move data."""

from __future__ import annotations

import numpy as np

from dataflow_rt.ir.graph import Operation
from dataflow_rt.passes.matching import keeps_shape, scalar
from dataflow_rt.passes.rewriting import Replacement, Rewriter, pattern


def permutation(transpose: Operation) -> tuple[int, ...]:
    rank = transpose.operands[0].type.rank
    return tuple(axis % rank for axis in transpose.attributes["perm"] or reversed(range(rank)))


@pattern("Identity")
def identity(graph: Rewriter, operation: Operation) -> Replacement:
    return operation.operands[0]


@pattern("Dropout")
def dropout_at_inference(graph: Rewriter, dropout: Operation) -> Replacement:
    x = dropout.operands[0]
    if dropout.input(2) is not None and scalar(dropout.input(2)) != 0:
        return None
    return x, *(graph.op("Expand", np.array(True), graph.op("Shape", x)) for _ in dropout.outputs[1:])


@pattern("Cast", "CastLike")
def cast_to_same_type(graph: Rewriter, cast: Operation) -> Replacement:
    x, dtype = cast.operands[0], cast.outputs[0].type.dtype
    if dtype is None or x.type.dtype is None:
        return None
    if x.type.dtype == dtype and (dtype.itemsize > 1 or dtype.kind in "biu"):  # Small floats may saturate.
        return x
    return graph.op("Cast", x, to=dtype, **cast.attributes) if cast.type == "CastLike" else None


@pattern("Reshape", "Expand", "Flatten", "Tile")
def same_shape(graph: Rewriter, operation: Operation) -> Replacement:
    return operation.operands[0] if keeps_shape(operation, operation.operands[0]) else None


@pattern("Reshape")
def explicit_reshape(graph: Rewriter, reshape: Operation) -> Replacement:
    """Spell out -1 and 0, which are ambiguous for an empty batch, and skip a reshape before this one."""
    x, target = reshape.operands
    earlier = graph.producer(x, "Reshape", "Flatten", "Squeeze", "Unsqueeze")
    shape = reshape.outputs[0].type.shape
    is_explicit = reshape.attributes["allowzero"] and tuple(target.type.dims()) == shape
    if is_explicit:
        return graph.op("Reshape", earlier.operands[0], target, allowzero=1) if earlier else None
    explicit = graph.dimensions(shape)
    return explicit and graph.op("Reshape", x, explicit, allowzero=1)


@pattern("Transpose")
def transposes(graph: Rewriter, transpose: Operation) -> Replacement:
    x, order = transpose.operands[0], permutation(transpose)
    if order == tuple(range(len(order))):
        return x
    if earlier := graph.producer(x, "Transpose"):
        return graph.op("Transpose", earlier.operands[0], perm=[permutation(earlier)[axis] for axis in order])
    return None


@pattern("Reshape")
def transpose_between_reshapes(graph: Rewriter, reshape: Operation) -> Replacement:
    """Swapping the last two axes needs no merging of the others, which would force a copy."""
    swap = graph.sole_producer(reshape.operands[0], "Transpose")
    merge = swap and graph.producer(swap.operands[0], "Reshape")
    if not swap or not merge or permutation(swap) != (0, 2, 1):
        return None
    x = merge.operands[0]
    *leading, rows, columns = x.type.shape if x.type.rank > 2 else (None, None)
    if merge.outputs[0].type.shape[1:] != (rows, columns) or reshape.outputs[0].type.shape != (
        *leading,
        columns,
        rows,
    ):
        return None
    return graph.op("Transpose", x, perm=[*range(len(leading)), len(leading) + 1, len(leading)])


@pattern("Mul", "Div")
def times_one(graph: Rewriter, operation: Operation) -> Replacement:
    x, factor = operation.operands
    return x if scalar(factor) == 1 and keeps_shape(operation, x) else None


@pattern("Concat")
def concat_of_one(graph: Rewriter, concat: Operation) -> Replacement:
    return concat.operands[0] if len(concat.operands) == 1 else None


@pattern("Conv")
def padding_before_conv(graph: Rewriter, conv: Operation) -> Replacement:
    pad = graph.sole_producer(conv.operands[0], "Pad")
    if (
        not pad
        or pad.attributes["mode"] != "constant"
        or pad.input(3)
        or conv.attributes["auto_pad"].startswith("SAME")
    ):
        return None
    pads = np.reshape(pad.operands[1].type.ints(), (2, -1))
    if (pad.input(2) and scalar(pad.input(2)) != 0) or pads[:, :2].any() or (pads < 0).any():
        return None
    own = conv.attributes["pads"] if conv.attributes["auto_pad"] == "NOTSET" else None
    total = pads[:, 2:].ravel() + (own or 0)
    return graph.redo(conv, {0: pad.operands[0]}, auto_pad="NOTSET", pads=total.tolist())


SIMPLIFICATIONS = (
    identity,
    dropout_at_inference,
    cast_to_same_type,
    same_shape,
    transpose_between_reshapes,
    explicit_reshape,
    transposes,
    times_one,
    concat_of_one,
    padding_before_conv,
)
