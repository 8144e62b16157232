"""What all generators share: emitting a launch, and asking how a tensor lies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from dataflow_rt.backends.cpu.host import LANES, round_up
from dataflow_rt.backends.cpu.native.function import Launch, NativeFunction, in_arrays
from dataflow_rt.ir.graph import Operation
from dataflow_rt.lowering.site import Site
from dataflow_rt.native.loader import Kernel
from dataflow_rt.scheduler.tensors import Tensor, merge_axes

FLOAT32 = np.dtype(np.float32)

# One core's rough rates. They only decide what is worth sharing among threads.
FLOPS_PER_SECOND = 1e10 * LANES
BYTES_PER_SECOND = 4e10
# Sharing less than this costs more than it saves.
LEAST_SPLIT_SECONDS = 4e-6


def launch(
    site: Site,
    kernel: Kernel,
    items: int,
    writes: Tensor | tuple[Tensor, ...],
    *,
    flops: int = 0,
    scratch_bytes: int = 0,
    operator: str = "",
    **arguments: Any,
) -> None:
    """Emit one launch. `scratch_bytes` is for each thread."""
    writes = writes if isinstance(writes, tuple) else (writes,)
    reads = [x for x in arguments.values() if type(x) is Tensor and x not in writes]
    reads = [*{id(x): x for x in reads}.values()]
    tensors = [*reads, *writes]
    traffic = sum([min(math.prod(x.shape) * x.dtype.itemsize, x.buffer.nbytes or 0) for x in tensors])
    seconds = max(flops / FLOPS_PER_SECOND, traffic / BYTES_PER_SECOND)
    scratch = [site.extra((site.cores, round_up(scratch_bytes, 128)), np.uint8)] if scratch_bytes else []
    launches = [Launch(kernel, items, seconds, scratch[0] if scratch else None, arguments)]
    team = site.backend.team  # type: ignore[attr-defined]
    function = NativeFunction(team, site.cores, launches, partial(in_arrays, tensors + scratch))
    site.emit(function, reads, writes, scratch, operator)


def is_float32(operation: Operation) -> bool:
    return {operand.type.dtype for operand in (*operation.operands, *operation.outputs)} == {FLOAT32}


def has_adjacent_columns(tensor: Tensor) -> bool:
    return tensor.shape[-1] == 1 or tensor.strides[-1] == 1


def is_matrix(tensor: Tensor) -> bool:
    """Whether all axes but the last make rows at one stride, as in a Concat along the last."""
    return has_adjacent_columns(tensor) and len(_row_strides(tensor.shape, tensor.strides)) <= 1


def row_stride(matrix: Tensor | None) -> int:
    if matrix is None:
        return 0
    strides = _row_strides(matrix.shape, matrix.strides)
    return strides[0] if strides else matrix.shape[-1]


@lru_cache(maxsize=256)
def _row_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> Sequence[int]:
    return merge_axes(shape[:-1], strides[:-1])[1][0]


def row_count(matrix: Tensor) -> int:
    return math.prod(matrix.shape[:-1])


def offsets_of(shape: Sequence[int], *strides: Sequence[int]) -> np.ndarray:
    """A row for each index into a shape, in row-major order, with its offset by each of the strides."""
    steps = np.array([own[: len(shape)] for own in strides], np.int64)
    offsets = np.zeros((1, len(strides)), np.int64)
    for size, step in zip(shape, steps.T, strict=True):
        if size > 1:
            offsets = (offsets[:, None] + np.arange(size)[:, None] * step).reshape(-1, len(strides))
    return offsets


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)
