"""Kernels along the middle axis of [outer, length, inner]: moments, running sums, resampling, log-softmax."""

from __future__ import annotations

import math
from typing import Any

from dataflow_rt.backends.cpu.host import LANES
from dataflow_rt.backends.cpu.kernels.functions import exp_of_negative
from dataflow_rt.backends.cpu.native.elements import DTYPES
from dataflow_rt.backends.cpu.native.numbers import pointer_to
from dataflow_rt.backends.cpu.native.simd import (
    Vector,
    first_lane,
    fma,
    if_less,
    keep_some,
    largest,
    load_some,
    splat,
    store_some,
    total,
)
from dataflow_rt.native.compiler import Bytes, Floats, Ints, inline, kernel
from dataflow_rt.native.pointers import copy_bytes, is_given

# Partial sums over runs of this many keep a long sum's rounding error small.
_RUN = 64


@inline
def _band(item: int, inner: int, band: int) -> tuple[int, int, int]:
    """The outer index of an item, and the first and the number of its inner ones."""
    outer, index = divmod(item, (inner + band - 1) // band)
    return outer, index * band, min(band, inner - index * band)


@inline
def _term(x: Vector, centre: Vector, squared: bool) -> Vector:
    return (x - centre) * (x - centre) if squared else x


@inline
def _mean_of_row(x: Floats, length: int, centre: Vector, squared: bool) -> Vector:
    result = splat(0.0)
    for start in range(0, length, _RUN * LANES):
        part = splat(0.0)
        for at in range(start, min(start + _RUN * LANES, length), LANES):
            part += keep_some(_term(load_some(x + at, length - at), centre, squared), length - at, 0.0)
        result += part
    return total(result) / length


@inline
def _means_of_columns(
    y: Floats, x: Floats, length: int, stride: int, columns: int, centres: Floats, squared: bool
) -> None:
    for start in range(0, length, _RUN):
        for column in range(0, columns, LANES):
            count = columns - column
            centre, part = load_some(centres + column, count), splat(0.0)
            for row in range(start, min(start + _RUN, length)):
                part += _term(load_some(x + (row * stride + column), count), centre, squared)
            earlier = load_some(y + column, count) if start else splat(0.0)
            store_some(y + column, (earlier + part) / (length if start + _RUN >= length else 1), count)


@kernel
def moments(
    first: int,
    last: int,
    scratch: Bytes,
    x: Floats,
    length: int,
    inner: int,
    band: int,
    mean: Floats,
    variance: Floats,
) -> None:
    for item in range(first, last):
        outer, column, columns = _band(item, inner, band)
        source, at = x + (outer * length * inner + column), outer * inner + column
        if inner == 1:
            centre = _mean_of_row(source, length, splat(0.0), False)
            mean[at], variance[at] = (
                first_lane(centre),
                first_lane(_mean_of_row(source, length, centre, True)),
            )
        else:
            _means_of_columns(mean + at, source, length, inner, columns, mean + at, False)
            _means_of_columns(variance + at, source, length, inner, columns, mean + at, True)


def running_sum(dtype: int) -> Any:
    as_numbers = pointer_to(DTYPES[dtype].name)

    @kernel
    def sum_bands(
        first: int, last: int, scratch: Bytes, x: Bytes, length: int, inner: int, band: int, y: Bytes
    ) -> None:
        for item in range(first, last):
            outer, column, columns = _band(item, inner, band)
            start = outer * length * inner + column
            source, target = as_numbers(x) + start, as_numbers(y) + start
            for at in range(columns):
                target[at] = source[at]
            if inner == 1:
                so_far = source[0]
                for at in range(1, length):
                    so_far += source[at]
                    target[at] = so_far
                continue
            for _ in range(1, length):
                source, above, target = source + inner, target, target + inner
                for at in range(columns):
                    target[at] = above[at] + source[at]

    return sum_bands


@kernel
def resample(
    first: int,
    last: int,
    scratch: Bytes,
    x: Floats,
    length: int,
    inner: int,
    count: int,
    band: int,
    taps: int,
    indices: Ints,
    weights: Floats,
    y: Floats,
) -> None:
    """To [outer, count, inner]. The tables are [taps, count], and the nearest element has no weights."""
    for item in range(first, last):
        outer, start, lines = _band(item, count, band)
        source, target = x + outer * length * inner, y + (outer * count + start) * inner
        picks, shares = indices + start, weights + start
        if not is_given(weights):
            if inner == 1:
                for line in range(lines):
                    target[line] = source[picks[line]]
            else:
                for line in range(lines):
                    copy_bytes(target + line * inner, source + picks[line] * inner, 4 * inner)
        elif inner == 1:
            for line in range(lines):
                target[line] = source[picks[line]] * shares[line]
            for tap in range(1, taps):
                for line in range(lines):
                    target[line] += source[picks[tap * count + line]] * shares[tap * count + line]
        else:
            for line in range(lines):
                for column in range(0, inner, LANES):
                    value = splat(0.0)
                    for tap in range(taps):
                        at = tap * count + line
                        row = load_some(source + (picks[at] * inner + column), inner - column)
                        value = fma(row, shares[at], value)
                    store_some(target + (line * inner + column), value, inner - column)


@kernel
def log_softmax(first: int, last: int, scratch: Bytes, x: Floats, length: int, y: Floats) -> None:
    """The peak's own 1 is left to log1p, or it would swallow the others when they are tiny."""
    for row in range(first, last):
        source, target = x + row * length, y + row * length
        peak = splat(-math.inf)
        for at in range(0, length, LANES):
            value = keep_some(load_some(source + at, length - at), length - at, -math.inf)
            peak = if_less(peak, value, value, peak)
        peak, others, peaks = largest(peak), splat(0.0), splat(0.0)
        for at in range(0, length, LANES):
            gap = keep_some(load_some(source + at, length - at) - peak, length - at, -math.inf)
            others += if_less(gap, 0.0, exp_of_negative(gap), gap)
            peaks += if_less(gap, 0.0, 0.0, 1.0)
        logarithm = splat(math.log1p(first_lane(total(others) + (total(peaks) - 1.0))))
        for at in range(0, length, LANES):
            store_some(target + at, load_some(source + at, length - at) - peak - logarithm, length - at)
