"""Finding elements: the extreme ones, the distinct ones, and those that a condition picks."""

from __future__ import annotations

import math
from operator import index

import numpy as np

from dataflow_rt.ir.dims import Dim, Shape, Undecided, is_nonnegative, unknown
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.elements import bool_dtype, indexed_dtype, is_integer, number_dtype, promote
from dataflow_rt.ops.parameters import read_scalar, with_size
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import BatchAxes, across_axis, normalize_axis, require_rank
from dataflow_rt.ops.working import blocks

_INDEX = np.dtype(np.int64)


def _position_shape(x: TensorType, *, axis: int, keepdims: int) -> Shape:
    if x.shape[normalize_axis(axis, x.rank)] == 0:
        raise ValueError(f"axis {axis} is empty")
    return with_size(x.shape, axis, *[1] * bool(keepdims))


def _position_of(name: str, numpy_name: str) -> None:
    @operator(name, shape=_position_shape, dtype=lambda x: _INDEX, rows=across_axis)
    def compute(
        xp: Namespace, x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Array:
        source = promote(xp.flip(x, axis) if select_last_index else x)
        found = getattr(xp, numpy_name)(source, axis, keepdims=bool(keepdims)).astype(_INDEX, copy=False)
        return x.shape[axis] - 1 - found if select_last_index else found


_position_of("ArgMax", "argmax")
_position_of("ArgMin", "argmin")


def _top_count(x: Array | TensorType, k: Array | TensorType, axis: int) -> Dim:
    size, count = x.shape[normalize_axis(axis, len(x.shape))], read_scalar(k, "K")
    if is_nonnegative(count - size - 1) or is_nonnegative(-count - 1):
        raise ValueError(f"K must lie between 0 and {size}, and is {count}")
    return count


def _top_shapes(x: TensorType, k: TensorType, *, axis: int) -> list[Shape]:
    try:
        count = _top_count(x, k, axis)
    except Undecided:
        count = unknown()
    return [with_size(x.shape, axis, count)] * 2


def _top_dtypes(x: TensorType, k: TensorType) -> list[np.dtype | None]:
    number_dtype(x)
    return [indexed_dtype(x, k), _INDEX]


def _least_positions(xp: Namespace, keys: Array, count: int) -> Array:
    """Where the least keys of each row are, in order. Earlier ones win ties, and NaN comes last."""
    if 2 * count < keys.shape[1] and xp is np:
        limits = np.partition(keys, count - 1)[:, count - 1, None]
        if not np.isnan(limits).any():
            chosen = keys <= limits
            if np.count_nonzero(chosen) > len(keys) * count:
                tied = keys == limits
                chosen ^= tied
                chosen |= tied & (tied.cumsum(1) <= count - chosen.sum(1, keepdims=True))
            places = np.flatnonzero(chosen).reshape(-1, count)
            order = np.argsort(keys.ravel()[places], kind="stable")
            return np.take_along_axis(places, order, 1) % keys.shape[1]
    return xp.argsort(keys, kind="stable")[:, :count]


@operator("TopK", shape=_top_shapes, dtype=_top_dtypes, rows=across_axis)
def top_k(
    xp: Namespace, x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    count = index(_top_count(x, k, axis))
    *outer, size = (moved := xp.moveaxis(x, axis, -1)).shape
    rows = moved.reshape(math.prod(outer), size)
    positions = xp.empty((len(rows), count), _INDEX)
    for block in blocks(xp, len(rows) if count else 0, size):
        keys = promote(rows[block])
        if largest:
            keys = ~keys if is_integer(keys.dtype) else -keys
        positions[block] = _least_positions(xp, keys, count)
    values = xp.take_along_axis(rows, positions, 1)
    return xp.moveaxis(values.reshape(*outer, count), -1, axis), xp.moveaxis(
        positions.reshape(*outer, count), -1, axis
    )


def _nonzero_shape(x: TensorType) -> Shape:
    return x.rank, unknown() if x.value is None else int(np.count_nonzero(x.value))


@operator("NonZero", shape=_nonzero_shape, dtype=lambda x: _INDEX)
def nonzero(xp: Namespace, x: Array) -> Array:
    # Searching flat booleans is several times quicker than `nonzero` on any other array.
    places = xp.flatnonzero(x != 0 if x.dtype.kind in "iuf" else x.astype(bool, copy=False))
    result = xp.empty((x.ndim, len(places)), _INDEX)
    for axis in reversed(range(1, x.ndim)):
        outer = places // x.shape[axis]
        xp.subtract(places, outer * x.shape[axis], out=result[axis])
        places = outer
    result[:1] = places
    return result


def _compress_shape(x: TensorType, condition: TensorType, *, axis: int | None) -> Shape:
    require_rank("condition", condition, 1)
    count = unknown() if condition.value is None else int(np.count_nonzero(condition.value))
    return (count,) if axis is None else with_size(x.shape, axis, count)


def _compress_dtype(x: TensorType, condition: TensorType) -> np.dtype | None:
    bool_dtype(condition)
    return x.dtype


def _compress_rows(axes: BatchAxes, x: TensorType, condition: TensorType, *, axis: int | None) -> bool:
    return axis is not None and across_axis(axes, x, axis=axis)


@operator("Compress", shape=_compress_shape, dtype=_compress_dtype, rows=_compress_rows)
def compress(xp: Namespace, x: Array, condition: Array, *, axis: int | None = None) -> Array:
    require_rank("condition", condition, 1)
    size = x.size if axis is None else x.shape[normalize_axis(axis, x.ndim)]
    if condition[size:].any():
        raise IndexError(f"condition picks elements past the {size} that there are")
    return xp.take(x, xp.flatnonzero(xp.asarray(condition)), axis)


def _unique_shapes(x: TensorType, *, axis: int | None) -> list[Shape]:
    count = unknown()
    if axis is None:
        return [(count,), (count,), (x.size,), (count,)]
    return [with_size(x.shape, axis, count), (count,), (x.shape[axis],), (count,)]


@operator("Unique", shape=_unique_shapes, dtype=lambda x: [x.dtype, _INDEX, _INDEX, _INDEX])
def unique(
    xp: Namespace, x: Array, *, axis: int | None = None, sorted: int = 1, output_count: int
) -> tuple[Array, ...]:
    # NumPy compares slices only of its own types, and texts only of a fixed width.
    keys = xp.unique(x, return_inverse=True)[1].reshape(x.shape) if x.dtype.hasobject else promote(x)
    if output_count == 1 and sorted and not x.dtype.hasobject:
        return (xp.unique(keys, axis=axis).astype(x.dtype, copy=False),)
    _, first, inverse, counts = xp.unique(keys, True, True, True, axis)
    if not sorted:
        order = xp.argsort(first)
        first, inverse, counts = first[order], xp.argsort(order)[inverse], counts[order]
    return xp.take(x, first, axis), *(
        found.ravel().astype(_INDEX, copy=False) for found in (first, inverse, counts)
    )
