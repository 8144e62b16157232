"""The steps of an LSTM, on a block of rows at a time."""

from __future__ import annotations

import math

from dataflow_rt.backends.cpu.host import LANES
from dataflow_rt.backends.cpu.kernels.functions import sigmoid, tanh
from dataflow_rt.backends.cpu.kernels.gemm import multiply, point_at_rows
from dataflow_rt.backends.cpu.native.layout import Code
from dataflow_rt.backends.cpu.native.simd import Vector, clamp, load_some, store_some
from dataflow_rt.native.compiler import Floats, inline, kernel
from dataflow_rt.native.pointers import as_rows, is_given


@inline
def _gate(sums: Floats, peepholes: Floats, offset: int, count: int, state: Vector) -> Vector:
    x = load_some(sums + offset, count)
    return sigmoid(x + load_some(peepholes + offset, count) * state if is_given(peepholes) else x)


@inline
def _start(state: Floats, given: Floats, start: int, stop: int) -> None:
    for index in range(start, stop):
        state[index] = given[index] if is_given(given) else 0


@kernel
def lstm(
    first: int,
    last: int,
    scratch: Floats,
    x: Floats,
    batch: int,
    rows_per_item: int,
    steps: int,
    cells: int,
    weights: Floats,
    bias: Floats,
    peepholes: Floats,
    coupled: int,
    limit: float,
    first_h: Floats,
    first_c: Floats,
    y: Floats,
    h: Floats,
    c: Floats,
) -> None:
    """See `lstm_cells`. Scratch has the sums of the gates, and then the table."""
    gates = 4 * cells
    table = as_rows(scratch + rows_per_item * gates)
    for item in range(first, last):
        start = item * rows_per_item
        rows = min(rows_per_item, batch - start)
        _start(h, first_h, start * cells, (start + rows) * cells)
        _start(c, first_c, start * cells, (start + rows) * cells)
        point_at_rows(table, h + start * cells, cells, rows)
        for step in range(steps):
            projected = x + (start * steps + step) * gates
            left, right = (table, 0, 0, rows, 1, cells), (weights, gates, 0, gates)
            result = (scratch, gates, Code.CLAMP.value, -math.inf, math.inf)
            multiply(*left, *right, bias, projected, steps * gates, *result, weights, scratch)
            for row in range(start, start + rows):
                sums = scratch + (row - start) * gates
                for cell in range(0, cells, LANES):
                    at, count = row * cells + cell, cells - cell
                    state = load_some(c + at, count)
                    forget = _gate(sums, peepholes, cells + cell, count, state)
                    admit = 1.0 - forget if coupled else _gate(sums, peepholes, cell, count, state)
                    state = clamp(
                        forget * state + admit * tanh(load_some(sums + (2 * cells + cell), count)),
                        -limit,
                        limit,
                    )
                    output = _gate(sums, peepholes, 3 * cells + cell, count, state) * tanh(state)
                    store_some(c + at, state, count)
                    store_some(h + at, output, count)
                    store_some(y + ((row * steps + step) * cells + cell), output, count)
