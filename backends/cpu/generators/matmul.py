"""FullyConnected and MatMul, and the launch that direct convolution shares with them."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from dataflow_rt.backends.cpu.generators.blocking import Product, choose_blocking
from dataflow_rt.backends.cpu.generators.functions import epilogue
from dataflow_rt.backends.cpu.generators.launching import (
    has_adjacent_columns,
    is_matrix,
    launch,
    offsets_of,
    row_count,
    row_stride,
)
from dataflow_rt.backends.cpu.generators.weights import Weights, pack_constant, pack_now
from dataflow_rt.backends.cpu.generators.windows import POINTER_BYTES
from dataflow_rt.backends.cpu.host import CORE_CACHE_BYTES, LANES, round_up
from dataflow_rt.backends.cpu.kernels import load_kernel
from dataflow_rt.backends.cpu.native.layout import COLUMN_TAPS, LINE_TAPS, MOST_DEPTH
from dataflow_rt.lowering.site import Site, any_strides
from dataflow_rt.scheduler.tensors import Tensor, contiguous_strides

_MOST_BLOCK_ROWS = 264
ONE_GROUP = np.zeros((1, 3), np.int64)


def epilogue_tensors(
    site: Site, order: tuple[int, ...] | None = None
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """The bias, the residual and the output, which takes the residual's place if that ends here."""
    bias = site.input(2) if site.has_input(2) else None
    residual = site.input(3, order, is_matrix) if site.has_input(3) else None
    return bias, residual, site.output(0, order, is_matrix, overwrite=[residual])


def launch_product(
    site: Site,
    x: Tensor,
    weights: Weights,
    y: Tensor,
    *,
    shape: tuple[int, int, int],
    groups: np.ndarray,
    strides: tuple[int, int],
    window: np.ndarray | None = None,
    bias: Tensor | np.ndarray | None = None,
    residual: Tensor | None = None,
) -> None:
    """`shape` is one product's (rows, depth of a tap, columns), and `strides` are between rows of x and y."""
    rows, depth, columns = shape
    taps = 1 if window is None else int(window[LINE_TAPS] * window[COLUMN_TAPS])
    most_rows = min(_MOST_BLOCK_ROWS, CORE_CACHE_BYTES // 2 // (4 * min(depth * min(taps, 2), MOST_DEPTH)))
    if taps > 1 and taps * depth * columns < 1 << 16:  # With few weights, the table is what must stay near.
        most_rows = max(48, 512 // taps)
    product = Product(rows, taps * depth, columns, len(groups), taps)
    blocking = choose_blocking(product, most_rows, site.cores, weights.panel, weights.is_paired)
    most_rows = blocking.most_rows(rows)
    work_floats = weights.work_floats(most_rows)
    launch(
        site,
        load_kernel("products.product", int(weights.is_paired)),
        len(groups) * blocking.items,
        y,
        flops=2 * len(groups) * max(rows, 16) * taps * depth * columns,  # Few rows wait for their weights.
        scratch_bytes=4 * (work_floats + round_up(depth, LANES)) + POINTER_BYTES * taps * most_rows,
        blocking=blocking.table(),
        work_floats=work_floats,
        groups=np.ascontiguousarray(groups, np.int64),
        x=x,
        x_stride=strides[0],
        window=window,
        rows=rows,
        depth=depth,
        weights=weights.packed,
        columns=columns,
        bias=bias,
        residual=residual,
        residual_stride=row_stride(residual),
        y=y,
        y_stride=strides[1],
        **epilogue(site.attributes.get("activation")),
    )


def _right_side(site: Site) -> Weights:
    """Packed matrices, from an operand of shape [..., depth, columns]."""
    value = site.operand(1).type.value
    if value is None:
        return pack_now(site, site.input(1, fits=any_strides))
    *leading, depth, columns = value.shape
    return pack_constant(site, value, "matrices", (math.prod(leading), depth, columns), np.asarray)


def fully_connected(site: Site) -> None:
    x, weights = site.input(0, fits=is_matrix), _right_side(site)
    bias, residual, y = epilogue_tensors(site)
    launch_product(
        site,
        x,
        weights,
        y,
        shape=(row_count(x), x.shape[-1], y.shape[-1]),
        groups=ONE_GROUP,
        strides=(row_stride(x), row_stride(y)),
        bias=bias,
        residual=residual,
    )


def matmul(site: Site) -> None:
    """For operands of rank 2 or more."""
    x, weights = site.input(0, fits=has_adjacent_columns), _right_side(site)
    y = site.output(fits=has_adjacent_columns)
    *batch, rows, columns = y.shape
    x = x.broadcast_to((*batch, rows, x.shape[-1]))
    leading = tuple(map(int, site.operand(1).type.shape[:-2]))
    matrices = replace(y, shape=leading, strides=contiguous_strides(leading)).broadcast_to(batch)
    groups = offsets_of(batch, x.strides, matrices.strides, y.strides)
    shape = (rows, x.shape[-1], columns)
    launch_product(site, x, weights, y, shape=shape, groups=groups, strides=(x.strides[-2], y.strides[-2]))
