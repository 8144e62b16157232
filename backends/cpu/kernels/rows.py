"""Kernels that work along rows: normalisation, softmax and reductions."""

from __future__ import annotations

import math
from typing import Any

from dataflow_rt.backends.cpu.host import LANES
from dataflow_rt.backends.cpu.kernels.functions import exp_of_negative, reducer
from dataflow_rt.backends.cpu.native.simd import (
    Vector,
    clamp,
    first_lane,
    fma,
    if_less,
    keep_some,
    largest,
    load,
    load_some,
    splat,
    sqrt,
    store,
    store_some,
    total,
)
from dataflow_rt.native.compiler import Bytes, Floats, inline, kernel
from dataflow_rt.native.pointers import as_floats, is_given


def _summer(term: Any) -> Any:
    @inline
    def sum_terms(x: Floats, length: int, parameter: Vector) -> Vector:
        """Four sums at once, since each addition waits for the one before it."""
        a = b = c = d = splat(0.0)
        whole = length // (4 * LANES) * (4 * LANES)
        for index in range(0, whole, 4 * LANES):
            a += term(load(x + index), parameter)
            b += term(load(x + (index + LANES)), parameter)
            c += term(load(x + (index + 2 * LANES)), parameter)
            d += term(load(x + (index + 3 * LANES)), parameter)
        for index in range(whole, length, LANES):
            a += keep_some(term(load_some(x + index, length - index), parameter), length - index, 0.0)
        return total((a + b) + (c + d))

    return sum_terms


_sum = _summer(inline(lambda x, _: x))
_sum_of_squares = _summer(inline(lambda x, mean: (x - mean) * (x - mean)))


@kernel
def normalize(
    first: int,
    last: int,
    scratch: Bytes,
    x: Floats,
    x_stride: int,
    length: int,
    centres: int,
    epsilon: float,
    scale: Floats,
    bias: Floats,
    y: Floats,
    y_stride: int,
) -> None:
    """Layer normalisation, or RMS normalisation where it `centres` nothing."""
    for row in range(first, last):
        source, target = x + row * x_stride, y + row * y_stride
        mean = _sum(source, length, splat(0.0)) / length if centres else splat(0.0)
        inverse = 1.0 / sqrt(_sum_of_squares(source, length, mean) / length + epsilon)
        for index in range(0, length, LANES):
            count = length - index
            shift = load_some(bias + index, count) if is_given(bias) else splat(0.0)
            value = (load_some(source + index, count) - mean) * inverse
            store_some(target + index, fma(value, load_some(scale + index, count), shift), count)


@inline
def scale_and_mask(y: Floats, x: Floats, length: int, scale: float, mask: Floats) -> float:
    """y = scale * x + mask. Returns the largest of y."""
    peak = other = splat(-math.inf)
    whole = length // LANES * LANES
    for index in range(0, whole, LANES):
        value = fma(load(x + index), scale, load(mask + index) if is_given(mask) else splat(0.0))
        store(y + index, value)
        peak, other = other, if_less(peak, value, value, peak)
    rest = length - whole
    if rest:
        addend = load_some(mask + whole, rest) if is_given(mask) else splat(0.0)
        value = keep_some(fma(load_some(x + whole, rest), scale, addend), rest, -math.inf)
        store_some(y + whole, value, rest)
        peak = if_less(peak, value, value, peak)
    return first_lane(largest(if_less(peak, other, other, peak)))


@inline
def exponentiate(y: Floats, length: int, peak: float) -> float:
    """y = exp(y - peak). Returns the sum of y."""
    sums = splat(0.0)
    whole = length // LANES * LANES
    for index in range(0, whole, LANES):
        value = exp_of_negative(load(y + index) - peak)
        store(y + index, value)
        sums += value
    rest = length - whole
    if rest:
        value = keep_some(exp_of_negative(load_some(y + whole, rest) - peak), rest, 0.0)
        store_some(y + whole, value, rest)
        sums += value
    return first_lane(total(sums))


@inline
def scale_row(y: Floats, length: int, factor: Vector) -> None:
    for index in range(0, length, LANES):
        store_some(y + index, load_some(y + index, length - index) * factor, length - index)


@kernel
def softmax(
    first: int, last: int, scratch: Bytes, x: Floats, x_stride: int, length: int, y: Floats, y_stride: int
) -> None:
    for row in range(first, last):
        target = y + row * y_stride
        peak = scale_and_mask(target, x + row * x_stride, length, 1.0, as_floats(0))
        scale_row(target, length, 1.0 / splat(exponentiate(target, length, peak)))


def reduce(takes_maximum: int) -> Any:
    combine, neutral = reducer(takes_maximum)
    # Partial results over runs of this many keep a long sum's rounding error small.
    run = 512

    @inline
    def reduce_vectors(x: Floats, length: int, step: int, count: int) -> Vector:
        result = splat(neutral)
        for start in range(0, length, run):
            stop = min(start + run, length)
            even = odd = splat(neutral)
            for index in range(start, stop - 1, 2):
                even = combine(even, load_some(x + index * step, count))
                odd = combine(odd, load_some(x + (index + 1) * step, count))
            if (stop - start) % 2:
                even = combine(even, load_some(x + (stop - 1) * step, count))
            result = combine(result, combine(even, odd))
        return result

    @kernel
    def reduce_middle(
        first: int, last: int, scratch: Floats, x: Floats, length: int, inner: int, factor: float, y: Floats
    ) -> None:
        """[outer, length, inner] to [outer, inner]. An item is one vector of the result."""
        vectors = (inner + LANES - 1) // LANES
        for item in range(first, last):
            outer, column = item // vectors, item % vectors * LANES
            source = x + (outer * length * inner + column)
            if inner > 1:
                value = reduce_vectors(source, length, inner, inner - column)
            else:
                whole, rest = divmod(length, LANES)
                tail = keep_some(load_some(source + whole * LANES, rest), rest, neutral)
                value = combine(reduce_vectors(source, whole, LANES, LANES), tail)
                # `largest` may drop a NaN, which this sum of zeros keeps.
                value = largest(value) + total(clamp(value, 0.0, 0.0)) if takes_maximum else total(value)
            store_some(y + (outer * inner + column), value * factor, inner - column)

    return reduce_middle
