"""Elementary functions on vectors. The polynomials are minimax fits; NaN passes through all of them."""

from __future__ import annotations

import math
from typing import Any

from dataflow_rt.backends.cpu.host import LANES
from dataflow_rt.backends.cpu.native.layout import Code
from dataflow_rt.backends.cpu.native.simd import (
    Vector,
    absolute,
    clamp,
    fma,
    if_less,
    load,
    load_some,
    low_bits_as_exponent,
    maximum,
    splat,
    sqrt,
    store,
    store_some,
)
from dataflow_rt.native.compiler import Floats, inline, routine

_LOG2_E = math.log2(math.e)
# Adding this rounds to an integer n, and leaves the biased exponent of 2**n in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH


@inline
def _exp2_of_fraction(f: Vector) -> Vector:
    """2**f for |f| <= 1/2, to 1e-7."""
    p = fma(fma(fma(f, 0.00132647272, 0.00967151281), f, 0.0555073374), f, 0.240222421)
    return fma(fma(p, f, 0.693146978), f, 1.0)


@inline
def _exp2_in_range(t: Vector) -> Vector:
    rounded = t + _ROUNDER
    return _exp2_of_fraction(t - (rounded - _ROUNDER)) * low_bits_as_exponent(rounded)


@inline
def exp_of_negative(x: Vector) -> Vector:
    """e**x for x <= 0. What would be subnormal is 0."""
    t = x * _LOG2_E
    return _exp2_in_range(if_less(t, -127.0, -127.0, t))


@inline
def exp(x: Vector) -> Vector:
    x = clamp(x, -105.0, 89.0)
    n = fma(x, _LOG2_E, _ROUNDER) - _ROUNDER
    fraction = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x)) * _LOG2_E
    # Two factors, since 2**n alone may be out of range where the result is not.
    half = fma(n, 0.5, _ROUNDER)
    rest = n - (half - _ROUNDER) + _ROUNDER
    return _exp2_of_fraction(fraction) * low_bits_as_exponent(half) * low_bits_as_exponent(rest)


@inline
def sigmoid(x: Vector) -> Vector:
    small = exp_of_negative(0.0 - absolute(x))
    return if_less(x, 0.0, small, 1.0) / (1.0 + small)


@inline
def tanh(x: Vector) -> Vector:
    size, square = absolute(x), x * x
    small = exp_of_negative(-2.0 * size)
    far = (1.0 - small) / (1.0 + small)
    series = fma(fma(fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
    return if_less(size, 0.25, x * fma(series, square, 1.0), if_less(x, 0.0, 0.0 - far, far))


@inline
def _atan(x: Vector) -> Vector:
    t = if_less(1.0, absolute(x), 1.0 / x, x)
    square = t * t
    p = fma(fma(fma(square, -0.00482252327, 0.0247340278), square, -0.0602030855), square, 0.0996847035)
    p = fma(fma(fma(p, square, -0.140413269), square, 0.19974214), square, -0.333323916)
    near = fma(p, square, 1.0) * t
    return if_less(1.0, absolute(x), if_less(x, 0.0, -math.pi / 2, math.pi / 2) - near, near)


@inline
def _softplus(x: Vector) -> Vector:
    """log(1 + u) is 2 * atanh(u / (2 + u)), whose series is short for u up to 1."""
    small = exp(0.0 - absolute(x))
    t = small / (small + 2.0)
    square = t * t
    p = fma(fma(fma(fma(square, 2 / 13, 2 / 11), square, 2 / 9), square, 2 / 7), square, 2 / 5)
    return fma(fma(fma(p, square, 2 / 3), square, 2.0), t, if_less(x, 0.0, 0.0, x))


@inline
def _mish(x: Vector) -> Vector:
    """tanh(log(1 + e)) is n / (n + 2), for n = e * (e + 2). Past 20 that is 1."""
    e = exp(if_less(20.0, x, 20.0, x))
    n = e * (e + 2.0)
    return n / (n + 2.0) * x


@inline
def _expm1_of_negative(x: Vector) -> Vector:
    series = fma(fma(fma(fma(fma(x, 1 / 720, 1 / 120), x, 1 / 24), x, 1 / 6), x, 0.5), x, 1.0) * x
    return if_less(x, -0.25, exp_of_negative(x) - 1.0, series)


@inline
def _normal_tail(z: Vector) -> Vector:
    """The chance that a standard normal variable exceeds z, for 0 <= z <= 6, to 1e-7."""
    p = fma(fma(fma(z, 4.58539976e-06, -1.93900958e-05), z, -0.000535905415), z, 0.00756701926)
    return _exp2_in_range(fma(fma(fma(fma(p, z, -0.0528212724), z, -0.459113592), z, -1.15111401), z, -1.0))


@inline
def gelu(x: Vector) -> Vector:
    size = absolute(x)
    z = if_less(size, 6.0, size, 6.0)
    rectified = fma(x, 0.5, 0.5 * size)  # NaN at minus infinity, as the operator's own formula is.
    return fma(0.0 - z, _normal_tail(z), rectified)


@inline
def erf(x: Vector) -> Vector:
    z, square = absolute(x) * math.sqrt(2), x * x
    far = fma(_normal_tail(clamp(z, 0.0, 6.0)), -2.0, 1.0)
    series = fma(
        fma(fma(fma(fma(square, -1 / 1320, 1 / 216), square, -1 / 42), square, 0.1), square, -1 / 3),
        square,
        1.0,
    )
    return if_less(square, 0.25, series * x * (2 / math.sqrt(math.pi)), if_less(x, 0.0, 0.0 - far, far))


@inline
def _binary(code: int, a: Vector, b: Vector) -> Vector:
    if code == Code.ADD:
        return a + b
    if code == Code.MUL:
        return a * b
    if code == Code.SUB:
        return a - b
    if code == Code.DIV:
        return a / b
    if code == Code.MAX:
        return maximum(a, b)
    if code == Code.MIN:
        return maximum(a * -1.0, b * -1.0) * -1.0
    if code == Code.GATE:
        return if_less(0.0, b, a, 0.0)
    return if_less(a, 0.0, a * b, a)


@inline
def _unary(code: int, x: Vector, alpha: Vector, beta: Vector) -> Vector:
    if code == Code.GELU_TANH:
        return x * sigmoid(fma(x * x, 0.044715, 1.0) * x * math.sqrt(8 / math.pi))
    if code == Code.HARD_SIGMOID:
        return clamp(fma(x, alpha, beta), 0.0, 1.0)
    if code == Code.LEAKY_RELU:
        return if_less(x, 0.0, x * alpha, x)
    if code == Code.SIGMOID:
        return sigmoid(x)
    if code == Code.TANH:
        return tanh(x)
    if code == Code.EXP:
        return exp(x)
    if code == Code.ERF:
        return erf(x)
    if code == Code.NEG:
        return x * -1.0
    if code == Code.ABS:
        return absolute(x)
    if code == Code.SQRT:
        return sqrt(x)
    if code == Code.RECIPROCAL:
        return 1.0 / x
    if code == Code.THRESHOLD:
        return if_less(alpha, x, x, 0.0)
    if code == Code.SOFTSIGN:
        return x / (absolute(x) + 1.0)
    if code == Code.ATAN:
        return _atan(x)
    if code == Code.SOFTPLUS:
        return _softplus(x)
    if code == Code.MISH:
        return _mish(x)
    if code == Code.ELU:
        return if_less(x, 0.0, _expm1_of_negative(x) * alpha, x) * beta
    return x * x * x


def reducer(takes_maximum: int) -> tuple[Any, float]:
    """The maximum or the sum of two vectors, and its neutral element."""
    if takes_maximum:
        return inline(lambda a, b: maximum(a, b)), -math.inf
    return inline(lambda a, b: a + b), 0.0


@inline
def _element(row: Floats, step: int, column: int, count: int) -> Vector:
    return load_some(row + column, count) if step else splat(row[0])


def _mapper(function: Any) -> Any:
    @inline
    def map_block(code: int, alpha: Vector, beta: Vector, block: Any) -> None:
        rows, columns, y, y_stride, x, x_stride = block
        whole = columns // LANES * LANES
        for _ in range(rows):
            for column in range(0, whole, LANES):
                store(y + column, function(code, load(x + column), alpha, beta))
            if whole < columns:
                value = function(code, load_some(x + whole, columns - whole), alpha, beta)
                store_some(y + whole, value, columns - whole)
            x += x_stride
            y += y_stride

    return map_block


# The common activations each have a loop of their own.
_map_clamp = _mapper(inline(lambda _, x, low, high: clamp(x, low, high)))
_map_gelu = _mapper(inline(lambda _, x, alpha, beta: gelu(x)))
_map_swish = _mapper(inline(lambda _, x, alpha, beta: x * sigmoid(x * alpha)))
_map_hard_swish = _mapper(inline(lambda _, x, alpha, beta: x * clamp(fma(x, 1 / 6, 0.5), 0.0, 1.0)))
_map_other = _mapper(_unary)


@routine
def apply_unary(
    code: int,
    alpha: float,
    beta: float,
    rows: int,
    columns: int,
    y: Floats,
    y_stride: int,
    x: Floats,
    x_stride: int,
) -> None:
    if x_stride == columns and y_stride == columns:
        rows, columns = 1, rows * columns
    arguments = (code, splat(alpha), splat(beta), (rows, columns, y, y_stride, x, x_stride))
    if code == Code.CLAMP:
        _map_clamp(*arguments)
    elif code == Code.GELU:
        _map_gelu(*arguments)
    elif code == Code.SWISH:
        _map_swish(*arguments)
    elif code == Code.HARD_SWISH:
        _map_hard_swish(*arguments)
    else:
        _map_other(*arguments)


@routine
def apply_binary(
    code: int,
    rows: int,
    columns: int,
    y: Floats,
    y_stride: int,
    a: Floats,
    a_stride: int,
    a_step: int,
    b: Floats,
    b_stride: int,
    b_step: int,
) -> None:
    """A step of 0 repeats an operand's first element along the row."""
    # Whole vectors of the commonest functions have loops of their own.
    is_common = a_step and b_step and (code == Code.ADD or code == Code.MUL)
    whole = columns // LANES * LANES if is_common else 0
    for _ in range(rows):
        if code == Code.ADD:
            for column in range(0, whole, LANES):
                store(y + column, load(a + column) + load(b + column))
        else:
            for column in range(0, whole, LANES):
                store(y + column, load(a + column) * load(b + column))
        for column in range(whole, columns, LANES):
            count = columns - column
            value = _binary(code, _element(a, a_step, column, count), _element(b, b_step, column, count))
            store_some(y + column, value, count)
        a += a_stride
        b += b_stride
        y += y_stride


@inline
def no_bounds() -> tuple[Vector, Vector]:
    return splat(-math.inf), splat(math.inf)


@inline
def clamp_bounds(code: int, alpha: float, beta: float) -> tuple[Vector, Vector]:
    """What an epilogue clamps to in registers. Any other activation follows through `activate`."""
    return (splat(alpha), splat(beta)) if code == Code.CLAMP else no_bounds()


@inline
def activate(code: int, alpha: float, beta: float, rows: int, columns: int, y: Floats, stride: int) -> None:
    if code != Code.CLAMP:
        apply_unary(code, alpha, beta, rows, columns, y, stride, y, stride)
