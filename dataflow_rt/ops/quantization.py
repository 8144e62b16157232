"""Linear quantisation: real = scale * (stored - zero_point)."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from dataflow_rt.ir.dims import Shape, Sym, ceil_div
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.casts import cast, limits_of
from dataflow_rt.ops.elements import float_dtype, is_float, promote, promoted_dtype
from dataflow_rt.ops.parameters import with_size
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import BatchAxes, common_dtype, normalize_axis, require_shape
from dataflow_rt.ops.working import map_blocks


def is_single(parameter: TensorType) -> bool:
    """Whether a scale or zero point serves the whole tensor. Exporters give those rank 0 or 1."""
    return parameter.shape in ((), (1,))


def saturated(xp: Namespace, scaled: Array, zero_point: Array, dtype: np.dtype, saturate: int = 1) -> Array:
    """Round and shift floats, which are overwritten, and bring them into a quantised type."""
    if is_float(dtype):
        return cast(xp, scaled if zero_point is None else scaled + zero_point, to=dtype, saturate=saturate)
    # float32 cannot hold the limits of int32.
    scaled = xp.asarray(scaled, np.float64 if dtype.itemsize > 2 else None)
    xp.rint(scaled, out=scaled)
    if zero_point is not None:
        scaled += zero_point
    limits = limits_of(dtype)
    return cast(xp, xp.clip(scaled, int(limits.min), int(limits.max), out=scaled), to=dtype)


def _shape(
    x: TensorType, scale: TensorType, zero_point: TensorType | None = None, *, axis: int, block_size: int
) -> Shape:
    if block_size < 0:
        raise ValueError(f"block_size must not be negative, and is {block_size}")
    for name, parameter in ("the scale", scale), ("the zero point", zero_point):
        # A free size may yet turn out to be 1.
        if (
            parameter is None
            or is_single(parameter)
            or any(isinstance(size, Sym) for size in parameter.shape)
        ):
            continue
        size = x.shape[normalize_axis(axis, len(x.shape))]
        require_shape(
            name, parameter, with_size(x.shape, axis, ceil_div(size, block_size)) if block_size else (size,)
        )
    return x.shape


def _rows(axes: BatchAxes, x: TensorType, *parameters: TensorType | None, axis: int, block_size: int) -> bool:
    if axes[0] is None or any(other is not None for other in axes[1:]):
        return False
    if all(parameter is None or is_single(parameter) for parameter in parameters):
        return True
    return not block_size and axes[0] != normalize_axis(axis, x.rank)


def _map_quantized(
    xp: Namespace,
    function: Callable[..., Array],
    dtype: np.dtype,
    x: Array,
    parameters: Sequence[Array],
    axis: int,
    block_size: int,
) -> Array:
    """Apply a function to blocks of `x`, and of parameters that are spread over it."""
    if all(parameter.size == 1 for parameter in parameters):
        singles = [parameter.reshape(()) for parameter in parameters]
        # In memory order, so that a channels-last tensor is not transposed.
        order = sorted(range(x.ndim), key=lambda each: -x.strides[each])
        stored = x.transpose(order)
        y = map_blocks(xp, lambda block: function(block, *singles), dtype, stored.reshape(-1))
        return y.reshape(stored.shape).transpose(np.argsort(order).tolist())
    axis = normalize_axis(axis, x.ndim)

    def spread(parameter: Array) -> Array:
        if block_size and not is_single(parameter):
            return xp.take(parameter, xp.arange(x.shape[axis]) // block_size, axis=axis)
        return xp.broadcast_to(parameter.reshape(parameter.size, *(1,) * (x.ndim - axis - 1)), x.shape)

    return map_blocks(xp, function, dtype, x, *map(spread, parameters))


def _quantized_dtype(
    x: TensorType, scale: TensorType, zero_point: TensorType | None = None, *, output_dtype: np.dtype | None
) -> np.dtype | None:
    if zero_point is None:
        return np.dtype(np.uint8 if output_dtype is None else output_dtype)
    if output_dtype is not None and zero_point.dtype is not None and zero_point.dtype != output_dtype:
        raise ValueError(f"output_dtype is {output_dtype}, and the zero point is {zero_point.dtype}")
    return zero_point.dtype


@operator("QuantizeLinear", shape=_shape, dtype=_quantized_dtype, rows=_rows)
def quantize_linear(
    xp: Namespace,
    x: Array,
    scale: Array,
    zero_point: Array = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: np.dtype | None = None,
    precision: np.dtype | None = None,
    saturate: int = 1,
) -> Array:
    _shape(x, scale, zero_point, axis=axis, block_size=block_size)
    dtype = np.dtype(_quantized_dtype(x, scale, zero_point, output_dtype=output_dtype))
    division = np.dtype(scale.dtype if precision is None else precision)
    if not is_float(division) or division.itemsize == 1:
        division = np.dtype(np.float32)

    def rounded(values: Array) -> Array:
        return promote(values.astype(division, copy=False))

    def quantized(block: Array, scale: Array, zero_point: Array = None) -> Array:
        return saturated(xp, rounded(rounded(block) / scale), zero_point, dtype, saturate)

    parameters = [rounded(promote(xp.asarray(scale)))]
    if zero_point is not None:
        parameters.append(xp.asarray(zero_point).astype(np.float64 if dtype.itemsize > 2 else np.float32))
    return _map_quantized(xp, quantized, dtype, x, parameters, axis, block_size)


def _real_dtype(
    x: TensorType, scale: TensorType, zero_point: TensorType | None = None, *, output_dtype: np.dtype | None
) -> np.dtype | None:
    common_dtype(x, zero_point)
    dtype = float_dtype(scale) if output_dtype is None else np.dtype(output_dtype)
    if dtype is not None and (not is_float(dtype) or dtype.itemsize == 1):
        raise ValueError(f"it cannot give {dtype}; set output_dtype to a float of 16 bits or more")
    return dtype


@operator("DequantizeLinear", shape=_shape, dtype=_real_dtype, rows=_rows)
def dequantize_linear(
    xp: Namespace,
    x: Array,
    scale: Array,
    zero_point: Array = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: np.dtype | None = None,
) -> Array:
    _shape(x, scale, zero_point, axis=axis, block_size=block_size)
    dtype = np.dtype(_real_dtype(x, scale, zero_point, output_dtype=output_dtype))
    working = promoted_dtype(dtype)

    def real(block: Array, scale: Array, zero_point: Array = None) -> Array:
        values = block.astype(working)
        if zero_point is not None:
            values -= zero_point
        values *= scale
        return values

    parameters = [xp.asarray(p).astype(working) for p in (scale, zero_point) if p is not None]
    return _map_quantized(xp, real, dtype, x, parameters, axis, block_size)


def _dynamic_dtypes(x: TensorType) -> list[type]:
    float_dtype(x)
    return [np.uint8, np.float32, np.uint8]


@operator("DynamicQuantizeLinear", shape=lambda x: [x.shape, (), ()], dtype=_dynamic_dtypes)
def dynamic_quantize_linear(xp: Namespace, x: Array) -> tuple[Array, Array, Array]:
    x = x.astype(np.float32, copy=False)
    ends = x if x.size else xp.zeros(1, np.float32)
    low, high = xp.minimum(ends.min(), 0), xp.maximum(ends.max(), 0)
    scale = xp.where(high == low, 1, (high - low) / 255).astype(np.float32)
    zero_point = saturated(xp, -low / scale, None, np.dtype(np.uint8))
    return quantize_linear(xp, x, scale, zero_point), scale, zero_point
