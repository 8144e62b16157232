"""Reading elements by index."""

from __future__ import annotations

from operator import index
from typing import Any

import numpy as np

from dataflow_rt.ir.dims import Dim, Shape, Sym, Undecided, is_nonnegative
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.backward import Backward, Gradients
from dataflow_rt.ops.elements import indexed_dtype
from dataflow_rt.ops.parameters import matching_shape, read_sizes, with_size
from dataflow_rt.ops.registry import Namespace, gradient, operator
from dataflow_rt.ops.rules import BatchAxes, normalize_axis


def check_indices(indices: Array, size: int) -> bool:
    """Refuse indices out of range, which CuPy would wrap. Returns whether any counts from the end."""
    if indices.dtype.hasobject:
        raise Undecided("an index")
    if indices.size == 0:
        return False
    least, most = int(indices.min()), int(indices.max())
    if least < -size or most >= size:
        raise IndexError(f"index {most if most >= size else least} is out of range for size {size}")
    return least < 0


def _positions(xp: Namespace, indices: Array, size: int) -> Array:
    from_end = check_indices(indices, size)
    indices = xp.asarray(indices, np.int64)
    return indices + (indices < 0) * size if from_end else indices


def _gather_shape(x: TensorType, indices: TensorType, *, axis: int) -> Shape:
    size = x.shape[normalize_axis(axis, x.rank)]
    if indices.value is not None and not isinstance(size, Sym):
        check_indices(indices.value, size)
    return with_size(x.shape, axis, *indices.shape)


def _gather_rows(axes: BatchAxes, x: TensorType, indices: TensorType, *, axis: int) -> bool:
    return axes[0] is None or (axes[1] is None and axes[0] != normalize_axis(axis, x.rank))


@operator("Gather", shape=_gather_shape, dtype=indexed_dtype, rows=_gather_rows, symbolic=True)
def gather(xp: Namespace, x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = normalize_axis(axis, x.ndim)
    check_indices(indices, x.shape[axis])
    if indices.ndim == 0 and isinstance(indices, np.ndarray):
        return x[(slice(None),) * axis + (int(indices), ...)]
    return xp.take(x, xp.asarray(indices, np.int64), axis)


def check_element_indices(shape: Shape, indices: Shape, axis: int) -> None:
    if len(shape) != len(indices):
        raise ValueError(f"its data has rank {len(shape)}, and its indices have rank {len(indices)}")
    pairs: zip[tuple[Dim, Dim]] = zip(with_size(shape, axis), with_size(indices, axis), strict=True)
    if any(is_nonnegative(count - size - 1) for size, count in pairs):
        raise ValueError(f"indices of shape {list(indices)} reach outside data of shape {list(shape)}")


def element_offsets(xp: Namespace, shape: tuple[int, ...], indices: Array, axis: int) -> Array:
    """Where the elements that `indices` picks along `axis` lie in a contiguous tensor."""
    check_element_indices(shape, indices.shape, axis)
    axis = normalize_axis(axis, len(shape))
    base, stride, axis_stride = 0, 1, 1
    for i in reversed(range(len(shape))):
        if i == axis:
            axis_stride = stride
        else:
            base = base + (xp.arange(indices.shape[i]) * stride).reshape(-1, *[1] * (len(shape) - 1 - i))
        stride *= shape[i]
    positions = _positions(xp, indices, shape[axis])
    return positions + base if axis_stride == 1 else positions * axis_stride + base


def _gather_elements_shape(x: TensorType, indices: TensorType, *, axis: int) -> Shape:
    check_element_indices(x.shape, indices.shape, axis)
    return indices.shape


def _gather_elements_rows(axes: BatchAxes, x: TensorType, indices: TensorType, *, axis: int) -> bool:
    if axes[1] == normalize_axis(axis, x.rank):
        return axes[0] is None
    return axes[0] is not None and axes[0] == axes[1] and x.shape[axes[0]] == indices.shape[axes[0]]


@operator(
    "GatherElements",
    shape=_gather_elements_shape,
    dtype=indexed_dtype,
    rows=_gather_elements_rows,
    symbolic=True,
)
def gather_elements(xp: Namespace, x: Array, indices: Array, *, axis: int = 0) -> Array:
    return xp.take(x.ravel(), element_offsets(xp, x.shape, indices, axis))


def addressed_shape(x: Array | TensorType, indices: Array | TensorType, *, batch_dims: int = 0) -> Shape:
    """The shape of the slices that the coordinates along the last axis of `indices` pick."""
    if not 0 <= batch_dims < min(len(x.shape), len(indices.shape)):
        raise ValueError(f"its data and its indices must both have a rank above {batch_dims}")
    depth = batch_dims + index(indices.shape[-1])
    if depth > len(x.shape):
        raise ValueError(f"{indices.shape[-1]} coordinates are too many for shape {list(x.shape)}")
    batch = matching_shape(x.shape[:batch_dims], indices.shape[:batch_dims], "the batch sizes")
    return (*batch, *indices.shape[batch_dims:-1], *x.shape[depth:])


def slice_offsets(xp: Namespace, x: Array, indices: Array, batch_dims: int = 0) -> tuple[Array, Array]:
    """`x` as a list of slices, and the place in it of each one that `indices` picks."""
    depth = batch_dims + indices.shape[-1]
    batch_shape = x.shape[:batch_dims] + (1,) * (indices.ndim - 1 - batch_dims)
    offsets = xp.arange(np.prod(batch_shape, dtype=int)).reshape(batch_shape)
    for coordinate, size in enumerate(x.shape[batch_dims:depth]):
        offsets = offsets * size + _positions(xp, indices[..., coordinate], size)
    slices = x.reshape(int(np.prod(x.shape[:depth])), *x.shape[depth:])
    return slices, xp.broadcast_to(offsets, indices.shape[:-1]).ravel()


def _gather_nd_rows(axes: BatchAxes, x: TensorType, indices: TensorType, *, batch_dims: int) -> bool:
    in_data, in_indices = axes
    if in_data is None:
        return in_indices is not None and batch_dims <= in_indices < indices.rank - 1
    if in_indices is None:
        return in_data >= batch_dims + index(indices.shape[-1])
    return in_data == in_indices < batch_dims and x.shape[in_data] == indices.shape[in_data]


@operator("GatherND", shape=addressed_shape, dtype=indexed_dtype, rows=_gather_nd_rows)
def gather_nd(xp: Namespace, x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    shape = addressed_shape(x, indices, batch_dims=batch_dims)
    return xp.take(*slice_offsets(xp, x, indices, batch_dims), axis=0).reshape(shape)


def _gathered_from(g: Array | TensorType, indices: Array | TensorType, size: Any, *, axis: int) -> Shape:
    after = axis + len(indices.shape)
    matching_shape(g.shape[axis:after], indices.shape, "the gradient's sizes and the indices'")
    return (*g.shape[:axis], *read_sizes(size), *g.shape[after:])


@operator("GatherGradient", shape=_gathered_from, dtype=indexed_dtype)
def gather_gradient(xp: Namespace, g: Array, indices: Array, size: Array, *, axis: int) -> Array:
    """Sums the slices of g into the places along an axis of `size` that they were gathered from."""
    shape = _gathered_from(g, indices, size, axis=axis)
    positions = _positions(xp, indices, int(shape[axis])).ravel()
    target = xp.zeros((shape[axis], *with_size(shape, axis)), g.dtype)
    slices = xp.moveaxis(g.reshape(with_size(shape, axis, len(positions))), axis, 0)
    if xp is not np:
        xp.add.at(target, positions, slices)
    elif len(positions):  # NumPy's `add.at` goes element by element.
        order = np.argsort(positions, kind="stable")
        places, starts = np.unique(positions[order], return_index=True)
        target[places] = (
            slices[order] if len(places) == len(order) else np.add.reduceat(slices[order], starts)
        )
    return xp.moveaxis(target, 0, axis)


@gradient("Gather", inputs=1)
def _gather_gradient(op: Backward, g: Operand, x: Operand, indices: Operand, *, axis: int) -> Gradients:
    return op("GatherGradient", g, indices, op.size(x, axis), axis=normalize_axis(axis, x.type.rank))


@gradient("GatherElements", inputs=1)
def _gather_elements_gradient(
    op: Backward, g: Operand, x: Operand, indices: Operand, *, axis: int
) -> Gradients:
    return op("ScatterElements", op.filled(x, 0), indices, g, axis=axis, reduction="add")


@gradient("GatherND", inputs=1)
def _gather_nd_gradient(
    op: Backward, g: Operand, x: Operand, indices: Operand, *, batch_dims: int
) -> Gradients:
    if batch_dims:
        raise ValueError("it has one only where batch_dims is 0")
    return op("ScatterND", op.filled(x, 0), indices, g, reduction="add")
