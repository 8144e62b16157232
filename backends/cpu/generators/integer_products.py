"""Convolutions and matrix products of bytes by constant weights, for TFLite's operators and ONNX's."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dataflow_rt.backends.cpu.generators.blocking import Product, choose_blocking
from dataflow_rt.backends.cpu.generators.functions import epilogue
from dataflow_rt.backends.cpu.generators.integer_images import depthwise, planar
from dataflow_rt.backends.cpu.generators.integer_tables import (
    Staging,
    Weights,
    channel_totals,
    dot_flip,
    scaling_table,
    storage_table,
    unsigned_flip,
)
from dataflow_rt.backends.cpu.generators.launching import ints, is_matrix, launch, row_count, row_stride
from dataflow_rt.backends.cpu.generators.windows import POINTER_BYTES, window_of
from dataflow_rt.backends.cpu.host import BYTE_LANES, HAS_VNNI, LANES, PANEL, SIGNED_DOT, round_up
from dataflow_rt.backends.cpu.kernels import load_kernel
from dataflow_rt.backends.cpu.native.layout import MOST_BYTE_TILE_ROWS, byte_tile_rows
from dataflow_rt.ir.graph import Operation
from dataflow_rt.lowering.packings import Packing
from dataflow_rt.lowering.site import Site, channels_last
from dataflow_rt.ops.integer_arithmetic import is_byte
from dataflow_rt.ops.windows import Window, resolve_window
from dataflow_rt.scheduler.tensors import Tensor

# A block's sums take half of the first-level cache.
_BLOCK_SUMS = 4608
# Rows that do not fill their vectors are scaled as one run, if their channels line up again within this.
_LONGEST_PERIOD = 1024
# A product of bytes takes about as long as this much floating-point arithmetic, and scaling a sum this much.
_FLOPS_PER_PRODUCT, _FLOPS_PER_SUM = 0.5 if HAS_VNNI or SIGNED_DOT else 1.5, 16


class _Left(NamedTuple):
    """The input as the kernel walks it: see `_point_at_pixels`. Each tap is a run of `depth` bytes."""

    x: Tensor
    pixels: np.ndarray
    taps: np.ndarray
    depth: int
    flips: bool


def _zero_point(site: Site) -> Tensor | np.ndarray:
    return site.input(2) if site.has_input(2) else np.zeros(1, np.uint8)


def _left_side(site: Site, x: Tensor, window: Window, depth: int) -> _Left:
    """For contiguous, channels-last images. The taps of a line are one run where they can be."""
    images, height, width, channels = x.shape
    taps_in_run = window.kernel[1] if depth == channels and window.dilations[1] == 1 else 1
    staging, flip = Staging.of(x, window, 1), dot_flip(x.dtype)
    is_padded = any(window.pads_before) or window.reach[0] > height or window.reach[1] > width
    if is_padded or taps_in_run * depth % 4:  # The last four bytes of a run would reach past the tensor.
        height, source = window.reach[0], x
        x = site.extra((images, height, staging.pitch), np.uint8)
        arguments = {"staging": ints(*staging), "lines": height, "fill": _zero_point(site), "flip": flip}
        launch(
            site,
            load_kernel("integer_windows.stage"),
            images * height,
            x,
            operator="Permute",
            x=source,
            y=x,
            **arguments,
        )
        flip = 0
    else:
        staging = staging._replace(pitch=width * channels)
    steps = height * staging.pitch, window.strides[0] * staging.pitch, window.strides[1] * channels
    return _Left(
        x,
        ints(*window.output, *steps),
        staging.tap_offsets(window)[::taps_in_run],
        taps_in_run * depth,
        bool(flip),
    )


def _rows_of(site: Site, x: Tensor, depth: int) -> _Left:
    """For a contiguous matrix, which is an image of one column if it has to be staged."""
    rows, channels = row_count(x), x.shape[-1]
    if depth % 4 == 0:
        return _Left(x, ints(1, rows, 0, 0, channels), ints(0), depth, bool(dot_flip(x.dtype)))
    width = x.shape[-2] if len(x.shape) > 1 else 1
    image = replace(
        x, shape=(1, rows // width, width, channels), strides=(x.size, width * channels, channels, 1)
    )
    return _left_side(site, image, resolve_window(image.shape[1:3], (1, 1)), depth)


def convolution(site: Site) -> None:
    attributes = site.attributes.get("conv", site.attributes)
    order = channels_last(site.operand(0).type.rank)
    x, weights = site.input(0, order), Weights.of(site)
    filters, depth, *kernel = weights.source.shape
    image, window = planar(x, window_of(x.shape[1:-1], kernel, attributes))
    if depth == 1 and filters == x.shape[-1] > 1 and "storage" in site.attributes:
        return depthwise(site, image, window, weights, site.output(0, order))
    is_pointwise = set(window.kernel + window.strides) == {1} and image.shape[1:3] == window.output
    left = _rows_of(site, x, depth) if is_pointwise else _left_side(site, image, window, depth)
    _launch_product(site, left, weights, x.shape[-1] // depth, order)


def matrix_product(site: Site) -> None:
    x = site.input(0)
    _launch_product(site, _rows_of(site, x, x.shape[-1]), Weights.of(site, transposed=True), 1, None)


def _panels(weights: Weights, groups: int, left: _Left) -> Packing:
    """Each group's panels, as [planes * taps * quads, columns, 4]."""
    columns, taps, quads = len(weights.source) // groups, len(left.taps), math.ceil(left.depth / 4)

    def pack(centred: np.ndarray) -> np.ndarray:
        w = weights.split(np.moveaxis(centred, 1, -1)).reshape(-1, groups, columns, taps, left.depth)
        w = np.pad(w, [(0, 0), (0, 0), (0, -columns % LANES), (0, 0), (0, -left.depth % 4)])
        w = np.ascontiguousarray(w).view(np.int32).transpose(1, 0, 3, 4, 2)
        return np.hstack([w[..., at : at + PANEL].reshape(groups, -1) for at in range(0, columns, PANEL)])

    nbytes = groups * round_up(columns, LANES) * weights.planes * taps * quads * 4
    return weights.packed(f"byte panels of {PANEL}, {groups} by {taps}", nbytes, pack)


def _launch_product(
    site: Site, left: _Left, weights: Weights, groups: int, order: tuple[int, ...] | None
) -> None:
    residual = site.input(7, fits=is_matrix) if site.has_input(7) else None
    y = site.output(0, order, is_matrix, overwrite=[residual])
    rows, columns, period = row_count(y), y.shape[-1] // groups, 0
    if "storage" in site.attributes:
        period = math.lcm(columns, BYTE_LANES)
        if (
            columns % BYTE_LANES == 0
            or period > _LONGEST_PERIOD
            or row_stride(y) != columns
            or rows * columns < period
        ):
            period = 0
        span = columns if period else PANEL
        name, finish = "quantized_product", {**_requantizing(site, weights, period), "span": span}
    else:
        span = PANEL
        name, finish = "scaled_product", _rescaling(site, weights, residual)

    offsets = np.tile((left.taps[:, None] + np.arange(0, left.depth, 4)).ravel(), weights.planes)
    unit = byte_tile_rows(math.ceil(min(columns, PANEL) / LANES))
    most_rows = max(_BLOCK_SUMS // round_up(min(span, columns), LANES), 2 * unit)
    cost = math.ceil((4 * len(offsets) * _FLOPS_PER_PRODUCT + _FLOPS_PER_SUM) / 2)
    product = Product(rows, cost * columns, 1, groups) if period else Product(rows, cost, columns, groups)
    blocking = choose_blocking(product, most_rows, site.cores)
    blocking = blocking._replace(row_unit=unit, row_blocks=min(blocking.row_blocks, math.ceil(rows / unit)))
    block_rows = blocking.most_rows(rows) + MOST_BYTE_TILE_ROWS
    sums_bytes = round_up(4 * (block_rows * span + BYTE_LANES), BYTE_LANES)
    launch(
        site,
        load_kernel(f"integer_gemm.{name}", int(left.flips)),
        groups * blocking.items,
        y,
        flops=2 * groups * max(rows, 16) * cost * round_up(columns, LANES),
        scratch_bytes=sums_bytes + POINTER_BYTES * block_rows,
        blocking=blocking.table(),
        sizes=ints(rows, columns, weights.source.shape[1]),
        x=left.x,
        pixels=left.pixels,
        offsets=np.concatenate([offsets, [-1], np.full(BYTE_LANES, 128, np.uint8).view(np.int64)]),
        quads=len(offsets),
        weights=_panels(weights, groups, left),
        largest=weights.packed("largest", 8, lambda w: ints(np.abs(w).max())),
        sums_bytes=sums_bytes,
        y=y,
        y_stride=row_stride(y),
        **finish,
    )


def _requantizing(site: Site, weights: Weights, period: int) -> dict[str, Any]:
    channels = np.arange(period or len(weights.source) + BYTE_LANES) % len(weights.source)
    scaling, scales = scaling_table(weights, channels, "in sequence")
    storage = storage_table(site.attributes["storage"])
    return {
        "scaling": scaling,
        "scales": scales,
        "pitch": len(channels),
        "period": period,
        "storage": storage,
    }


def _rescaling(site: Site, weights: Weights, residual: Tensor | None) -> dict[str, Any]:
    """For ScaledMatMul, and for ConvInteger and MatMulInteger, which have no scales."""
    count, x_zero = len(weights.source) + LANES, _zero_point(site)
    totals = weights.packed(
        "totals", 4 * count, lambda w: np.resize(channel_totals(w), count).astype(np.int32)
    )
    w_scales, bias = (
        np.resize(site.operand(index).type.contents if site.has_input(index) else 0, count).astype(np.float32)
        for index in (5, 6)
    )
    return {
        "totals": totals,
        "x_zero": x_zero,
        "zero_flip": unsigned_flip(site.operand(0).type.dtype),
        "zero_offset": 128 * SIGNED_DOT,
        "x_scale": site.input(4) if site.has_input(4) else None,
        "per_row": int(x_zero.size > 1),
        "w_scales": w_scales,
        "bias": bias,
        "residual": residual,
        "residual_stride": row_stride(residual),
        **epilogue(site.attributes.get("activation")),
    }


def _has_kernel(operation: Operation) -> bool:
    """Only the input, and in a float layer its scale, zero point and residual, may vary."""
    x, w, x_zero, w_zero = map(operation.input, range(4))
    assert x and w
    storage = operation.attributes.get("storage")
    varying = (0,) if storage else (0, 2, 4, 7)
    return (
        all(y is None or y.is_constant for index, y in enumerate(operation.inputs) if index not in varying)
        and (w.type.rank in (3, 4) if "Conv" in operation.type else w.type.rank == 2 <= x.type.rank)
        and (x_zero is None or x_zero.type.size == 1 or operation.type == "ScaledMatMul")
        and (w_zero is None or w_zero.type.rank < 2)
        and (storage is None or is_byte(storage.dtype))
    )


GENERATORS = {
    **dict.fromkeys(("QuantizedConv", "ConvInteger"), (convolution, _has_kernel)),
    **dict.fromkeys(("QuantizedMatMul", "ScaledMatMul", "MatMulInteger"), (matrix_product, _has_kernel)),
}
