"""Reductions over axes, and running sums and products along one."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise
from operator import index

import numpy as np

from dataflow_rt.ir.dims import Shape, Undecided
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.arithmetic import divide
from dataflow_rt.ops.backward import Backward, Gradients
from dataflow_rt.ops.elements import indexed_dtype, is_integer, number_dtype, promote
from dataflow_rt.ops.parameters import read_ints, read_scalar, unknown_shape
from dataflow_rt.ops.registry import Namespace, gradient, operator
from dataflow_rt.ops.rules import BatchAxes, across_axis, normalize_axis
from dataflow_rt.ops.working import CACHED_BLOCK, blocks

# Reduces an array of a working type over some axes, and keeps them with size 1.
Reduction = Callable[[Namespace, Array, tuple[int, ...]], Array]
# NumPy starts its inner loop afresh for each run of neighbouring elements, which outweighs a shorter run.
_SHORT_RUN = 32


def _reduced_axes(rank: int, axes: Array | TensorType | None, noop_with_empty_axes: int) -> tuple[int, ...]:
    if axes is None or axes.size == 0:
        return () if noop_with_empty_axes else tuple(range(rank))
    return tuple(sorted({normalize_axis(axis, rank) for axis in read_ints(axes)}))


def _reduced_shape(
    x: Array | TensorType, axes: Array | TensorType | None = None, *, keepdims: int, noop_with_empty_axes: int
) -> Shape:
    if axes is None and not keepdims and not noop_with_empty_axes:
        return ()
    rank = len(x.shape)
    try:
        reduced = _reduced_axes(rank, axes, noop_with_empty_axes)
    except Undecided:
        if not keepdims:
            raise
        return unknown_shape(rank)
    return tuple(1 if i in reduced else n for i, n in enumerate(x.shape) if keepdims or i not in reduced)


def _reduction_rows(
    batch_axes: BatchAxes, x: TensorType, axes: TensorType | None = None, *, noop_with_empty_axes: int
) -> bool:
    return batch_axes[0] not in (None, *_reduced_axes(x.rank, axes, noop_with_empty_axes))


def _reduction(name: str, symbolic: bool = False) -> Callable[[Reduction], Reduction]:
    def define(function: Reduction) -> Reduction:
        @operator(name, shape=_reduced_shape, dtype=indexed_dtype, rows=_reduction_rows, symbolic=symbolic)
        def compute(
            xp: Namespace, x: Array, axes: Array = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
        ) -> Array:
            result = function(xp, promote(x), _reduced_axes(x.ndim, axes, noop_with_empty_axes))
            shape = _reduced_shape(x, axes, keepdims=keepdims, noop_with_empty_axes=noop_with_empty_axes)
            return xp.asarray(result).astype(x.dtype, copy=False).reshape(shape)

        return function

    return define


def _fold(xp: Namespace, name: str, x: Array, axes: tuple[int, ...]) -> Array:
    function = getattr(xp, name)
    if xp is not np or x.size < CACHED_BLOCK or axes != (x.ndim - 1,) or x.shape[-1] >= _SHORT_RUN:
        return function(x, axes, keepdims=True)
    rows = x.reshape(-1, x.shape[-1])
    parts = [function(rows[block].T.copy(), 0) for block in blocks(xp, *rows.shape)]
    return np.concatenate(parts).reshape(*x.shape[:-1], 1)


@_reduction("ReduceSum", symbolic=True)
def _sum(xp: Namespace, x: Array, axes: tuple[int, ...]) -> Array:
    return _fold(xp, "sum", x, axes)


@_reduction("ReduceProd", symbolic=True)
def _product(xp: Namespace, x: Array, axes: tuple[int, ...]) -> Array:
    return _fold(xp, "prod", x, axes)


@_reduction("ReduceMean")
def _mean(xp: Namespace, x: Array, axes: tuple[int, ...]) -> Array:
    total, count = _sum(xp, x, axes), math.prod(x.shape[axis] for axis in axes)
    return divide(xp, total, xp.asarray(max(count, 1), total.dtype)) if is_integer(x.dtype) else total / count


def _limits(dtype: np.dtype) -> tuple[float, float]:
    if is_integer(dtype):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _of_nothing(xp: Namespace, x: Array, axes: tuple[int, ...], value: float) -> Array:
    return xp.full([1 if axis in axes else size for axis, size in enumerate(x.shape)], value, x.dtype)


@_reduction("ReduceMax")
def _max(xp: Namespace, x: Array, axes: tuple[int, ...]) -> Array:
    return _fold(xp, "max", x, axes) if x.size else _of_nothing(xp, x, axes, _limits(x.dtype)[0])


@_reduction("ReduceMin")
def _min(xp: Namespace, x: Array, axes: tuple[int, ...]) -> Array:
    return _fold(xp, "min", x, axes) if x.size else _of_nothing(xp, x, axes, _limits(x.dtype)[1])


@_reduction("ReduceL1")
def _l1(xp: Namespace, x: Array, axes: tuple[int, ...]) -> Array:
    return _sum(xp, xp.abs(x), axes)


@_reduction("ReduceSumSquare")
def _sum_of_squares(xp: Namespace, x: Array, axes: tuple[int, ...]) -> Array:
    return _sum(xp, x * x, axes)


@_reduction("ReduceL2")
def _l2(xp: Namespace, x: Array, axes: tuple[int, ...]) -> Array:
    return xp.sqrt(_sum_of_squares(xp, x.astype(np.float64) if is_integer(x.dtype) else x, axes))


@_reduction("ReduceLogSum")
def _log_sum(xp: Namespace, x: Array, axes: tuple[int, ...]) -> Array:
    return xp.log(_sum(xp, x, axes))


@_reduction("ReduceLogSumExp")
def _log_sum_exp(xp: Namespace, x: Array, axes: tuple[int, ...]) -> Array:
    x = x.astype(np.float64) if is_integer(x.dtype) else x
    peak = _max(xp, x, axes)
    peak = xp.where(xp.isfinite(peak), peak, 0)
    return _log_sum(xp, xp.exp(x - peak), axes) + peak


def _running_axis(x: Array | TensorType, axis: Array | TensorType) -> int:
    return normalize_axis(index(read_scalar(axis, "axis")), len(x.shape))


def _running_shape(x: TensorType, axis: TensorType) -> Shape:
    if axis.value is not None:
        _running_axis(x, axis)
    return x.shape


def _running_dtype(x: TensorType, axis: TensorType) -> np.dtype | None:
    number_dtype(x)
    return indexed_dtype(x, axis)


def _running_rows(axes: BatchAxes, x: TensorType, axis: TensorType) -> bool:
    return across_axis(axes, x, axis=_running_axis(x, axis))


def _accumulate(xp: Namespace, x: Array, axis: int, step: np.ufunc) -> Array:
    if xp is not np or math.prod(x.shape[axis + 1 :]) < _SHORT_RUN or x.size <= 512 * x.shape[axis]:
        return (xp.cumsum if step is np.add else xp.cumprod)(x, axis, x.dtype)
    # NumPy would walk down one column at a time, and miss the cache at every element.
    result = x.copy()
    for previous, current in pairwise(np.moveaxis(result, axis, 0)):
        step(previous, current, out=current)
    return result


def _running(name: str, step: np.ufunc) -> None:
    @operator(name, shape=_running_shape, dtype=_running_dtype, rows=_running_rows)
    def compute(xp: Namespace, x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
        along = _running_axis(x, axis)
        source = promote(xp.flip(x, along) if reverse else x)
        if exclusive and x.size:
            source = xp.roll(source, 1, along)
            source[(slice(None),) * along + (0,)] = step.identity
        result = _accumulate(xp, source, along, step).astype(x.dtype, copy=False)
        return xp.flip(result, along) if reverse else result


_running("CumSum", np.add)
_running("CumProd", np.multiply)


@gradient("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2", inputs=1)
@gradient("ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp", inputs=1)
def _reduction_gradient(
    op: Backward,
    g: Operand,
    x: Operand,
    axes: Operand | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int,
) -> Gradients:
    reduced = np.array(_reduced_axes(x.type.rank, axes and axes.type, noop_with_empty_axes), np.int64)
    g, y = (each if keepdims else op("Unsqueeze", each, reduced) for each in (g, op.y))
    return spread_gradient(op, op.forward.type, g, x, y, reduced)


def spread_gradient(op: Backward, kind: str, g: Operand, x: Operand, y: Operand, axes: np.ndarray) -> Operand:
    """The gradient of a reduction whose result y, like g, has kept its axes."""
    match kind:
        case "ReduceMean":
            count = op("ReduceProd", op("Gather", op.sizes(x), axes), keepdims=0)
            g = op("Div", g, op("CastLike", count, g))
        case "ReduceMax" | "ReduceMin":  # Elements that tie share the gradient.
            hits = op("CastLike", op("Equal", x, y), g)
            g = op("Mul", hits, op("Div", g, op("ReduceSum", hits, axes, noop_with_empty_axes=1)))
        case "ReduceL1":
            g = op("Mul", op("Sign", x), g)
        case "ReduceL2":
            g = op("Mul", x, op("Gate", op("Div", g, y), y))
        case "ReduceSumSquare":
            g = op("Mul", x, op("Mul", g, 2))
        case "ReduceLogSum":
            g = op("Div", g, op("Exp", y))
        case "ReduceLogSumExp":
            g = op("Mul", op("Exp", op("Sub", x, y)), g)
    return op("Expand", g, op.sizes(x))


@gradient("CumSum", inputs=1)
def _running_sum_gradient(
    op: Backward, g: Operand, x: Operand, axis: Operand, *, exclusive: int, reverse: int
) -> Gradients:
    return op("CumSum", g, axis, exclusive=exclusive, reverse=1 - reverse)
