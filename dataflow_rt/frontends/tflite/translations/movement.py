"""Operators that only move or make elements, and so work on quantised tensors as they are stored."""

from __future__ import annotations

from functools import partial

import numpy as np

from dataflow_rt.frontends.tflite.node import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, Node, Translated
from dataflow_rt.frontends.tflite.node import translates as _translates
from dataflow_rt.frontends.tflite.quantized import (
    dequantized,
    in_bytes,
    ratio,
    scale_of,
    storage_of,
    zero_of,
    zero_points,
)
from dataflow_rt.ir.dims import Dim, exact_quotient
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ops.fixed_point import round_away
from dataflow_rt.ops.integer_arithmetic import every_byte
from dataflow_rt.ops.rules import normalize_axis

translates = partial(_translates, stored=True)

_FAR = 2**31 - 1
_RENAMED = {
    "DENSIFY": "Identity",
    "DYNAMIC_UPDATE_SLICE": "UpdateSlice",
    "GATHER_ND": "GatherND",
    "TILE": "Tile",
}


@translates(*_RENAMED)
def renamed(node: Node) -> Translated:
    return node.op(_RENAMED[node.kind], *node.inputs)


def _zero(node: Node) -> np.ndarray:
    return zero_points(node.result) if node.result.quantization else np.zeros((), node.result.dtype)


def _leads_with_batch(node: Node, x: Operand) -> bool:
    """Whether the first size was made free here, so that the file's constants still say 1 for it."""
    batch, shape = node.scope.model.batch, x.type.known_shape
    return batch != 1 and bool(shape) and exact_quotient(x.type.shape[0], batch) is not None


@translates("RESHAPE")
def reshape(node: Node) -> Translated:
    x, target = node.inputs[0], node.input(1)
    if target is None or target.type.rank != 1:
        target = node.scope.builder.constant(node.option("newShape", node.result.shape), np.int64)
    if target.type.value is not None:
        sizes: list[Dim] = target.type.dims()
        if sizes == [0] and not node.result.shape:  # Old converters wrote a scalar's shape so.
            sizes = []
        if sizes and sizes[0] > 0 and _leads_with_batch(node, x):
            if node.tensor(0).signature[:1] == (-1,) and -1 in sizes and sizes[0] != 1:
                raise ValueError("it mixes the rows of a batch")
            sizes[0] *= node.scope.model.batch
        target = node.sizes(sizes)
    return node.op("Reshape", x, target, allowzero=1)


@translates("SQUEEZE")
def squeeze(node: Node) -> Translated:
    axes = list(node.option("squeezeDims", ())) or [
        i for i, n in enumerate(node.tensor(0).signature) if n == 1
    ]
    return node.op("Squeeze", node.inputs[0], np.array(axes, np.int64)) if axes else node.inputs[0]


@translates("EXPAND_DIMS")
def expand_dims(node: Node) -> Translated:
    return node.op("Unsqueeze", node.inputs[0], node.ints(1))


@translates("TRANSPOSE")
def transpose(node: Node) -> Translated:
    x = node.inputs[0]
    return node.transpose(x, node.ints(1) or range(x.type.rank)[::-1])


@translates("SHAPE")
def shape(node: Node) -> Translated:
    return node.cast(node.op("Shape", node.inputs[0]), node.result.dtype)


@translates("RANK")
def rank(node: Node) -> Translated:
    return node.cast(node.op("Size", node.op("Shape", node.inputs[0])), np.int32)


@translates("BROADCAST_TO", "BroadcastTo")
def broadcast(node: Node) -> Translated:
    return node.op("Expand", *node.inputs)


@translates("BROADCAST_ARGS")
def broadcast_sizes(node: Node) -> Translated:
    both = node.op("Expand", node.op("Expand", np.False_, node.inputs[0]), node.inputs[1])
    return node.cast(node.op("Shape", both), node.result.dtype)


@translates("FILL")
def fill(node: Node) -> Translated:
    return node.op("Expand", node.inputs[1], node.inputs[0])


@translates("ZEROS_LIKE")
def zeros_like(node: Node) -> Translated:
    return node.op("Expand", _zero(node), node.op("Shape", node.inputs[0]))


@translates("ONE_HOT")
def one_hot(node: Node) -> Translated:
    # ONNX's OneHot counts negative indices from the end, where TFLite's matches nothing.
    indices, depth, on, off = node.inputs
    axis = normalize_axis(node.option("axis"), indices.type.rank + 1)
    classes = node.op("Range", np.int32(0), node.op("Reshape", depth, np.empty(0, np.int64)), np.int32(1))
    classes = node.op(
        "Reshape", node.cast(classes, indices.type.dtype), [-1] + [1] * (indices.type.rank - axis)
    )
    return node.op("Where", node.op("Equal", node.op("Unsqueeze", indices, [axis]), classes), on, off)


def _in_scale_of_result(node: Node, index: int) -> Operand:
    x, source, target = node.inputs[index], node.tensor(index), node.result
    if not in_bytes(source, target) or (scale_of(source), zero_of(source)) == (
        scale_of(target),
        zero_of(target),
    ):
        return x
    factor = np.float32(ratio(scale_of(source), ratio(1, over=scale_of(target)), over=1))
    scaled = every_byte(source.dtype) * factor - np.float32(zero_of(source)) * factor
    return node.op("Lookup", x, storage_of(target, "away").store(np, round_away(np, scaled)))


@translates("CONCATENATION")
def concatenation(node: Node) -> Translated:
    parts = [_in_scale_of_result(node, index) for index in range(len(node.inputs))]
    y = node.op("Concat", *parts, axis=node.option("axis"))
    if node.activation and node.result.quantization:
        storage = storage_of(node.result, "away", node.activation)
        return node.op("Clip", y, storage.low, storage.high)
    return node.activated(y)


@translates("PACK")
def pack(node: Node) -> Translated:
    axis = node.option("axis")
    return node.op("Concat", *(node.op("Unsqueeze", x, [axis]) for x in node.inputs), axis=axis)


@translates("UNPACK")
def unpack(node: Node) -> Translated:
    axis, count = node.option("axis"), len(node.operator.outputs)
    parts = node.ops("Split", count, node.inputs[0], [1] * count, axis=axis)
    return [node.op("Squeeze", part, [axis]) for part in parts]


@translates("SPLIT")
def split(node: Node) -> Translated:
    (axis,), count = node.ints(0), len(node.operator.outputs)
    return node.ops("Split", count, node.inputs[1], axis=axis, num_outputs=count)


@translates("SPLIT_V")
def split_by_sizes(node: Node) -> Translated:
    x, sizes, (axis,) = node.inputs[0], node.ints(1), node.ints(2)
    parts = [x.type.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
    return node.ops("Split", len(sizes), x, node.sizes(parts), axis=axis)


def _slice(
    node: Node, x: Operand, starts: Operand, ends: Operand, axes: list[int], steps: list[int]
) -> Operand:
    if axes[:1] == [0] and _leads_with_batch(node, x) and node.tensor(0).signature[0] > 0:
        start, end = (side.type.value is not None and side.type.ints()[0] for side in (starts, ends))
        if start == 0 and starts.type.value is not None and end >= node.tensor(0).shape[0] and steps[0] == 1:
            ends = node.scope.builder.constant([_FAR, *ends.type.ints()[1:]])
    return node.op("Slice", x, starts, ends, axes, steps) if axes else x


def _vector(node: Node, parts: list[Operand]) -> Operand:
    return node.op("Concat", *parts, axis=0) if parts else node.sizes([])


@translates("SLICE")
def slice_by_size(node: Node) -> Translated:
    x, starts, sizes = node.inputs[0], *(node.cast(side, np.int64) for side in node.inputs[1:3])
    ends = node.op("Where", node.op("Less", sizes, 0), _FAR, node.op("Add", starts, sizes))
    return _slice(node, x, starts, ends, list(range(x.type.rank)), [1] * x.type.rank)


@translates("STRIDED_SLICE")
def strided_slice(node: Node) -> Translated:
    x, begin, end = node.inputs[0], *(node.cast(side, np.int64) for side in node.inputs[1:3])
    strides = node.ints(3)
    end = node.op("Add", begin, end) if node.option("offset") else end

    def flagged(mask: str, index: int) -> bool:
        return bool(node.option(f"{mask}Mask") >> index & 1)

    added = [i for i in range(len(strides)) if flagged("newAxis", i) and not flagged("ellipsis", i)]
    skipped = x.type.rank + len(added) - len(strides)
    starts, ends, new_axes = [], [], []
    axes: list[int] = []
    steps: list[int] = []
    dropped: list[int] = []
    axis = 0
    for index, step in enumerate(strides):
        if flagged("ellipsis", index):
            axis += skipped
        elif index in added:
            new_axes.append(axis)
        elif flagged("shrinkAxis", index):
            start = node.op("Gather", begin, [index]) if not flagged("begin", index) else node.sizes([0])
            starts.append(start)
            ends.append(node.op("Where", node.op("Equal", start, -1), _FAR, node.op("Add", start, 1)))
            axes, steps, dropped = [*axes, axis], [*steps, 1], [*dropped, axis]
        else:
            whole = (0, _FAR) if step > 0 else (-1, -_FAR)
            for found, given, mask, default in zip(
                (starts, ends), (begin, end), ("begin", "end"), whole, strict=True
            ):
                found.append(
                    node.sizes([default]) if flagged(mask, index) else node.op("Gather", given, [index])
                )
            axes, steps = [*axes, axis], [*steps, step]
        axis += 1
    x = node.op("Unsqueeze", x, new_axes) if new_axes else x
    y = _slice(node, x, _vector(node, starts), _vector(node, ends), axes, steps)
    return node.op("Squeeze", y, dropped) if dropped else y


@translates("REVERSE_V2")
def reverse(node: Node) -> Translated:
    axes = node.ints(1)
    return node.op("Slice", node.inputs[0], [-1] * len(axes), [-_FAR] * len(axes), axes, [-1] * len(axes))


def _gathered(node: Node, table: int, y: Operand) -> Operand:
    """Rows of a quantised table may be asked for as floats, with a scale for each row."""
    tensor = node.tensor(table)
    if tensor.quantization is None or node.result.kind != "FLOAT32":
        return y
    if tensor.quantization.axis is None:
        return dequantized(node, y, tensor)
    scales = tensor.quantization.scale.reshape(-1, *[1] * (len(tensor.shape) - 1))
    return node.op("Mul", node.cast(y, np.float32), node.op("Gather", scales, node.inputs[1 - table]))


@translates("EMBEDDING_LOOKUP")
def embedding_lookup(node: Node) -> Translated:
    return _gathered(node, 1, node.op("Gather", node.inputs[1], node.inputs[0]))


@translates("GATHER")
def gather(node: Node) -> Translated:
    x, indices = node.inputs
    axis, shared = normalize_axis(node.option("axis"), x.type.rank), node.option("batchDims")
    if not shared:
        return _gathered(node, 0, node.op("Gather", x, indices, axis=axis))
    # Bring the axis next to the shared ones, gather there, and put back the axes that it passed.
    shared += indices.type.rank if shared < 0 else 0
    moved = node.transpose(x, (*range(shared), axis, *range(shared, axis), *range(axis + 1, x.type.rank)))
    y = node.op("GatherND", moved, node.op("Unsqueeze", indices, [-1]), batch_dims=shared)
    listed, passed = indices.type.rank, indices.type.rank + axis - shared
    return node.transpose(
        y, (*range(shared), *range(listed, passed), *range(shared, listed), *range(passed, y.type.rank))
    )


@translates("SCATTER_ND")
def scatter(node: Node) -> Translated:
    indices, updates, sizes = node.inputs
    return node.op("ScatterND", node.op("Expand", _zero(node), sizes), indices, updates, reduction="add")


@translates("WHERE")
def true_positions(node: Node) -> Translated:
    return node.transpose(node.op("NonZero", node.inputs[0]), (1, 0))


def _pads(node: Node, table: Operand) -> Operand:
    return node.op("Reshape", node.transpose(node.cast(table, np.int64), (1, 0)), [-1])


@translates("PAD", "PADV2")
def pad(node: Node) -> Translated:
    return node.op("Pad", node.inputs[0], _pads(node, node.inputs[1]), node.input(2) or _zero(node))


@translates("MIRROR_PAD")
def mirror_pad(node: Node) -> Translated:
    x = node.inputs[0]
    if not node.option("mode"):
        return node.op("Pad", x, _pads(node, node.inputs[1]), mode="reflect")
    for axis, (before, after) in enumerate(np.reshape(node.ints(1), (-1, 2)).tolist()):
        if before or after:  # This mode repeats the edge.
            mirrored = node.op("Slice", x, [-1], [-_FAR], [axis], [-1])
            left, right = (
                node.op("Slice", mirrored, *cut, [axis])
                for cut in (([-before or _FAR], [_FAR]), ([0], [after]))
            )
            x = node.op("Concat", left, x, right, axis=axis)
    return x


@translates("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def blocks_and_depth(node: Node) -> Translated:
    operator = "DepthToSpace" if node.kind == "DEPTH_TO_SPACE" else "SpaceToDepth"
    y = node.op(
        operator, node.transpose(node.inputs[0], TO_CHANNELS_FIRST), blocksize=node.option("blockSize")
    )
    return node.transpose(y, TO_CHANNELS_LAST)


@translates("SPACE_TO_BATCH_ND")
def space_to_batch(node: Node) -> Translated:
    block = node.ints(1)
    count = len(block)
    x = node.op("Pad", node.inputs[0], _pads(node, node.inputs[2]), _zero(node), list(range(1, count + 1)))
    batch, spatial, rest = x.type.shape[0], x.type.shape[1 : count + 1], x.type.shape[count + 1 :]
    coarse = [size // step for size, step in zip(spatial, block, strict=True)]
    x = node.reshape(x, (batch, *(size for pair in zip(coarse, block, strict=True) for size in pair), *rest))
    order = (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, x.type.rank))
    return node.reshape(node.transpose(x, order), (batch * int(np.prod(block)), *coarse, *rest))


@translates("BATCH_TO_SPACE_ND")
def batch_to_space(node: Node) -> Translated:
    x, block = node.inputs[0], node.ints(1)
    count, batch = len(block), x.type.shape[0] // int(np.prod(block))
    spatial, rest = x.type.shape[1 : count + 1], x.type.shape[count + 1 :]
    x = node.reshape(x, (*block, batch, *spatial, *rest))
    pairs = (axis for index in range(count) for axis in (count + 1 + index, index))
    x = node.transpose(x, (count, *pairs, *range(2 * count + 1, x.type.rank)))
    x = node.reshape(x, (batch, *(size * step for size, step in zip(spatial, block, strict=True)), *rest))
    if not node.input(2):
        return x
    crops = node.op("Neg", _pads(node, node.inputs[2]))
    return node.op("Pad", x, crops, None, list(range(1, count + 1)))


@translates("MatrixBandPart")
def band_part(node: Node) -> Translated:
    x, (below,), (above,) = node.inputs[0], node.ints(1), node.ints(2)
    x = x if below < 0 else node.op("Trilu", x, np.int64(-below), upper=1)
    return x if above < 0 else node.op("Trilu", x, np.int64(above), upper=0)
