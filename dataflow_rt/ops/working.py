"""Cuts heavy work into blocks, which keeps temporaries small and in the cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from dataflow_rt.ir.types import Array
from dataflow_rt.ops.registry import Namespace

# Elements in a block that several passes go over, so that all but the first find it in the cache.
CACHED_BLOCK = 1 << 16
# Elements in a temporary that feeds a matrix product, which needs long sides to be efficient.
PRODUCT_BLOCK = 1 << 20
# A GPU pays for each launch, so its blocks only bound memory.
_DEVICE_BLOCK = 1 << 26


def _run_length(elements_each: int, limit: int) -> int:
    return max(1, limit // max(1, elements_each))


def blocks(xp: Namespace, count: int, elements_each: int, limit: int = CACHED_BLOCK) -> Iterator[slice]:
    """Cut `count` items into runs of about `limit` elements."""
    step = _run_length(elements_each, limit if xp is np else _DEVICE_BLOCK)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def around_axis(x: Array, axis: int) -> Array:
    """The array as (before, along, after) a non-negative axis."""
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))


def map_blocks(
    xp: Namespace, function: Callable[..., Array], dtype: np.dtype, x: Array, *others: Array
) -> Array:
    """Apply a function that keeps the shape of `x` to runs of the first axis, which `others` share."""
    result = xp.empty(x.shape, dtype)
    if x.size:
        for block in blocks(xp, len(x), x[0].size):
            result[block] = function(x[block], *(other[block] for other in others))
    return result
