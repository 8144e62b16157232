"""Tensors made from a shape or a few numbers."""

from __future__ import annotations

import math
from operator import index
from typing import Any

import numpy as np

from dataflow_rt.ir.dims import Dim, Shape, Sym, Undecided, ceil_div, dim_max, unknown
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.elements import integer_dtype, number_dtype, promoted_dtype
from dataflow_rt.ops.parameters import read_scalar, read_sizes
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import BatchAxes, any_axis, normalize_axis, require_rank


def _fill_value(value: np.ndarray | None) -> np.ndarray:
    if value is not None and np.size(value) != 1:
        raise ValueError(f"value must be one number, and has {np.size(value)}")
    return np.zeros((), np.float32) if value is None else np.asarray(value).reshape(())


def _filled_dtype(shape: TensorType, *, value: np.ndarray | None) -> np.dtype:
    integer_dtype(shape)
    return _fill_value(value).dtype


@operator(
    "ConstantOfShape",
    shape=lambda shape: tuple(read_sizes(shape)),
    dtype=_filled_dtype,
    rows=any_axis,
    shape_inputs=(0,),
)
def constant_of_shape(xp: Namespace, shape: Array, *, value: np.ndarray | None = None) -> Array:
    fill = _fill_value(value)
    return xp.full(read_sizes(shape), fill[()], fill.dtype)


def _range_length(start: Array | TensorType, limit: Array | TensorType, delta: Array | TensorType) -> Dim:
    distance = read_scalar(limit, "limit") - read_scalar(start, "start")
    step = read_scalar(delta, "delta")
    if step == 0:
        raise ValueError("delta must not be 0")
    if isinstance(step, float):
        return max(math.ceil(float(distance) / step), 0)
    return ceil_div(dim_max(distance if index(step) > 0 else -distance, 0), abs(index(step)))


def _range_shape(start: TensorType, limit: TensorType, delta: TensorType) -> Shape:
    try:
        return (_range_length(start, limit, delta),)
    except Undecided:
        return (unknown(),)


def _range_contents(start: TensorType, limit: TensorType, delta: TensorType) -> list[Dim]:
    first, step = read_scalar(start, "start"), read_scalar(delta, "delta")
    return [first + i * step for i in range(_range_length(start, limit, delta))]


@operator("Range", shape=_range_shape, dtype=number_dtype, symbolic=_range_contents)
def range_(xp: Namespace, start: Array, limit: Array, delta: Array, *, stash_type: object = None) -> Array:
    """Each element is computed from its position, so no error accumulates, whatever `stash_type` is."""
    result = xp.arange(_range_length(start, limit, delta), dtype=promoted_dtype(start.dtype))
    result *= delta.item()
    result += start.item()
    return result.astype(start.dtype, copy=False)


def like_dtype(x: Array | TensorType, *, dtype: np.dtype | None) -> Any:
    return x.dtype if dtype is None else dtype


def _matrix_shape(x: Array | TensorType) -> Shape:
    require_rank("the input", x, 2)
    return x.shape


@operator("EyeLike", shape=_matrix_shape, dtype=like_dtype)
def eye_like(xp: Namespace, x: Array, *, dtype: np.dtype | None = None, k: int = 0) -> Array:
    return xp.eye(*_matrix_shape(x), k=k, dtype=like_dtype(x, dtype=dtype))


def _depth(depth: Array | TensorType) -> Dim:
    size = read_scalar(depth, "depth")
    return size if isinstance(size, Sym) else int(size)


def _one_hot_shape(indices: TensorType, depth: TensorType, values: TensorType, *, axis: int) -> Shape:
    if not isinstance(values.size, Sym) and values.size != 2:
        raise ValueError(f"values must be [off, on], and has {values.size} elements")
    axis = normalize_axis(axis, indices.rank + 1)
    size = unknown() if depth.value is None and depth.symbolic is None else _depth(depth)
    return (*indices.shape[:axis], size, *indices.shape[axis:])


def _one_hot_rows(axes: BatchAxes, *_: TensorType) -> bool:
    return all(axis is None for axis in axes[1:])


@operator(
    "OneHot", shape=_one_hot_shape, dtype=lambda indices, depth, values: values.dtype, rows=_one_hot_rows
)
def one_hot(xp: Namespace, indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    axis, size = normalize_axis(axis, indices.ndim + 1), index(_depth(depth))
    before, after = indices.shape[:axis], indices.shape[axis:]
    off, on = xp.asarray(values).ravel()
    positions = indices.astype(np.int64).reshape(math.prod(before), math.prod(after))
    result = xp.full((len(positions), size, positions.shape[1]), off, values.dtype)
    outer, inner = xp.nonzero((positions >= -size) & (positions < size))
    result[outer, positions[outer, inner], inner] = on
    return result.reshape(*before, size, *after)
