"""Comparisons, boolean and bitwise operators, and selection."""

from __future__ import annotations

from collections.abc import Callable
from operator import ge, gt, le, lt

import numpy as np

from dataflow_rt.ir.dims import Dim, Undecided, differ
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.backward import Backward, Gradients
from dataflow_rt.ops.elements import bool_dtype, integer_dtype, promote
from dataflow_rt.ops.pointwise import elementwise, on_dims
from dataflow_rt.ops.registry import Namespace, Rule, gradient
from dataflow_rt.ops.rules import common_dtype, require_choice


def _predicate_dtype(*inputs: TensorType) -> np.dtype:
    common_dtype(*inputs)
    return np.dtype(bool)


def _equal_dims(a: Dim, b: Dim) -> bool:
    if a != b and not differ(a, b):
        raise Undecided(f"{a} == {b}")
    return a == b


def _binary(name: str, numpy_name: str, dtype: Rule, dims: Callable[[Dim, Dim], bool] | None = None) -> None:
    @elementwise(name, dtype, symbolic=on_dims(dims) if dims else False)
    def compute(xp: Namespace, a: Array, b: Array) -> Array:
        return getattr(xp, numpy_name)(a, b)


_binary("Equal", "equal", _predicate_dtype, _equal_dims)
_binary("Less", "less", _predicate_dtype, lt)
_binary("LessOrEqual", "less_equal", _predicate_dtype, le)
_binary("Greater", "greater", _predicate_dtype, gt)
_binary("GreaterOrEqual", "greater_equal", _predicate_dtype, ge)
_binary("And", "logical_and", bool_dtype)
_binary("Or", "logical_or", bool_dtype)
_binary("Xor", "logical_xor", bool_dtype)
_binary("BitwiseAnd", "bitwise_and", integer_dtype)
_binary("BitwiseOr", "bitwise_or", integer_dtype)
_binary("BitwiseXor", "bitwise_xor", integer_dtype)


@elementwise("Not", bool_dtype)
def logical_not(xp: Namespace, x: Array) -> Array:
    return xp.logical_not(x)


@elementwise("BitwiseNot", integer_dtype)
def bitwise_not(xp: Namespace, x: Array) -> Array:
    return xp.invert(x)


def _shift_dtype(x: TensorType, count: TensorType, *, direction: str) -> np.dtype | None:
    require_choice("direction", direction, "LEFT", "RIGHT")
    return integer_dtype(x, count)


@elementwise("BitShift", _shift_dtype)
def bit_shift(xp: Namespace, x: Array, count: Array, *, direction: str) -> Array:
    """A count outside the type's width leaves only the sign's extension."""
    last_bit = 8 * x.itemsize - 1
    inside = (count >= 0) & (count <= last_bit)
    count = xp.where(inside, count, last_bit)
    if direction == "LEFT":
        return xp.left_shift(x, count) * inside
    return xp.right_shift(x, count) * (inside | (x.dtype.kind == "i"))


@elementwise("IsNaN", _predicate_dtype)
def is_nan(xp: Namespace, x: Array) -> Array:
    return xp.isnan(x)


@elementwise("IsInf", _predicate_dtype)
def is_inf(xp: Namespace, x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    if detect_negative and detect_positive:
        return xp.isinf(x)
    if detect_negative or detect_positive:
        return promote(x) == (np.inf if detect_positive else -np.inf)
    return xp.zeros(x.shape, bool)


def _where_dtype(condition: TensorType, a: TensorType, b: TensorType) -> np.dtype | None:
    bool_dtype(condition)
    return common_dtype(a, b)


@elementwise("Where", _where_dtype, symbolic=True)
def where(xp: Namespace, condition: Array, a: Array, b: Array) -> Array:
    return xp.where(condition, a, b)


@gradient("Where")
def _where_gradient(op: Backward, g: Operand, condition: Operand, a: Operand, b: Operand) -> Gradients:
    zero = np.zeros((), g.type.dtype)
    return None, op.summed(op("Where", condition, g, zero), a), op.summed(op("Where", condition, zero, g), b)
