"""Arithmetic on broadcast operands."""

from __future__ import annotations

from functools import reduce

import numpy as np

from dataflow_rt.ir.dims import Dim, dim_max, dim_min, exact_quotient, is_nonnegative
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.backward import Backward, Gradients
from dataflow_rt.ops.elements import float_dtype, is_integer, number_dtype, promoting
from dataflow_rt.ops.pointwise import elementwise, on_dims
from dataflow_rt.ops.registry import Namespace, gradient


@elementwise("Add", number_dtype, symbolic=True)
def add(xp: Namespace, a: Array, b: Array) -> Array:
    return xp.add(a, b)


@elementwise("Sub", number_dtype, symbolic=True)
def subtract(xp: Namespace, a: Array, b: Array) -> Array:
    return xp.subtract(a, b)


@elementwise("Mul", number_dtype, symbolic=True)
def multiply(xp: Namespace, a: Array, b: Array) -> Array:
    return xp.multiply(a, b)


@elementwise("Neg", number_dtype, symbolic=True)
def negative(xp: Namespace, x: Array) -> Array:
    return xp.negative(x)


def _truncated_quotient(a: Dim, b: Dim) -> Dim:
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if b < 0:
        a, b = -a, -b
    # Exporters divide `size - 1` by a stride, which is never negative enough to count.
    return dim_max(a, 0) // b - (0 if is_nonnegative(a + b - 1) else dim_max(-a, 0) // b)


def _check_divisor(a: Array, b: Array) -> None:
    if a.size and not b.all():
        raise ZeroDivisionError("an integer is divided by zero")


@elementwise("Div", number_dtype, symbolic=on_dims(_truncated_quotient))
def divide(xp: Namespace, a: Array, b: Array) -> Array:
    if not is_integer(a.dtype):
        return xp.divide(a, b)
    _check_divisor(a, b)
    if a.size == 0 or b.size == 0 or (a.min() >= 0 and b.min() > 0):
        return xp.floor_divide(a, b)
    return xp.floor_divide(a - xp.fmod(a, b), b)


def _remainder_contents(a: TensorType, b: TensorType, *, fmod: int) -> Array:
    def remainder(x: Dim, y: Dim) -> Dim:
        return x - _truncated_quotient(x, y) * y if fmod else x % y

    return on_dims(remainder)(a, b)


@elementwise("Mod", number_dtype, symbolic=_remainder_contents)
@promoting
def modulo(xp: Namespace, a: Array, b: Array, *, fmod: int = 0) -> Array:
    if is_integer(a.dtype):
        _check_divisor(a, b)
    elif not fmod and xp is not np:  # CuPy's remainder loses infinite divisors and the sign of zero.
        rest = xp.fmod(a, b)
        return xp.where(rest == 0, xp.copysign(rest, b), xp.where((rest < 0) != (b < 0), rest + b, rest))
    return xp.fmod(a, b) if fmod else xp.remainder(a, b)


def _power_dtype(x: TensorType, exponent: TensorType) -> np.dtype | None:
    number_dtype(exponent)
    return number_dtype(x)


@elementwise("Pow", _power_dtype)
@promoting
def power(xp: Namespace, x: Array, exponent: Array) -> Array:
    # Squares and cubes are most of the powers in models, and the general routine is far slower.
    if xp is np and exponent.size == 1 and exponent.ndim <= x.ndim and exponent.item() in (2, 3):
        return x * x if exponent.item() == 2 else x * x * x
    if not is_integer(x.dtype):
        return xp.power(x, exponent.astype(x.dtype, copy=False))
    if not is_integer(exponent.dtype):
        return xp.power(x.astype(np.float64), exponent)
    # A negative power truncates to 0, unless the base is 1 or -1.
    negative = exponent < 0
    result = xp.power(x, xp.where(negative, exponent & 1, exponent).astype(x.dtype))
    return result * ~(negative & (xp.abs(x) != 1))


@elementwise("Min", number_dtype, symbolic=on_dims(dim_min))
def minimum(xp: Namespace, first: Array, *rest: Array) -> Array:
    return reduce(xp.minimum, rest, first)


@elementwise("Max", number_dtype, symbolic=on_dims(dim_max))
def maximum(xp: Namespace, first: Array, *rest: Array) -> Array:
    return reduce(xp.maximum, rest, first)


@elementwise("Sum", number_dtype)
@promoting
def total(xp: Namespace, first: Array, *rest: Array) -> Array:
    return reduce(xp.add, rest, first)


@elementwise("Mean", float_dtype)
@promoting
def mean(xp: Namespace, first: Array, *rest: Array) -> Array:
    return reduce(xp.add, rest, first) / (1 + len(rest))


def _absolute_contents(x: TensorType) -> Array:
    return on_dims(lambda dim, _: dim_max(dim, -dim))(x, x)


@elementwise("Abs", number_dtype, symbolic=_absolute_contents)
def absolute(xp: Namespace, x: Array) -> Array:
    return xp.abs(x)


@elementwise("Sign", number_dtype)
def sign(xp: Namespace, x: Array) -> Array:
    return xp.sign(x)


@gradient("Add", "Sum", "Mean")
def _sum_gradient(op: Backward, g: Operand, *terms: Operand) -> Gradients:
    g = op("Div", g, len(terms)) if op.forward.type == "Mean" else g
    return [op.summed(g, term) for term in terms]


@gradient("Sub")
def _difference_gradient(op: Backward, g: Operand, a: Operand, b: Operand) -> Gradients:
    return op.summed(g, a), op("Neg", op.summed(g, b))


@gradient("Mul")
def _product_gradient(op: Backward, g: Operand, a: Operand, b: Operand) -> Gradients:
    return op.summed(op("Mul", g, b), a), op.summed(op("Mul", g, a), b)


@gradient("Div")
def _quotient_gradient(op: Backward, g: Operand, a: Operand, b: Operand) -> Gradients:
    scaled = op("Div", g, b)
    return op.summed(scaled, a), op("Neg", op.summed(op("Mul", scaled, op.y), b))


@gradient("Neg")
def _negative_gradient(op: Backward, g: Operand, x: Operand) -> Gradients:
    return op("Neg", g)


@gradient("Pow")
def _power_gradient(op: Backward, g: Operand, x: Operand, exponent: Operand) -> Gradients:
    p = op("CastLike", exponent, x)
    is_square = p.type.value is not None and (p.type.value == 2).all()
    # At an exponent of 0 the lower power may be infinite, where the slope is 0.
    lower = x if is_square else op("Pow", x, op("Sub", p, op("Abs", op("Sign", p))))
    of_exponent = op("Gate", op("Mul", op("Mul", g, op.y), op("Log", x)), x)
    return op.summed(op("Mul", op("Mul", g, lower), p), x), op(
        "CastLike", op.summed(of_exponent, p), exponent
    )


@gradient("Min", "Max")
def _extreme_gradient(op: Backward, g: Operand, *candidates: Operand) -> Gradients:
    """Candidates that tie share the gradient."""
    ties = op("Sum", *(op("CastLike", op("Equal", x, op.y), g) for x in candidates))
    return [op.summed(op.where_equal(op("Div", g, ties), x, op.y), x) for x in candidates]


@gradient("Abs")
def _absolute_gradient(op: Backward, g: Operand, x: Operand) -> Gradients:
    return op("Mul", g, op("Sign", x))


@gradient("Sign")
def _sign_gradient(op: Backward, g: Operand, x: Operand) -> Gradients:
    return None
