"""Cuts a batch into slices of rows. That keeps memory flat in the batch size, and gives each core a task."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from dataflow_rt.ir.types import Array
from dataflow_rt.lowering.binding import Signature
from dataflow_rt.passes.rows import RowAxes


def batch_size(rows: RowAxes, signature: Signature) -> int:
    pairs = zip(signature, rows.inputs, strict=True)
    return next(entry[1][axis] for entry, axis in pairs if entry and axis is not None)


def with_batch_size(rows: RowAxes, signature: Signature, size: int) -> Signature:
    return tuple(
        (entry[0], (*entry[1][:axis], size, *entry[1][axis + 1 :])) if entry and axis is not None else entry
        for entry, axis in zip(signature, rows.inputs, strict=True)
    )


def even_slices(batch: int, most_rows: int, lanes: int) -> list[range]:
    """Slices within one row of each other, and if there are several, the same number for each lane.

    >>> [len(rows) for rows in even_slices(10, 4, 2)]
    [2, 3, 2, 3]
    """
    count = -(-batch // most_rows)
    if count > 1:
        count = min(batch, -(-count // lanes) * lanes)
    return [range(*bounds) for bounds in pairwise(batch * index // count for index in range(count + 1))]


def take_rows(rows: RowAxes, values: Sequence[Array], taken: range) -> list[Array]:
    return [
        value if axis is None else value[(slice(None),) * axis + (slice(taken.start, taken.stop),)]
        for value, axis in zip(values, rows.inputs, strict=True)
    ]


def join_rows(axis: int, *slices: Array) -> Array:
    return np.concatenate(slices, axis)
