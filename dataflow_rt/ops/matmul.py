"""Matrix products."""

from __future__ import annotations

import math

import numpy as np

from dataflow_rt.ir.dims import Dim, Shape, differ
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.backward import Backward, Gradients
from dataflow_rt.ops.elements import float_dtype, integer_dtype, number_dtype, promote
from dataflow_rt.ops.registry import Namespace, gradient, operator
from dataflow_rt.ops.rules import (
    BatchAxes,
    batch_at,
    broadcast_shapes,
    require_broadcast,
    require_indices,
    require_rank,
    require_shape,
    rows_line_up,
)


def matrix_product(xp: Namespace, a: Array, b: Array) -> Array:
    """`matmul`, with a stack of matrices times one matrix done as a single product."""
    if a.ndim > 2 and b.ndim == 2:
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return xp.matmul(rows, b).reshape(*a.shape[:-1], b.shape[1])
    return xp.matmul(a, b)


def exact_float(largest_sum: int) -> np.dtype | None:
    """The narrowest float type that holds every integer up to a size, so that BLAS can sum them."""
    return np.dtype(np.float32) if largest_sum <= 2**24 else np.dtype(float) if largest_sum <= 2**53 else None


def magnitude(x: Array) -> int:
    return max(int(x.max()), -int(x.min())) if x.size else 0


def _product(xp: Namespace, a: Array, b: Array) -> Array:
    """The product, in a type at least as wide as the operands'."""
    if a.dtype.kind not in "iu":
        return matrix_product(xp, promote(a), promote(b))
    exact = exact_float(magnitude(a) * magnitude(b) * a.shape[-1])
    if exact is None:
        return matrix_product(xp, a, b)
    return matrix_product(xp, a.astype(exact), b.astype(exact)).astype(np.int64)


def _check_depth(a: Dim, b: Dim) -> None:
    if differ(a, b):
        raise ValueError(f"the first matrix has {a} columns, and the second has {b} rows")


def matmul_shape(a: TensorType, b: TensorType) -> Shape:
    if not a.shape or not b.shape:
        raise ValueError("it cannot multiply scalars")
    is_vector = len(b.shape) == 1
    _check_depth(a.shape[-1], b.shape[0 if is_vector else -2])
    return broadcast_shapes(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1] + (() if is_vector else b.shape[-1:])


def matmul_rows(axes: BatchAxes, a: TensorType, b: TensorType) -> bool:
    if axes[0] == a.rank - 1 or axes[1] == max(b.rank - 2, 0):
        return False
    positions = [x.rank - axis for axis, x in zip(axes, (a, b), strict=True) if axis is not None]
    if positions and min(positions) > 2:
        return rows_line_up(axes, (a, b), positions[0])
    return len(positions) == 1


def matmul_flops(a: TensorType, *_: TensorType | None) -> Dim:
    return 2 * a.shape[-1]


@operator("MatMul", shape=matmul_shape, dtype=number_dtype, rows=matmul_rows, flops=matmul_flops)
def matmul(xp: Namespace, a: Array, b: Array) -> Array:
    matmul_shape(a, b)
    return _product(xp, a, b).astype(a.dtype, copy=False)


def _gemm_shape(
    a: TensorType, b: TensorType, c: TensorType | None = None, *, transA: int, transB: int
) -> Shape:
    require_rank("B", b, 2)
    if not a.shape:
        raise ValueError("it cannot multiply a scalar")
    *rows, columns_of_a = a.shape[:-2] + a.shape[:-3:-1] if transA else a.shape
    rows_of_b, columns = b.shape[::-1] if transB else b.shape
    _check_depth(columns_of_a, rows_of_b)
    require_broadcast("C", c, (*rows, columns))
    return (*rows, columns)


def _summed_axis(a: TensorType, transA: int) -> int:
    return max(a.rank - (2 if transA else 1), 0)


def _gemm_rows(
    axes: BatchAxes, a: TensorType, b: TensorType, c: TensorType | None = None, *, transA: int, transB: int
) -> bool:
    if axes[0] is None or axes[0] == _summed_axis(a, transA) or axes[1] is not None:
        return False
    axis = min(axes[0], a.rank - 2)
    product = TensorType(a.dtype, _gemm_shape(a, b, c, transA=transA, transB=transB))
    return rows_line_up((axis, *axes[2:]), (product, c), a.rank - axis)


def _gemm_flops(a: TensorType, *_: TensorType | None, transA: int) -> Dim:
    return 2 * a.shape[_summed_axis(a, transA)]


@operator("Gemm", shape=_gemm_shape, dtype=number_dtype, rows=_gemm_rows, flops=_gemm_flops)
def gemm(
    xp: Namespace,
    a: Array,
    b: Array,
    c: Array = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    _gemm_shape(a, b, c, transA=transA, transB=transB)
    y = _product(xp, a.swapaxes(-1, -2) if transA and a.ndim > 1 else a, b.T if transB else b)
    if alpha != 1:
        y = y * alpha
    if c is not None and beta != 0:
        c = c.astype(y.dtype, copy=False)
        y = y + (c if beta == 1 else c * beta)
    return y.astype(a.dtype, copy=False)


def _grouped_shape(
    x: TensorType, weights: TensorType, indices: TensorType, bias: TensorType | None = None, *, transB: int
) -> Shape:
    require_rank("the input", x, 2)
    require_rank("the weights", weights, 3)
    require_rank("group_indices", indices, 2)
    depth, columns = weights.shape[:0:-1] if transB else weights.shape[1:]
    _check_depth(x.shape[1], depth)
    require_shape("group_indices", indices, (x.shape[0], indices.shape[1]))
    require_shape("the bias", bias, (weights.shape[0], columns))
    return x.shape[0], indices.shape[1], columns


def _grouped_dtype(
    x: TensorType, weights: TensorType, indices: TensorType, bias: TensorType | None = None
) -> np.dtype | None:
    integer_dtype(indices)
    return float_dtype(x, weights, bias)


@operator(
    "GroupedMatMul", shape=_grouped_shape, dtype=_grouped_dtype, rows=batch_at(0, None, 0), flops=matmul_flops
)
def grouped_matmul(
    xp: Namespace, x: Array, weights: Array, indices: Array, bias: Array = None, *, transB: int = 0
) -> Array:
    y = xp.empty(_grouped_shape(x, weights, indices, bias, transB=transB), x.dtype)
    require_indices("group_indices", indices, len(weights))
    for group in xp.unique(indices).tolist():
        rows, choices = xp.nonzero(indices == group)
        part = _product(xp, x[rows], weights[group].T if transB else weights[group])
        y[rows, choices] = part if bias is None else part + promote(bias[group])
    return y


def _swapped(op: Backward, x: Operand) -> Operand:
    rank = x.type.rank
    return op("Transpose", x, perm=(*range(rank - 2), rank - 1, rank - 2))


def _product_gradients(op: Backward, g: Operand, a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """For operands of rank 2 or more."""
    of_a = op.summed(op("MatMul", g, _swapped(op, b)), a)
    if b.type.rank == 2:  # One product over all rows, in place of a stack that is then summed.
        a, g = op("Flatten", a, axis=-1), op("Flatten", g, axis=-1)
    return of_a, op.summed(op("MatMul", _swapped(op, a), g), b)


@gradient("MatMul")
def _matmul_gradient(op: Backward, g: Operand, a: Operand, b: Operand) -> Gradients:
    left, right = a, b
    if b.type.rank == 1:
        right, g = op("Unsqueeze", b, [-1]), op("Unsqueeze", g, [-1])
    if a.type.rank == 1:
        left, g = op("Unsqueeze", a, [-2]), op("Unsqueeze", g, [-2])
    of_a, of_b = _product_gradients(op, g, left, right)
    return op.reshaped(of_a, a), op.reshaped(of_b, b)


@gradient("Gemm")
def _gemm_gradient(
    op: Backward,
    g: Operand,
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Gradients:
    require_rank("A", a.type, 2)
    left, right = _swapped(op, a) if transA else a, _swapped(op, b) if transB else b
    scaled = op("Mul", g, alpha)
    of_a, of_b = _product_gradients(op, scaled, left, right)
    if transB:  # Made as B lies, so that the update needs no transposition.
        of_b = op("MatMul", _swapped(op, scaled), left)
    return _swapped(op, of_a) if transA else of_a, of_b, c and op("Mul", op.summed(g, c), beta)
