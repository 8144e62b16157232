"""What treats each channel of an image of bytes alone: depthwise convolution, pooling, sums and resizing."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from dataflow_rt.backends.cpu.generators import pooling
from dataflow_rt.backends.cpu.generators.integer_tables import (
    Staging,
    Weights,
    dot_flip,
    scaling_table,
    shifts_of,
    storage_table,
    unsigned_flip,
)
from dataflow_rt.backends.cpu.generators.launching import ints, is_float32, launch, row_count
from dataflow_rt.backends.cpu.generators.windows import window_of
from dataflow_rt.backends.cpu.host import BYTE_LANES, LANES, round_up
from dataflow_rt.backends.cpu.kernels import load_kernel
from dataflow_rt.backends.cpu.native.layout import LAST_POSITION
from dataflow_rt.ir.graph import Operation
from dataflow_rt.lowering.site import Site, channels_last
from dataflow_rt.native.loader import Kernel
from dataflow_rt.ops.fixed_point import Storage
from dataflow_rt.ops.integer_arithmetic import bilinear_taps, is_byte
from dataflow_rt.ops.windows import Window, extent, resolve_window
from dataflow_rt.scheduler.tensors import Tensor

# The lines that an item stages should stay in the first-level cache, or at least amortise their overlap.
_STAGED_BYTES, _LEAST_LINES = 24 << 10, 8
# The mean of more bytes than this could overflow a word.
_MOST_SUMMED = 1 << 22


def planar(x: Tensor, window: Window) -> tuple[Tensor, Window]:
    """A signal as an image of one line."""
    if len(window.kernel) == 2:
        return x, window
    firsts = {"kernel": 1, "strides": 1, "dilations": 1, "pads_before": 0, "pads_after": 0, "output": 1}
    image = replace(x, shape=(x.shape[0], 1, *x.shape[1:]), strides=(x.strides[0], *x.strides))
    return image, Window(**{name: (first, *getattr(window, name)) for name, first in firsts.items()})


def _launch_on_lines(
    site: Site, kernel: Kernel, x: Tensor, window: Window, y: Tensor, **arguments: Any
) -> None:
    staging = Staging.of(x, window, window.strides[1])
    images, lines, stride = x.shape[0], window.output[0], window.strides[0]
    reach, line_bytes = int(extent(window.kernel[0], window.dilations[0])), staging.phases * staging.pitch
    blocks = math.ceil(lines / max(_STAGED_BYTES // (stride * line_bytes), _LEAST_LINES))
    if images < site.cores:
        blocks = round_up(blocks, site.cores)
    lines_per_item = math.ceil(lines / blocks)
    launch(
        site,
        kernel,
        images * math.ceil(lines / lines_per_item),
        y,
        flops=(2 * math.prod(window.kernel) + 16) * y.size,
        scratch_bytes=((lines_per_item - 1) * stride + reach) * line_bytes,
        x=x,
        staging=ints(*staging),
        walk=ints(lines, lines_per_item, stride, reach),
        offsets=staging.tap_offsets(window),
        length=window.output[1] * staging.channels,
        y=y,
        **arguments,
    )


def depthwise(site: Site, x: Tensor, window: Window, weights: Weights, y: Tensor) -> None:
    count, taps = x.shape[-1], math.prod(window.kernel)
    period = min(math.lcm(count, BYTE_LANES), round_up(window.output[1] * count, BYTE_LANES))
    # The channel of each word, in block order.
    channels = np.arange(period).reshape(-1, LANES // 4, 4, 4).swapaxes(1, 2).reshape(-1, 4, LANES) % count
    fours, singles = divmod(taps, 4)

    def pack(centred: np.ndarray) -> np.ndarray:
        w = weights.split(centred.reshape(count, taps))[:, channels]
        alone = w[..., 4 * fours :, None] * np.eye(4, dtype=np.int8)[:, None, None]
        quads = np.concatenate([w[..., : 4 * fours].reshape(*w.shape[:-1], fours, 4), alone], axis=-2)
        return quads.transpose(1, 4, 0, 2, 3, 5)

    scaling, scales = scaling_table(weights, channels.ravel(), "in blocks")
    _launch_on_lines(
        site,
        load_kernel("integer_windows.depthwise", taps, weights.planes, int(scaling)),
        x,
        window,
        y,
        fill=int(site.operand(2).type.contents.item()),
        flip=dot_flip(x.dtype),
        weights=weights.packed(f"depthwise {period}", 4 * period * weights.planes * (fours + singles), pack),
        scales=scales,
        period=period,
        storage=storage_table(site.attributes["storage"]),
    )


def _pool_operands(site: Site, attributes: Any) -> tuple[Tensor, Window, Tensor]:
    order = channels_last(site.operand(0).type.rank)
    x = site.input(0, order)
    return *planar(x, window_of(x.shape[1:-1], attributes["kernel_shape"], attributes)), site.output(0, order)


def max_pool(site: Site) -> None:
    if is_float32(site.operation):
        return pooling.pooling(site)
    x, window, y = _pool_operands(site, site.attributes)
    flip, kernel = unsigned_flip(x.dtype), load_kernel("integer_windows.max_pool")
    _launch_on_lines(site, kernel, x, window, y, fill=flip, flip=flip, taps=math.prod(window.kernel))


def _launch_box_sums(
    site: Site,
    x: Tensor,
    window: Window,
    sizes: tuple[int, ...],
    y: Tensor,
    storage: Storage,
    **arguments: Any,
) -> None:
    """`sizes` are x's height, width and channels."""
    axes = zip(window.output, window.strides, window.pads_before, window.kernel, sizes, strict=False)
    bounds = [
        (np.arange(n)[:, None] * step - pad + (0, taps)).clip(0, size) for n, step, pad, taps, size in axes
    ]
    launch(
        site,
        load_kernel("integer_images.box_sums"),
        y.size // sizes[2] * math.ceil(sizes[2] / BYTE_LANES),
        y,
        flops=4 * y.size * math.prod(window.kernel),
        x=x,
        height=sizes[0],
        width=sizes[1],
        channels=sizes[2],
        line_bounds=bounds[0],
        lines=window.output[0],
        column_bounds=bounds[1],
        columns=window.output[1],
        flip=unsigned_flip(x.dtype),
        storage=storage_table(storage),
        y=y,
        **arguments,
    )


def average_pool(site: Site) -> None:
    x, window, y = _pool_operands(site, site.attributes["pool"])
    storage = Storage.whole_range(x.dtype, 0, "away")
    _launch_box_sums(
        site, x, window, x.shape[1:], y, storage, zero_point=unsigned_flip(x.dtype), multiplier=None
    )


def total(site: Site) -> None:
    axes = sorted(axis % site.operand(0).type.rank for axis in site.attributes["axes"])
    kept = [axis for axis in range(site.operand(0).type.rank) if axis not in axes]
    # The summed axes go together, and any others that follow them all stay innermost.
    inner = [axis for axis in kept if axis > axes[-1]]
    order = (*(axis for axis in kept if axis not in inner), *axes, *inner)
    x, y = site.input(0, order), site.output(0, order)
    count, channels = x.size // y.size, math.prod(x.shape[len(order) - len(inner) :])
    _launch_box_sums(
        site,
        x,
        resolve_window((1, count), (1, count)),
        (1, count, channels),
        y,
        site.attributes["storage"],
        zero_point=site.attributes["zero_point"] + unsigned_flip(x.dtype),
        multiplier=shifts_of(*site.attributes["multiplier"]),
    )


def resize(site: Site) -> None:
    x, y = site.input(0), site.output()
    signed = x.dtype == np.int8
    tables: dict[str, Any] = {}
    for name, old, new in zip(("line", "column"), x.shape[1:3], y.shape[1:3], strict=True):
        before, after, weights = bilinear_taps(old, new, site.attributes["transformation"], signed)
        tables |= {
            f"{name}s": new,
            f"{name}_taps": np.stack([before, after], axis=1),
            f"{name}_weights": weights,
        }
    length = x.shape[2] * x.shape[3]
    launch(
        site,
        load_kernel("integer_images.resize", int(signed)),
        y.shape[0] * y.shape[1],
        y,
        flops=32 * y.size,
        scratch_bytes=8 * (length + 2 * LANES),
        x=x,
        height=x.shape[1],
        length=length,
        channels=x.shape[3],
        y=y,
        **tables,
    )


def largest_position(site: Site) -> None:
    x, y = site.input(0), site.output()
    launch(
        site,
        load_kernel("integer_images.largest_position"),
        row_count(x),
        y,
        flops=16 * x.size,
        x=x,
        rows=row_count(x),
        length=x.shape[-1],
        # The smallest byte is the largest of the complements.
        flip=unsigned_flip(x.dtype) ^ 255 * (site.operation.type == "ArgMin"),
        y=y,
    )


def _pools_maxima(operation: Operation) -> bool:
    x = operation.operands[0].type
    return len(operation.outputs) == 1 and (is_float32(operation) or (is_byte(x.dtype) and x.rank <= 4))


def _pools_means(operation: Operation) -> bool:
    pool = operation.attributes["pool"]
    return (
        pool.keys() <= {"auto_pad", "strides", "kernel_shape"}
        and len(pool["kernel_shape"]) <= 2
        and math.prod(pool["kernel_shape"]) <= _MOST_SUMMED
    )


def _sums_few(operation: Operation) -> bool:
    count = operation.operands[0].type.size // operation.outputs[0].type.size
    return (
        bool(operation.attributes["axes"])
        and is_byte(operation.outputs[0].type.dtype)
        and count <= _MOST_SUMMED
    )


def _searches_rows(operation: Operation) -> bool:
    x, attributes = operation.operands[0].type, operation.attributes
    is_last = attributes["axis"] % x.rank == x.rank - 1
    return (
        is_byte(x.dtype) and is_last and not attributes["select_last_index"] and x.shape[-1] <= LAST_POSITION
    )


GENERATORS = {
    "MaxPool": (max_pool, _pools_maxima),
    "QuantizedAveragePool": (average_pool, _pools_means),
    "QuantizedSum": (total, _sums_few),
    "QuantizedResize": (resize, lambda operation: True),
    **dict.fromkeys(("ArgMax", "ArgMin"), (largest_position, _searches_rows)),
}
