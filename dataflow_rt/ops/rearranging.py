"""Copies that pad, repeat, mask or reorder a tensor."""

from __future__ import annotations

from operator import index

import numpy as np

from dataflow_rt.ir.dims import Dim, Shape, Undecided, differ, dim_min, is_nonnegative
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.backward import Backward, Gradients
from dataflow_rt.ops.elements import indexed_dtype
from dataflow_rt.ops.parameters import (
    distinct_axes,
    read_dims,
    read_ints,
    read_scalar,
    read_sizes,
    unknown_shape,
)
from dataflow_rt.ops.registry import Namespace, gradient, operator
from dataflow_rt.ops.rules import (
    BatchAxes,
    common_dtype,
    leading_axis,
    matrices_rows,
    require_choice,
    require_rank,
    require_shape,
)


def _zero(dtype: np.dtype) -> np.ndarray:
    return np.asarray("" if dtype.hasobject else 0, dtype)


def pad_margins(
    rank: int, pads: Array | TensorType, axes: Array | TensorType | None
) -> list[tuple[Dim, Dim]]:
    """What is added before and after each axis."""
    padded = range(rank) if axes is None else distinct_axes(read_ints(axes), rank)
    if differ(pads.size, 2 * len(padded)):
        raise ValueError(f"pads must hold {2 * len(padded)} numbers, and has {pads.size}")
    amounts = read_dims(pads)
    margins = {axis: (amounts[i], amounts[i + len(padded)]) for i, axis in enumerate(padded)}
    return [margins.get(axis, (0, 0)) for axis in range(rank)]


def _padded(shape: Shape, margins: list[tuple[Dim, Dim]], mode: str) -> Shape:
    padded = tuple(size + before + after for size, (before, after) in zip(shape, margins, strict=True))
    kept = [
        size + dim_min(before, 0) + dim_min(after, 0)
        for size, (before, after) in zip(shape, margins, strict=True)
    ]
    if (
        mode != "constant"
        and any(is_nonnegative(-size) for size in kept)
        and all(differ(size, 0) for size in padded)
    ):
        raise ValueError(f"mode {mode!r} has no elements to pad with")
    return padded


def _pad_shape(
    x: TensorType,
    pads: TensorType,
    value: TensorType | None = None,
    axes: TensorType | None = None,
    *,
    mode: str,
) -> Shape:
    try:
        return _padded(x.shape, pad_margins(x.rank, pads, axes), mode)
    except Undecided:
        return unknown_shape(x.rank)


def _pad_dtype(
    x: TensorType,
    pads: TensorType,
    value: TensorType | None = None,
    axes: TensorType | None = None,
    *,
    mode: str,
) -> np.dtype | None:
    require_choice("mode", mode, "constant", "reflect", "edge", "wrap")
    indexed_dtype(x, pads, axes)
    return common_dtype(x, value)


def _pad_rows(
    batch_axes: BatchAxes,
    x: TensorType,
    pads: TensorType,
    value: TensorType | None = None,
    axes: TensorType | None = None,
) -> bool:
    if batch_axes[0] is None or any(axis is not None for axis in batch_axes[1:]):
        return False
    return pad_margins(x.rank, pads, axes)[batch_axes[0]] == (0, 0)


@operator("Pad", shape=_pad_shape, dtype=_pad_dtype, rows=_pad_rows)
def pad(
    xp: Namespace, x: Array, pads: Array, value: Array = None, axes: Array = None, *, mode: str = "constant"
) -> Array:
    """Negative pads crop, and that comes first."""
    margins = pad_margins(x.ndim, pads, axes)
    shape = _padded(x.shape, margins, mode)
    kept = x[(*(slice(max(-before, 0), min(after, 0) or None) for before, after in margins), ...)]
    if mode != "constant":
        widths = [(max(before, 0), max(after, 0)) for before, after in margins]
        return xp.pad(kept, widths, mode) if kept.size and widths else kept.reshape(shape)
    fill = xp.asarray(_zero(x.dtype) if value is None or value.size == 0 else value).reshape(())
    result = inside = xp.empty(shape, x.dtype)
    for axis, (before, _) in enumerate(margins):
        outer, start = (slice(None),) * axis, max(before, 0)
        end = start + kept.shape[axis]
        inside[(*outer, slice(start))] = inside[(*outer, slice(end, None))] = fill
        inside = inside[(*outer, slice(start, end))]
    inside[...] = kept
    return result


def _tiled(x: Array | TensorType, repeats: Array | TensorType) -> Shape:
    counts = read_sizes(repeats)
    if len(counts) != len(x.shape) or any(isinstance(count, int) and count < 0 for count in counts):
        raise ValueError(f"repeats must be {len(x.shape)} counts, and is {counts}")
    return tuple(size * count for size, count in zip(x.shape, counts, strict=True))


def _tile_rows(axes: BatchAxes, x: TensorType, repeats: TensorType) -> bool:
    """The batch is not repeated. A tensor that has none may be repeated for each row."""
    return axes[0] is None or repeats.dims()[axes[0]] == 1


@operator("Tile", shape=_tiled, dtype=indexed_dtype, rows=_tile_rows, shape_inputs=(1,), symbolic=True)
def tile(xp: Namespace, x: Array, repeats: Array) -> Array:
    shape, counts = _tiled(x, repeats), read_ints(repeats)
    spaced = x.reshape([n for size in x.shape for n in (1, size)])
    copies = xp.broadcast_to(spaced, [n for pair in zip(counts, x.shape, strict=True) for n in pair])
    return copies.reshape(shape)


def _check_blocks(x: Array | TensorType, blocksize: int, mode: str) -> None:
    require_rank("the input", x, 4)
    require_choice("mode", mode, "DCR", "CRD")
    if blocksize < 1:
        raise ValueError(f"blocksize must be positive, and is {blocksize}")


def _divided(size: Dim, parts: int) -> Dim:
    if isinstance(size, int) and size % parts:
        raise ValueError(f"size {size} is not a multiple of {parts}")
    return size // parts


def _spread(x: Array | TensorType, *, blocksize: int, mode: str) -> Shape:
    _check_blocks(x, blocksize, mode)
    batch, channels, height, width = x.shape
    return batch, _divided(channels, blocksize**2), height * blocksize, width * blocksize


@operator("DepthToSpace", shape=_spread, rows=leading_axis)
def depth_to_space(xp: Namespace, x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    shape = _spread(x, blocksize=blocksize, mode=mode)
    batch, _, height, width = x.shape
    if mode == "DCR":
        planes = x.reshape(batch, blocksize, blocksize, shape[1], height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        planes = x.reshape(batch, shape[1], blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    result = xp.empty(planes.shape, x.dtype)
    # One copy would have an innermost loop as short as the block.
    for column in range(blocksize if x.size else 0):
        result[..., column] = planes[..., column]
    return result.reshape(shape)


def _stacked(x: Array | TensorType, *, blocksize: int, mode: str) -> Shape:
    _check_blocks(x, blocksize, mode)
    batch, channels, height, width = x.shape
    return batch, channels * blocksize**2, _divided(height, blocksize), _divided(width, blocksize)


@operator("SpaceToDepth", shape=_stacked, rows=leading_axis)
def space_to_depth(xp: Namespace, x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    shape = _stacked(x, blocksize=blocksize, mode=mode)
    blocks = x.reshape(*x.shape[:2], shape[2], blocksize, shape[3], blocksize)
    return blocks.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)).reshape(shape)


def _matrices_shape(x: Array | TensorType, k: Array | TensorType | None = None) -> Shape:
    if len(x.shape) < 2:
        raise ValueError(f"it needs matrices, and has rank {len(x.shape)}")
    return x.shape


@operator("Trilu", shape=_matrices_shape, dtype=indexed_dtype, rows=matrices_rows)
def trilu(xp: Namespace, x: Array, k: Array = None, *, upper: int = 1) -> Array:
    *_, height, width = map(index, _matrices_shape(x))
    offset = 0 if k is None else min(max(index(read_scalar(k, "k")), -height), width)
    diagonal, columns = xp.arange(height)[:, None] + offset, xp.arange(width)
    kept = columns >= diagonal if upper else columns <= diagonal
    if x.dtype.hasobject or x.itemsize > 8:
        return xp.where(kept, x, xp.asarray(_zero(x.dtype)))
    # Multiplying the bits is quicker than selecting, and clears infinities too.
    bits = x.view(f"u{x.itemsize}")
    return (bits * kept.astype(bits.dtype)).view(x.dtype)


def _reversed_shape(
    x: Array | TensorType, lengths: Array | TensorType, *, batch_axis: int, time_axis: int
) -> Shape:
    require_choice("(batch_axis, time_axis)", (batch_axis, time_axis), (0, 1), (1, 0))
    require_shape("sequence_lens", lengths, (_matrices_shape(x)[batch_axis],))
    return x.shape


def _reversed_rows(axes: BatchAxes, x: TensorType, lengths: TensorType, *, batch_axis: int) -> bool:
    return tuple(axes) == (batch_axis, 0) and x.shape[batch_axis] == lengths.shape[0]


@operator("ReverseSequence", shape=_reversed_shape, dtype=indexed_dtype, rows=_reversed_rows)
def reverse_sequence(
    xp: Namespace, x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0
) -> Array:
    _reversed_shape(x, lengths, batch_axis=batch_axis, time_axis=time_axis)
    if ((lengths < 0) | (lengths > x.shape[time_axis])).any():
        raise IndexError(f"sequence_lens must lie between 0 and {x.shape[time_axis]}")
    times, ends = xp.arange(x.shape[time_axis])[:, None], xp.asarray(lengths)
    sources, rows = xp.where(times < ends, ends - 1 - times, times), xp.arange(len(ends))
    return x[sources, rows] if time_axis == 0 else x[rows[:, None], sources.T]


@gradient("Pad", inputs=1)
def _pad_gradient(
    op: Backward,
    g: Operand,
    x: Operand,
    pads: Operand,
    value: Operand | None = None,
    axes: Operand | None = None,
    *,
    mode: str,
) -> Gradients:
    if mode == "constant":
        return op("Pad", g, op("Neg", pads), None, axes)
    for axis, margin in enumerate(pad_margins(x.type.rank, pads.type, axes and axes.type)):
        if margin != (0, 0):
            size = op.size(x, axis)
            positions = op("Range", 0, op("Squeeze", size), 1)
            sources = op("Pad", positions, op.builder.dimensions(margin), mode=mode)
            g = op("GatherGradient", g, sources, size, axis=axis)
    return g


@gradient("Tile", inputs=1)
def _tile_gradient(op: Backward, g: Operand, x: Operand, repeats: Operand) -> Gradients:
    pairs = op("Concat", op("Unsqueeze", repeats, [1]), op("Unsqueeze", op.sizes(x), [1]), axis=1)
    copies = op("Reshape", g, op("Reshape", pairs, [-1]), allowzero=1)
    return op("ReduceSum", copies, np.arange(0, 2 * x.type.rank, 2), keepdims=0)


@gradient("DepthToSpace", "SpaceToDepth")
def _blocks_gradient(op: Backward, g: Operand, x: Operand, *, blocksize: int, mode: str) -> Gradients:
    inverse = "SpaceToDepth" if op.forward.type == "DepthToSpace" else "DepthToSpace"
    return op(inverse, g, blocksize=blocksize, mode=mode)


@gradient("Trilu", inputs=1)
def _trilu_gradient(
    op: Backward, g: Operand, x: Operand, k: Operand | None = None, *, upper: int
) -> Gradients:
    return op("Trilu", g, k, upper=upper)
