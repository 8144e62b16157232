"""Attention in one kernel, with the scores of a block of queries held in cache."""

from __future__ import annotations

import math

from dataflow_rt.backends.cpu.host import LANES
from dataflow_rt.backends.cpu.kernels.gemm import bare, moved, multiply, pack, padded, point_at_rows
from dataflow_rt.backends.cpu.kernels.products import locate_block
from dataflow_rt.backends.cpu.kernels.rows import exponentiate, scale_and_mask, scale_row
from dataflow_rt.backends.cpu.kernels.windows import fill_row
from dataflow_rt.backends.cpu.native.simd import splat
from dataflow_rt.native.compiler import Floats, Ints, inline, kernel
from dataflow_rt.native.pointers import as_rows, prefetch


@inline
def _prefetch_row(row: Floats, length: int) -> None:
    for index in range(0, length, 16):
        prefetch(row + index)


@kernel
def attend(
    first: int,
    last: int,
    scratch: Floats,
    blocking: Ints,
    most_queries: int,
    heads: Ints,
    q: Floats,
    q_stride: int,
    queries: int,
    depth: int,
    keys: Floats,
    key_depth_stride: int,
    key_stride: int,
    positions: int,
    v: Floats,
    v_stride: int,
    v_column_stride: int,
    width: int,
    mask: Floats,
    mask_stride: int,
    scale: float,
    nan_to_zero: int,
    y: Floats,
    y_stride: int,
) -> None:
    """`heads` has each head's offsets in q, keys, v, mask and y, and a spare row after the last."""
    pitch = padded(positions) + LANES
    packed_keys = scratch
    packed_values = packed_keys + depth * padded(positions)
    scores = packed_values + positions * padded(width)
    factors = scores + most_queries * pitch
    table = as_rows(factors + padded(most_queries))
    packed_head = -1
    for item in range(first, last):
        head, query, count, _, _ = locate_block(item, queries, width, blocking)
        offsets = heads + 5 * head
        if packed_head != head:
            packed_head = head
            pack(packed_keys, keys + offsets[1], depth, key_depth_stride, positions, key_stride)
            pack(packed_values, v + offsets[2], positions, v_stride, width, v_column_stride)
        point_at_rows(table, q + (offsets[0] + query * q_stride), q_stride, count)
        right = (packed_keys, positions, 0, positions)
        multiply(table, 0, 0, count, 1, depth, *right, *bare(scores, pitch), packed_values, scratch)
        # A loop for each stage, so that one row's reduction overlaps with the next row's work.
        for row in range(count):
            weights, addend = scores + row * pitch, moved(mask, offsets[3] + (query + row) * mask_stride)
            factors[row] = scale_and_mask(weights, weights, positions, scale, addend)
        following = heads + 5 * (head + 1)
        for row in range(count):
            weights = scores + row * pitch
            factors[row] = exponentiate(weights, positions, factors[row])
            if nan_to_zero and math.isnan(factors[row]):
                fill_row(weights, positions, 0.0)
                factors[row] = 1
            # The next head's operands are often in another core's cache.
            _prefetch_row(q + (following[0] + (query + row) * q_stride), depth)
            _prefetch_row(keys + (following[1] + (query + row) * key_stride), depth)
            _prefetch_row(v + (following[2] + (query + row) * v_stride), width)
        target = y + (offsets[4] + query * y_stride)
        point_at_rows(table, scores, pitch, count)
        right = (packed_values, width, 0, width)
        multiply(table, 0, 0, count, 1, positions, *right, *bare(target, y_stride), packed_keys, scratch)
        for row in range(count):
            scale_row(target + row * y_stride, width, splat(1 / factors[row]))
