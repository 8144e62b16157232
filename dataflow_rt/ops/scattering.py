"""Writing elements by index, into a copy."""

from __future__ import annotations

import math
from contextlib import suppress
from operator import index

import numpy as np

from dataflow_rt.ir.dims import Shape, Undecided, is_nonnegative
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.elements import integer_dtype, is_integer, is_number, promoted_dtype
from dataflow_rt.ops.gathering import addressed_shape, check_element_indices, element_offsets, slice_offsets
from dataflow_rt.ops.parameters import matching_shape, with_size
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import (
    BatchAxes,
    all_across_axis,
    common_dtype,
    normalize_axis,
    require_choice,
    require_shape,
)

_COMBINERS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
# From this many elements on, a call for each slice takes less than an index for each element.
_LONG_SLICE = 1024


def _scatter_dtype(
    x: TensorType, indices: TensorType, updates: TensorType, *, reduction: str
) -> np.dtype | None:
    require_choice("reduction", reduction, "none", "mean", *_COMBINERS)
    integer_dtype(indices)
    dtype = common_dtype(x, updates)
    if reduction == "mean" and dtype is not None and not is_number(dtype):
        raise ValueError(f"{dtype} has no mean")
    return dtype


def _scatter(xp: Namespace, slices: Array, offsets: Array, updates: Array, reduction: str) -> Array:
    """A copy of `slices`, with each update written to, or combined with, the slice at its offset."""
    if reduction == "none":
        result = slices.copy()
        result[offsets] = updates.reshape(len(offsets), *slices.shape[1:])
        return result
    result = slices.astype(promoted_dtype(slices.dtype), order="C").ravel()
    updates = updates.astype(result.dtype, copy=False).ravel()
    width = math.prod(slices.shape[1:])
    if width >= _LONG_SLICE and reduction in _COMBINERS and xp is np:
        combine, rows = getattr(np, _COMBINERS[reduction]), result.reshape(-1, width)
        for offset, update in zip(offsets.tolist(), updates.reshape(-1, width), strict=True):
            combine(rows[offset], update, out=rows[offset])
        return result.astype(slices.dtype, copy=False)
    if width != 1:  # `ufunc.at` is quick only on flat arrays of one type.
        offsets = (offsets[:, None] * width + xp.arange(width)).ravel()
    if reduction == "mean":
        _average(xp, result, offsets, updates)
    elif reduction == "mul" and xp is not np:
        _multiply_in_rounds(xp, result, offsets, updates)
    else:
        getattr(xp, _COMBINERS[reduction]).at(result, offsets, updates)
    return result.astype(slices.dtype, copy=False)


def _average(xp: Namespace, result: Array, offsets: Array, updates: Array) -> None:
    counts = xp.ones(len(result), np.int64)
    xp.add.at(counts, offsets, 1)
    if not is_integer(result.dtype):
        # Divided first, since the sum can overflow where the mean does not.
        shares = result / counts
        xp.add.at(shares, offsets, updates / counts[offsets])
        result[...] = shares
        return
    # Quotients and remainders are summed apart, for the same reason.
    wide = np.uint64 if result.dtype.kind == "u" else np.int64
    counts = counts.astype(wide)
    sums = xp.divmod(result.astype(wide), counts)
    for total, parts in zip(sums, xp.divmod(updates.astype(wide), counts[offsets]), strict=True):
        xp.add.at(total, offsets, parts)
    result[...] = sums[0] + sums[1] // counts


def _multiply_in_rounds(xp: Namespace, result: Array, offsets: Array, updates: Array) -> None:
    """CuPy has no `multiply.at`, so each round applies one update to every element that still has any."""
    while len(offsets):
        targets, first = xp.unique(offsets, return_index=True)
        result[targets] *= updates[first]
        waiting = xp.ones(len(offsets), bool)
        waiting[first] = False
        offsets, updates = offsets[waiting], updates[waiting]


def _elements_shape(
    x: Array | TensorType, indices: Array | TensorType, updates: Array | TensorType, *, axis: int
) -> Shape:
    with suppress(Undecided):
        require_shape("updates", updates, indices.shape)
        check_element_indices(x.shape, indices.shape, axis)
    return x.shape


@operator("ScatterElements", shape=_elements_shape, dtype=_scatter_dtype, rows=all_across_axis)
def scatter_elements(
    xp: Namespace, x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    _elements_shape(x, indices, updates, axis=axis)
    offsets = element_offsets(xp, x.shape, indices, axis).ravel()
    return _scatter(xp, x.ravel(), offsets, updates, reduction).reshape(x.shape)


def _nd_shape(x: Array | TensorType, indices: Array | TensorType, updates: Array | TensorType) -> Shape:
    with suppress(Undecided):
        require_shape("updates", updates, addressed_shape(x, indices))
    return x.shape


def _nd_rows(axes: BatchAxes, x: TensorType, indices: TensorType, updates: TensorType) -> bool:
    """The batch lies within the slices, which the same indices place for every row."""
    in_data, in_indices, in_updates = axes
    if in_data is None or in_updates is None or in_indices is not None:
        return False
    aligned = x.rank - in_data == updates.rank - in_updates and x.shape[in_data] == updates.shape[in_updates]
    return aligned and in_data >= index(indices.shape[-1])


@operator("ScatterND", shape=_nd_shape, dtype=_scatter_dtype, rows=_nd_rows)
def scatter_nd(xp: Namespace, x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    _nd_shape(x, indices, updates)
    return _scatter(xp, *slice_offsets(xp, x, indices), updates, reduction).reshape(x.shape)


def _cache_shape(
    cache: Array | TensorType,
    update: Array | TensorType,
    starts: Array | TensorType | None = None,
    *,
    axis: int,
) -> Shape:
    if normalize_axis(axis, len(cache.shape)) == 0:
        raise ValueError("axis must not be the batch axis")
    matching_shape(
        with_size(cache.shape, axis), with_size(update.shape, axis), f"the sizes beside axis {axis}"
    )
    require_shape("write_indices", starts, cache.shape[:1])
    if is_nonnegative(update.shape[axis] - cache.shape[axis] - 1):
        raise ValueError(f"{update.shape[axis]} positions do not fit a cache of {cache.shape[axis]}")
    return cache.shape


def _cache_dtype(
    cache: TensorType, update: TensorType, starts: TensorType | None = None, *, mode: str
) -> np.dtype | None:
    require_choice("mode", mode, "linear", "circular")
    integer_dtype(starts)
    return common_dtype(cache, update)


def _cache_rows(axes: BatchAxes, *inputs: TensorType) -> bool:
    return set(axes) == {0} and len({x.shape[0] for x in inputs}) == 1


@operator("TensorScatter", shape=_cache_shape, dtype=_cache_dtype, rows=_cache_rows)
def tensor_scatter(
    xp: Namespace, cache: Array, update: Array, starts: Array = None, *, axis: int = -2, mode: str = "linear"
) -> Array:
    _cache_shape(cache, update, starts, axis=axis)
    rows, capacity = xp.arange(len(cache))[:, None], cache.shape[axis]
    positions = xp.arange(update.shape[axis]) + (0 if starts is None else xp.asarray(starts)[:, None])
    if mode == "circular":
        positions %= capacity
    elif ((positions < 0) | (positions >= capacity)).any():
        raise IndexError(f"write_indices put the update outside the cache's {capacity} positions")
    result = cache.copy()
    xp.moveaxis(result, axis, 1)[rows, positions] = xp.moveaxis(update, axis, 1)
    return result
