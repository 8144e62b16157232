"""Reads by index. An index out of range reads nothing, and sets its item's byte in `faults`."""

from __future__ import annotations

from typing import Any

from dataflow_rt.backends.cpu.native.numbers import pointer_to_bits
from dataflow_rt.native.compiler import Bytes, Floats, inline, kernel
from dataflow_rt.native.pointers import copy_bytes, is_given


@inline
def _any_outside(indices: Any, count: int, low: int, high: int) -> bool:
    outside = False
    for at in range(count):
        outside |= (indices[at] < low) | (indices[at] >= high)
    return outside


def gather(itemsize: int, index_size: int) -> Any:
    as_elements, as_indices = pointer_to_bits(itemsize), pointer_to_bits(index_size)

    @kernel
    def gather_runs(
        first: int,
        last: int,
        scratch: Bytes,
        x: Bytes,
        size: int,
        inner: int,
        indices: Bytes,
        count: int,
        run: int,
        by_element: int,
        faults: Bytes,
        y: Bytes,
    ) -> None:
        """[outer, size, inner] to [outer, count, inner]. An item is a `run` of the middle axis.

        There are `count` indices, or `by_element` one for each element of y.
        """
        runs = (count + run - 1) // run
        for item in range(first, last):
            outer, start = item // runs, item % runs * run
            length, place = min(run, count - start), (outer * count + start) * inner
            source, target = as_elements(x) + outer * size * inner, as_elements(y) + place
            picks = as_indices(indices) + (place if by_element else start)
            faults[item] = _any_outside(picks, length * inner if by_element else length, -size, size)
            if faults[item]:
                continue
            if inner == 1:
                for at in range(length):
                    target[at] = source[picks[at] + size * (picks[at] < 0)]
            elif by_element:
                for _ in range(length):
                    for at in range(inner):
                        target[at] = source[(picks[at] + size * (picks[at] < 0)) * inner + at]
                    picks, target = picks + inner, target + inner
            else:
                for at in range(length):
                    row = picks[at] + size * (picks[at] < 0)
                    copy_bytes(target + at * inner, source + row * inner, inner * itemsize)

    return gather_runs


def rotate(interleaved: int, index_size: int) -> Any:
    as_indices, step = pointer_to_bits(index_size), 1 + interleaved

    @kernel
    def rotate_heads(
        first: int,
        last: int,
        scratch: Bytes,
        x: Floats,
        length: int,
        heads: int,
        size: int,
        head_stride: int,
        token_stride: int,
        cos: Floats,
        sin: Floats,
        table_rows: int,
        half: int,
        positions: Bytes,
        batch_step: int,
        token_step: int,
        faults: Bytes,
        y: Floats,
    ) -> None:
        """An item is a token. Its steps lead to its position, or without those to its row of the tables."""
        partner = 1 if interleaved else half
        for item in range(first, last):
            batch, token = divmod(item, length)
            row = batch * batch_step + token * token_step
            if is_given(positions):
                row = as_indices(positions)[row]
            faults[item] = row < 0 or row >= table_rows
            if faults[item]:
                continue
            c, s = cos + row * half, sin + row * half
            for head in range(heads):
                start = batch * length * heads * size + token * token_stride + head * head_stride
                source, target = x + start, y + start
                for at in range(half):
                    a, b = source[at * step], source[at * step + partner]
                    target[at * step] = a * c[at] - b * s[at]
                    target[at * step + partner] = a * s[at] + b * c[at]
                for at in range(2 * half, size):
                    target[at] = source[at]

    return rotate_heads
