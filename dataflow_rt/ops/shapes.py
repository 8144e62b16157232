"""Operators that read a shape, or give the same elements another one."""

from __future__ import annotations

from operator import index

import numpy as np

from dataflow_rt.ir.dims import Dim, Shape, Sym, Undecided, differ, exact_quotient, names_in, product, symbol
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.backward import Backward, Gradients
from dataflow_rt.ops.elements import indexed_dtype
from dataflow_rt.ops.parameters import distinct_axes, read_ints, read_sizes, unknown_shape
from dataflow_rt.ops.registry import Namespace, gradient, operator
from dataflow_rt.ops.rules import BatchAxes, any_axis, broadcast_shapes, same_shape


def _int64(x: TensorType) -> np.dtype:
    return np.dtype(np.int64)


def _shape_contents(x: TensorType, *, start: int, end: int | None) -> Shape:
    return x.shape[start:end]


def _shape_shape(x: TensorType, *, start: int, end: int | None) -> Shape:
    return unknown_shape(1) if x.known_shape is None else (len(x.shape[start:end]),)


@operator("Shape", shape=_shape_shape, dtype=_int64, symbolic=_shape_contents)
def shape_of(xp: Namespace, x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return xp.asarray(x.shape[start:end], np.int64)


@operator("Size", shape=lambda x: (), dtype=_int64, symbolic=lambda x: x.size)
def size_of(xp: Namespace, x: Array) -> Array:
    return xp.asarray(x.size, np.int64)


@operator("Identity", shape=same_shape, rows=any_axis, symbolic=True, view=True)
def identity(xp: Namespace, x: Array) -> Array:
    return x


def _reshaped(x: Array | TensorType, shape: Array | TensorType, *, allowzero: int) -> Shape:
    sizes = read_sizes(shape)
    if sizes.count(-1) > 1 or any(not isinstance(size, Sym) and size < -1 for size in sizes):
        raise ValueError(f"{sizes} is not a shape: only one size may be negative, and that is -1")
    if isinstance(x, TensorType) and x.known_shape is None:
        open_sizes = (-1,) if allowzero else (-1, 0)
        return tuple(unknown_shape(1)[0] if size in open_sizes else size for size in sizes)
    if not allowzero:
        if 0 in sizes[len(x.shape) :]:
            raise ValueError(f"{sizes} copies a size that shape {list(x.shape)} does not have")
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    result = sizes
    if -1 in sizes:
        missing = _missing_size(x.shape, [size for size in sizes if size != -1])
        result = [missing if size == -1 else size for size in sizes]
    if differ(product(result), product(x.shape)) or -1 in result:
        raise ValueError(f"shape {list(x.shape)} cannot be reshaped to {sizes}")
    return tuple(result)


def _missing_size(shape: Shape, given: list[Dim]) -> Dim:
    """Equal sizes cancel first, which also carries an empty batch through a reshape to [batch, -1]."""
    remaining, divisors = list(shape), []
    for size in given:
        if size in remaining:
            remaining.remove(size)
        else:
            divisors.append(size)
    return -1 if 0 in divisors else product(remaining) // product(divisors)


def _keeps_rows(axis: int | None, before: Shape, after: Shape, batch: Sym | None) -> bool:
    """Whether each row is the same stretch of elements in both shapes.

    Without `batch`, that must hold for every name that could be the batch.
    """
    if axis is None:
        return False
    for name in [batch] if batch is not None else map(symbol, names_in([before[axis]])):
        carriers = [i for i, size in enumerate(after) if size != 0 and exact_quotient(size, name) is not None]
        if len(carriers) != 1 or product(after[: carriers[0]]) != product(before[:axis]):
            return False
    return True


def _reshape_rows(
    axes: BatchAxes, x: TensorType, shape: TensorType, *, allowzero: int, batch: Sym | None = None
) -> bool:
    return axes[1] is None and _keeps_rows(axes[0], x.shape, _reshaped(x, shape, allowzero=allowzero), batch)


@operator(
    "Reshape",
    shape=_reshaped,
    dtype=indexed_dtype,
    rows=_reshape_rows,
    shape_inputs=(1,),
    symbolic=True,
    view=True,
)
def reshape(xp: Namespace, x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    return x.reshape(_reshaped(x, shape, allowzero=allowzero))


def _flattened(x: Array | TensorType, *, axis: int) -> Shape:
    if abs(axis) > len(x.shape):
        raise ValueError(f"axis {axis} is out of range for rank {len(x.shape)}")
    return product(x.shape[:axis]), product(x.shape[axis:])


def _flatten_rows(axes: BatchAxes, x: TensorType, *, axis: int, batch: Sym | None = None) -> bool:
    return _keeps_rows(axes[0], x.shape, _flattened(x, axis=axis), batch)


@operator("Flatten", shape=_flattened, rows=_flatten_rows, symbolic=True, view=True)
def flatten(xp: Namespace, x: Array, *, axis: int = 1) -> Array:
    return x.reshape(_flattened(x, axis=axis))


def _has_unknown_contents(tensor: Array | TensorType) -> bool:
    return isinstance(tensor, TensorType) and tensor.value is None and tensor.size != 0


def _squeezed(x: Array | TensorType, axes: Array | TensorType | None = None) -> Shape:
    if axes is None or axes.size == 0:
        if any(size != 1 and not differ(size, 1) for size in x.shape):
            raise Undecided("which sizes are 1")
        return tuple(size for size in x.shape if size != 1)
    if _has_unknown_contents(axes):
        return unknown_shape(len(x.shape) - index(axes.size))
    removed = distinct_axes(read_ints(axes), len(x.shape))
    if any(differ(x.shape[axis], 1) for axis in removed):
        raise ValueError(f"axes {list(removed)} of shape {list(x.shape)} must have size 1")
    return tuple(size for axis, size in enumerate(x.shape) if axis not in removed)


@operator("Squeeze", shape=_squeezed, dtype=indexed_dtype, rows=any_axis, symbolic=True, view=True)
def squeeze(xp: Namespace, x: Array, axes: Array = None) -> Array:
    return x.reshape(_squeezed(x, axes))


def _unsqueezed(x: Array | TensorType, axes: Array | TensorType) -> Shape:
    rank = len(x.shape) + len(read_sizes(axes))
    if _has_unknown_contents(axes):
        return unknown_shape(rank)
    added = distinct_axes(read_ints(axes), rank) if axes.size else ()
    sizes = iter(x.shape)
    return tuple(1 if axis in added else next(sizes) for axis in range(rank))


@operator("Unsqueeze", shape=_unsqueezed, dtype=indexed_dtype, rows=any_axis, symbolic=True, view=True)
def unsqueeze(xp: Namespace, x: Array, axes: Array) -> Array:
    return x.reshape(_unsqueezed(x, axes))


def _transposed(x: TensorType, *, perm: tuple[int, ...] | None) -> Shape:
    if perm is None:
        return x.shape[::-1]
    if len(perm) != x.rank:
        raise ValueError(f"perm {list(perm)} must list all {x.rank} axes")
    return tuple(x.shape[axis] for axis in distinct_axes(perm, x.rank))


@operator("Transpose", shape=_transposed, rows=any_axis, symbolic=True, view=True)
def transpose(xp: Namespace, x: Array, *, perm: tuple[int, ...] | None = None) -> Array:
    return xp.transpose(x, perm)


def _expanded(x: Array | TensorType, shape: Array | TensorType) -> Shape:
    return broadcast_shapes(x.shape, tuple(read_sizes(shape)))


@operator(
    "Expand", shape=_expanded, dtype=indexed_dtype, rows=any_axis, shape_inputs=(1,), symbolic=True, view=True
)
def expand(xp: Namespace, x: Array, shape: Array) -> Array:
    return xp.broadcast_to(x, _expanded(x, shape))


@gradient("Identity")
def _identity_gradient(op: Backward, g: Operand, x: Operand) -> Gradients:
    return g


@gradient("Reshape", "Flatten", "Squeeze", "Unsqueeze", inputs=1)
def _reshape_gradient(op: Backward, g: Operand, x: Operand, *_: Operand) -> Gradients:
    return op.reshaped(g, x)


@gradient("Transpose")
def _transpose_gradient(op: Backward, g: Operand, x: Operand, *, perm: tuple[int, ...] | None) -> Gradients:
    return op("Transpose", g, perm=perm and np.argsort(distinct_axes(perm, len(perm))).tolist())


@gradient("Expand", inputs=1)
def _expand_gradient(op: Backward, g: Operand, x: Operand, shape: Operand) -> Gradients:
    return op.summed(g, x)
