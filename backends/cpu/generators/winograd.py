"""When Winograd's convolution pays, and its weights and launch."""

from __future__ import annotations

import math

import numpy as np

from dataflow_rt.backends.cpu.generators.blocking import Blocking
from dataflow_rt.backends.cpu.generators.functions import epilogue
from dataflow_rt.backends.cpu.generators.launching import has_adjacent_columns, launch
from dataflow_rt.backends.cpu.generators.matmul import epilogue_tensors
from dataflow_rt.backends.cpu.generators.weights import Weights, pack_constant
from dataflow_rt.backends.cpu.generators.windows import POINTER_BYTES, window_table
from dataflow_rt.backends.cpu.host import CORE_CACHE_BYTES, LANES, PANEL, TILE_ROWS, round_up
from dataflow_rt.backends.cpu.kernels import load_kernel
from dataflow_rt.lowering.site import Site, channels_last
from dataflow_rt.ops.windows import Window

# G, for the points 0, 1, -1, 2, -2 and infinity.
_FILTER_TRANSFORM = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
# With fewer rows than this, a product takes as long as its weights take to arrive from memory.
_MEMORY_BOUND_ROWS = 20
# Transforming one channel of a tile costs as much as multiplying it by this many channels.
_TRANSFORM_CHANNELS = 12
# Transforming weights on every call costs as much as multiplying them by this many rows.
_FILTER_TRANSFORM_ROWS = 48
_MOST_BLOCK_BYTES = 5 << 20


def _tile_counts(window: Window) -> tuple[int, ...]:
    return tuple(math.ceil(size / 4) for size in window.output)


def tile_windows(window: Window) -> tuple[Window, Window]:
    """The tiles of the input, and those of the output."""
    counts = _tile_counts(window)
    inputs = Window((6, 6), (4, 4), (1, 1), window.pads_before, window.pads_after, counts)
    return inputs, Window((4, 4), (4, 4), (1, 1), (0, 0), (0, 0), counts)


def pays(
    window: Window, batch: int, depth: int, filters: int, is_constant: bool = True, cores: int = 1
) -> bool:
    if window.kernel != (3, 3) or set(window.strides + window.dilations) != {1}:
        return False
    tiles, pixels = batch * math.prod(_tile_counts(window)), batch * math.prod(window.output)
    weights, channels = depth * round_up(filters, LANES), round_up(depth, LANES) + round_up(filters, LANES)
    # Threads that outnumber the panels share out the rows, and each still waits for a whole panel.
    least_rows = _MEMORY_BOUND_ROWS * max(1, cores // max(2, math.ceil(filters / PANEL)))
    cost = 36 * (max(tiles, least_rows) * weights + tiles * channels * _TRANSFORM_CHANNELS)
    cost += 0 if is_constant else 36 * _FILTER_TRANSFORM_ROWS * weights
    return cost < 0.9 * 9 * max(pixels, least_rows) * weights


def _transform_filters(weights: np.ndarray) -> np.ndarray:
    """[filters, depth, 3, 3] to [36, depth, filters]."""
    both = np.kron(_FILTER_TRANSFORM, _FILTER_TRANSFORM).astype(np.float32)
    with np.errstate(all="ignore"):
        return both @ weights.transpose(2, 3, 1, 0).reshape(9, -1)


def _transform_now(site: Site, depth: int, filters: int) -> Weights:
    w = site.input(1, (2, 3, 1, 0), has_adjacent_columns)
    packed = site.extra((36, depth, round_up(filters, LANES)))
    launch(
        site,
        load_kernel("winograd_filters.transform"),
        depth * math.ceil(filters / PANEL),
        packed,
        scratch_bytes=4 * 18 * PANEL,
        operator="Permute",
        w=w,
        line_stride=w.strides[0],
        column_stride=w.strides[1],
        depth_stride=w.strides[2],
        depth=depth,
        columns=filters,
        y=packed,
    )
    return Weights(packed)


def _blocking(tiles: int, depth: int, filters: int, cores: int, panel: int) -> Blocking:
    """A block is short where it can share the core's cache with the weights, and long where it cannot."""
    weights_stay = 4 * 36 * depth * filters <= CORE_CACHE_BYTES
    longest = min(22 * TILE_ROWS, _MOST_BLOCK_BYTES // (4 * 36 * max(depth, filters)))
    row_blocks = math.ceil(tiles / max(5 * TILE_ROWS, 0 if weights_stay else longest))
    if cores == 1:
        return Blocking(row_blocks, TILE_ROWS, 1, panel, True)
    if tiles >= cores * 4 * TILE_ROWS:
        return Blocking(round_up(row_blocks, cores), 2, 1, panel, True)
    column_blocks = min(math.ceil(filters / panel), cores)
    row_blocks = min(math.ceil(tiles / 2), max(row_blocks, cores // column_blocks))
    return Blocking(row_blocks, 2, column_blocks, panel, False)


def convolve(site: Site, window: Window, weights: np.ndarray | None) -> None:
    order = channels_last(4)
    filters, depth = map(int, site.operand(1).type.shape[:2])
    x = site.input(0, order, has_adjacent_columns)
    bias, residual, y = epilogue_tensors(site, order)
    inputs, outputs = tile_windows(window)
    tiles = x.shape[0] * math.prod(inputs.output)
    if weights is None:
        packed = _transform_now(site, depth, filters)
    else:
        packed = pack_constant(site, weights, "Winograd", (36, depth, filters), _transform_filters)
    blocking = _blocking(tiles, depth, filters, site.cores, packed.panel)
    most_tiles, most_columns = blocking.most_rows(tiles), blocking.most_columns(filters)
    tile_stride = max(round_up(depth, LANES), most_columns)
    plane_stride = most_tiles * tile_stride | LANES  # An odd number of vectors spreads planes over the cache.
    rows = 36 * LANES + 2 * round_up(max(depth, filters), LANES)
    launch(
        site,
        load_kernel("winograd.convolve", int(packed.is_paired)),
        blocking.items,
        y,
        flops=2 * 36 * tiles * depth * filters,
        scratch_bytes=4 * (packed.work_floats(most_tiles) + 37 * plane_stride + rows)
        + POINTER_BYTES * most_tiles * (36 + 1 + 16 + 16),
        blocking=blocking.table(),
        work_floats=packed.work_floats(most_tiles),
        most_tiles=most_tiles,
        tile_stride=tile_stride,
        plane_stride=plane_stride,
        x=x,
        window=window_table(inputs, x),
        tiles=tiles,
        depth=depth,
        weights=packed.packed,
        columns=filters,
        bias=bias,
        residual=residual,
        residual_window=window_table(outputs, residual) if residual else None,
        y=y,
        y_window=window_table(outputs, y),
        **epilogue(site.attributes["activation"]),
    )
