"""FusedAttention, straight from the strided sub-tensors that hold its heads."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from dataflow_rt.backends.cpu.generators.blocking import Blocking
from dataflow_rt.backends.cpu.generators.launching import has_adjacent_columns, launch, offsets_of
from dataflow_rt.backends.cpu.generators.windows import POINTER_BYTES
from dataflow_rt.backends.cpu.host import LANES, TILE_ROWS, round_up
from dataflow_rt.backends.cpu.kernels import load_kernel
from dataflow_rt.lowering.site import Site, any_strides
from dataflow_rt.scheduler.tensors import Tensor

_QUERIES_PER_BLOCK = 8 * TILE_ROWS


def attention(site: Site) -> None:
    q = site.input(0, fits=has_adjacent_columns)
    keys, v = (site.input(index, fits=any_strides) for index in (1, 2))
    *heads, queries, width = map(int, site.operation.outputs[0].type.shape)
    depth, positions = keys.shape[-2:]
    mask = _mask(site, (*heads, queries, positions)) if site.has_input(3) else None
    # Heads go side by side within each position, which is how the next product wants them.
    order = (0, 2, 1, 3) if len(heads) == 2 else tuple(range(len(heads) + 2))
    y = site.output(0, order, has_adjacent_columns).transposed(order)
    q, keys, v = (x.broadcast_to((*heads, *x.shape[-2:])) for x in (q, keys, v))
    offsets = _head_offsets(tuple(heads), *[x.strides[:-2] for x in (q, keys, v, mask or q, y)])
    count = len(offsets) - 1

    blocking = Blocking(math.ceil(queries / _QUERIES_PER_BLOCK), TILE_ROWS, 1, width, True)
    most_queries, padded = blocking.most_rows(queries), round_up(positions, LANES)
    floats = depth * padded + positions * round_up(width, LANES) + most_queries * (padded + LANES)
    launch(
        site,
        load_kernel("attention.attend"),
        count * blocking.items,
        y,
        flops=2 * count * max(queries, 16) * positions * (depth + width + 16),
        scratch_bytes=4 * (floats + round_up(most_queries, LANES)) + POINTER_BYTES * most_queries,
        blocking=blocking.table(),
        most_queries=most_queries,
        heads=offsets,
        q=q,
        q_stride=q.strides[-2],
        queries=queries,
        depth=depth,
        keys=keys,
        key_depth_stride=keys.strides[-2],
        key_stride=keys.strides[-1],
        positions=positions,
        v=v,
        v_stride=v.strides[-2],
        v_column_stride=v.strides[-1],
        width=width,
        mask=mask,
        mask_stride=mask.strides[-2] if mask else 0,
        scale=site.attributes["scale"],
        nan_to_zero=int(site.attributes["nan_to_zero"]),
        y=y,
        y_stride=y.strides[-2],
    )


@lru_cache(maxsize=8)
def _head_offsets(heads: tuple[int, ...], *strides: tuple[int, ...]) -> np.ndarray:
    """Where each head starts in each tensor, and a spare row. All layers share it."""
    offsets = offsets_of(heads, *strides)
    return np.concatenate([offsets, offsets[-1:]])


def _mask(site: Site, shape: tuple[int, ...]) -> Tensor:
    """The mask at the scores' shape, with its positions adjacent."""
    mask = site.input(3, fits=any_strides).broadcast_to(shape)
    if has_adjacent_columns(mask):
        return mask
    distinct = (
        *(size if stride else 1 for size, stride in zip(shape[:-1], mask.strides, strict=False)),
        shape[-1],
    )
    copy = site.extra(distinct)
    site.permute(Tensor(mask.buffer, mask.dtype, distinct, mask.strides, mask.offset), copy)
    return copy.broadcast_to(shape)
