"""What integer models do between their products, with TFLite's rounding. Each carries its own scales."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dataflow_rt.ir.dims import Shape
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.fixed_point import Storage, requantize, round_away, scale_sums, scale_twice
from dataflow_rt.ops.fused import run_operator
from dataflow_rt.ops.parameters import distinct_axes
from dataflow_rt.ops.registry import Namespace, operator, output_shape
from dataflow_rt.ops.rules import any_axis, broadcast_shape, leading_axis, require_rank, same_shape

# The terms of a sum are widened by this many bits, so that bringing them to one scale loses little.
HEADROOM_BITS = 20
# Positions between pixels, in the int8 form of bilinear resizing.
POSITION_BITS = 10


def is_byte(dtype: np.dtype | None) -> bool:
    return dtype is not None and dtype.kind in "iu" and dtype.itemsize == 1


def _byte_dtype(*inputs: TensorType) -> np.dtype | None:
    for x in inputs:
        if not is_byte(x.dtype) or x.dtype != inputs[0].dtype:
            raise ValueError("its inputs must all be int8, or all uint8")
    return inputs[0].dtype


def _stored_dtype(*inputs: TensorType, storage: Storage) -> np.dtype:
    _byte_dtype(*inputs)
    return storage.dtype


def _centred(x: Array, zero_point: int) -> Array:
    return x.astype(np.int32) - zero_point


@operator("Quantize", shape=same_shape, dtype=lambda x, *, storage: storage.dtype, rows=any_axis)
def quantize(xp: Namespace, x: Array, *, scale: float, storage: Storage) -> Array:
    """QuantizeLinear with a choice of rounding and limits. NaN is stored as the lower limit."""
    scaled = xp.fmin(xp.fmax(x / np.float32(scale), -(2**31)), 2**31)
    rounded = xp.rint(scaled) if storage.rounding == "even" else round_away(xp, scaled)
    return storage.store(xp, rounded.astype(np.float64) if storage.dtype.itemsize > 2 else rounded)


def _lookup_dtype(x: TensorType, table: TensorType) -> np.dtype | None:
    _byte_dtype(x)
    if table.shape != (256,):
        raise ValueError("the table must have 256 entries")
    return table.dtype


@operator("Lookup", shape=same_shape, dtype=_lookup_dtype, rows=lambda axes, *_: axes[1] is None)
def lookup(xp: Namespace, x: Array, table: Array) -> Array:
    """Any function of one byte. The table is in the order of the bytes' bit patterns."""
    return table[x.view(np.uint8)]


def every_byte(dtype: np.dtype) -> np.ndarray:
    """The argument for each entry of a Lookup's table."""
    return np.arange(256, dtype=np.uint8).view(dtype)


@operator("QuantizedAdd", shape=broadcast_shape, dtype=_stored_dtype, rows=any_axis)
def quantized_add(
    xp: Namespace,
    a: Array,
    b: Array,
    *,
    zero_points: Sequence[int],
    scales: Sequence[float],
    storage: Storage,
    subtract: bool = False,
) -> Array:
    """`scales` are those of both inputs and the output."""
    *shares, multiplier = addition_multipliers(scales)
    a, b = (
        scale_sums(xp, _centred(x, zero) << HEADROOM_BITS, share, "twice")
        for x, zero, share in zip((a, b), zero_points, shares, strict=True)
    )
    return requantize(xp, a - b if subtract else a + b, multiplier, storage)


def addition_multipliers(scales: Sequence[float]) -> tuple[float, float, float]:
    """From each input to a common scale, and from that to the output."""
    common = 2 * max(scales[:2])
    return scales[0] / common, scales[1] / common, common / (scales[2] * 2**HEADROOM_BITS)


@operator("QuantizedMul", shape=broadcast_shape, dtype=_stored_dtype, rows=any_axis)
def quantized_mul(
    xp: Namespace, a: Array, b: Array, *, zero_points: Sequence[int], multiplier: float, storage: Storage
) -> Array:
    return requantize(xp, _centred(a, zero_points[0]) * _centred(b, zero_points[1]), multiplier, storage)


def _summed_shape(x: TensorType, *, axes: Sequence[int]) -> Shape:
    summed = distinct_axes(axes, x.rank)
    return tuple(1 if axis in summed else size for axis, size in enumerate(x.shape))


@operator(
    "QuantizedSum",
    shape=_summed_shape,
    dtype=_stored_dtype,
    rows=lambda batch, x, *, axes: batch[0] not in distinct_axes(axes, x.rank),
)
def quantized_sum(
    xp: Namespace,
    x: Array,
    *,
    axes: Sequence[int],
    zero_point: int,
    multiplier: Sequence[int],
    storage: Storage,
) -> Array:
    """A sum that keeps its axes, or a mean if the multiplier, a mantissa and an exponent, divides."""
    sums = _centred(x, zero_point).sum(axis=tuple(axes), keepdims=True)
    return storage.store(xp, scale_twice(xp, sums, *multiplier))


def _pool_shape(x: TensorType, *, pool: Mapping[str, Any]) -> Shape:
    return output_shape("AveragePool", (x,), {"ceil_mode": 0, "dilations": None, "pads": None, **pool})


@operator("QuantizedAveragePool", shape=_pool_shape, dtype=_byte_dtype, rows=leading_axis)
def quantized_average_pool(xp: Namespace, x: Array, *, pool: Mapping[str, Any]) -> Array:
    """The mean of the stored values, with ties away from zero. `pool` has AveragePool's attributes."""
    means = run_operator(xp, "AveragePool", x.astype(np.float64), **pool)
    # A quotient of small integers that is this close to a tie is one.
    return round_away(xp, means * (1 + 2**-40)).astype(x.dtype)


def bilinear_taps(
    size: int, new_size: int, transformation: str, in_integers: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each new index: the old ones before and after it, and the weight of the one after."""
    index, half = np.arange(new_size), transformation == "half_pixel"
    if transformation == "align_corners" and new_size > 1:
        old, new = size - 1, new_size - 1
    else:
        old, new = size, new_size
    if in_integers:
        one = 1 << POSITION_BITS
        step = (one * old + new // 2) // new
        position = ((index * step + half * (step // 2 - one // 2)) / one).astype(np.float32)
    else:
        offset = np.float32(half / 2)
        position = (index.astype(np.float32) + offset) * (np.float32(old) / np.float32(new)) - offset
    before = np.floor(position).clip(0, size - 1)
    return before.astype(np.int64), np.ceil(position).clip(0, size - 1).astype(np.int64), position - before


def _resized_shape(x: TensorType, *, size: Sequence[int]) -> Shape:
    require_rank("the input", x, 4)
    if len(size) != 2 or min(size) < 1 or 0 in x.shape[1:3]:
        raise ValueError(f"it cannot resize to {size}")
    return (x.shape[0], *size, x.shape[3])


@operator("QuantizedResize", shape=_resized_shape, dtype=_byte_dtype, rows=leading_axis, flops=lambda x: 8)
def quantized_resize(xp: Namespace, x: Array, *, size: Sequence[int], transformation: str) -> Array:
    """Bilinear, on channels-last images. TFLite weighs int8 exactly, and uint8 in float32."""
    exact = x.dtype == np.int8
    real = np.float64 if exact else np.float32
    (top, bottom, down), (left, right, across) = (
        map(xp.asarray, bilinear_taps(old, new, transformation, exact))
        for old, new in zip(x.shape[1:3], size, strict=True)
    )
    down, across = down.astype(real)[:, None, None], across.astype(real)[:, None]
    upper, lower = x[:, top] * (1 - down), x[:, bottom] * down
    y = upper[:, :, left] * (1 - across)
    y += lower[:, :, left] * (1 - across)
    y += upper[:, :, right] * across
    y += lower[:, :, right] * across
    return (round_away(xp, y) if exact else y + real(0.5)).astype(x.dtype)
