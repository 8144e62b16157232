"""Softmax and its relatives."""

from __future__ import annotations

from collections.abc import Callable

from dataflow_rt.ir.graph import Operand
from dataflow_rt.ir.types import Array
from dataflow_rt.ops.backward import Backward, Gradients
from dataflow_rt.ops.elements import float_dtype, promote
from dataflow_rt.ops.registry import Namespace, gradient, operator
from dataflow_rt.ops.rules import across_axis, normalize_axis, same_shape_along
from dataflow_rt.ops.working import around_axis, map_blocks


def _along(xp: Namespace, function: Callable[[Array], Array], x: Array, axis: int) -> Array:
    """Apply a function that works along axis 1 of three."""
    lines = around_axis(x, normalize_axis(axis, x.ndim))
    return map_blocks(xp, lambda block: function(promote(block)), x.dtype, lines).reshape(x.shape)


@operator("Softmax", shape=same_shape_along, dtype=float_dtype, rows=across_axis, flops=lambda x: 16)
def softmax(xp: Namespace, x: Array, *, axis: int = -1) -> Array:
    def normalized(block: Array) -> Array:
        y = block - block.max(axis=1, keepdims=True)
        xp.exp(y, out=y)
        y *= 1 / y.sum(axis=1, keepdims=True)
        return y

    return _along(xp, normalized, x, axis)


@operator("LogSoftmax", shape=same_shape_along, dtype=float_dtype, rows=across_axis, flops=lambda x: 16)
def log_softmax(xp: Namespace, x: Array, *, axis: int = -1) -> Array:
    def normalized(block: Array) -> Array:
        peaks = (xp.arange(len(block))[:, None], block.argmax(axis=1), xp.arange(block.shape[2]))
        y = block - block[peaks][:, None]
        # The peak's own 1 is left to log1p, or it would swallow the others when they are tiny.
        others = xp.exp(y)
        others[peaks] = 0
        y -= xp.log1p(others.sum(axis=1, keepdims=True))
        return y

    return _along(xp, normalized, x, axis)


@operator("Hardmax", shape=same_shape_along, dtype=float_dtype, rows=across_axis)
def hardmax(xp: Namespace, x: Array, *, axis: int = -1) -> Array:
    def first_maximum(block: Array) -> Array:
        return block.argmax(axis=1)[:, None] == xp.arange(block.shape[1])[:, None]

    return _along(xp, first_maximum, x, axis)


@gradient("Softmax")
def _softmax_gradient(op: Backward, g: Operand, x: Operand, *, axis: int) -> Gradients:
    return op("Mul", op("Sub", g, op("ReduceSum", op("Mul", g, op.y), [axis])), op.y)


@gradient("LogSoftmax")
def _log_softmax_gradient(op: Backward, g: Operand, x: Operand, *, axis: int) -> Gradients:
    return op("Sub", g, op("Mul", op("Exp", op.y), op("ReduceSum", g, [axis])))
