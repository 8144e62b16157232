"""Integer products together with the scaling of their sums. TFLite's and ONNX's operators both become these.

Each begins with the four inputs of ConvInteger or MatMulInteger, and is defined by that operator.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dataflow_rt.ir.dims import Shape
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.convolution import conv_flops, per_channel
from dataflow_rt.ops.fixed_point import Storage, requantize, round_away
from dataflow_rt.ops.fused import Activation, finish, run_operator, with_residual
from dataflow_rt.ops.matmul import matmul_flops
from dataflow_rt.ops.registry import Namespace, find_operator, operator, output_shape
from dataflow_rt.ops.rules import BatchAxes, leading_axis, require_broadcast, require_shape


def _sums_shape(name: str, inputs: tuple[TensorType, ...], attributes: Mapping[str, Any]) -> Shape:
    rules = find_operator(name)
    rules.apply(rules.dtype, inputs[:4], attributes, 1)
    return output_shape(name, inputs[:4], attributes)


def _stored_dtype(*inputs: TensorType, storage: Storage) -> np.dtype:
    if inputs[4].dtype not in (None, np.int32):
        raise ValueError(f"the bias must be int32, and is {inputs[4].dtype}")
    return storage.dtype


def _check_channels(channels: Shape, bias: TensorType, multipliers: TensorType) -> None:
    require_broadcast("the bias", bias, channels)
    require_broadcast("the scales", multipliers, channels)


def _conv_shape(*inputs: TensorType, conv: Mapping[str, Any]) -> Shape:
    shape = _sums_shape("ConvInteger", inputs, conv)
    _check_channels(shape[1:2], *inputs[4:])
    return shape


@operator("QuantizedConv", shape=_conv_shape, dtype=_stored_dtype, rows=leading_axis, flops=conv_flops)
def quantized_conv(
    xp: Namespace,
    x: Array,
    w: Array,
    x_zero: Array,
    w_zero: Array,
    bias: Array,
    multipliers: Array,
    *,
    conv: Mapping[str, Any],
    storage: Storage,
) -> Array:
    sums = run_operator(xp, "ConvInteger", x, w, x_zero, w_zero, **conv) + per_channel(bias, x.ndim)
    return requantize(xp, sums, per_channel(multipliers, x.ndim), storage)


def _matmul_shape(*inputs: TensorType) -> Shape:
    shape = _sums_shape("MatMulInteger", inputs, {})
    _check_channels(shape[-1:], *inputs[4:])
    return shape


def _matmul_rows(axes: BatchAxes, *inputs: TensorType) -> bool:
    rule = find_operator("MatMulInteger").rows
    return rule is not None and rule(axes[:4], *inputs[:4]) and all(axis is None for axis in axes[4:])


@operator("QuantizedMatMul", shape=_matmul_shape, dtype=_stored_dtype, rows=_matmul_rows, flops=matmul_flops)
def quantized_matmul(
    xp: Namespace,
    x: Array,
    w: Array,
    x_zero: Array,
    w_zero: Array,
    bias: Array,
    multipliers: Array,
    *,
    storage: Storage,
) -> Array:
    sums = run_operator(xp, "MatMulInteger", x, w, x_zero, w_zero) + bias
    return requantize(xp, sums, multipliers, storage)


def _scaled_shape(*inputs: TensorType) -> Shape:
    x, w, x_zero, _, x_scale, w_scale, bias, *residual = inputs
    if x.rank < 2 or w.rank != 2:
        raise ValueError("it needs rows and a matrix")
    shape = _sums_shape("MatMulInteger", inputs, {})
    require_shape("the input's scale", x_scale, (*x.shape[:-1], 1) if x_scale.rank else ())
    require_shape("the input's zero point", x_zero, x_scale.shape)
    _check_channels(shape[-1:], bias, w_scale)
    return with_residual(shape, residual[0] if residual else None)


def _scaled_rows(axes: BatchAxes, x: TensorType, *others: TensorType) -> bool:
    own = axes[0] if others[1].rank else None
    expected = [axes[0], None, own, None, own, None, None, axes[0]]
    return axes[0] not in (None, x.rank - 1) and list(axes) == expected[: len(axes)]


@operator(
    "ScaledMatMul", shape=_scaled_shape, dtype=lambda *_: np.float32, rows=_scaled_rows, flops=matmul_flops
)
def scaled_matmul(
    xp: Namespace,
    x: Array,
    w: Array,
    x_zero: Array,
    w_zero: Array,
    x_scale: Array,
    w_scale: Array,
    bias: Array,
    residual: Array = None,
    *,
    activation: Activation | None = None,
) -> Array:
    """A float layer on integer weights. The input has one scale and zero point, or one for each row."""
    sums = run_operator(xp, "MatMulInteger", x, w, x_zero, w_zero)
    return finish(xp, sums.astype(np.float32) * (x_scale * w_scale) + bias, residual, activation)


@operator(
    "QuantizeRows",
    shape=lambda x: [x.shape, *[(*x.shape[:-1], 1)] * 2],
    dtype=lambda x: [np.int8, np.float32, np.int8],
    rows=lambda axes, x: axes[0] != x.rank - 1,
)
def quantize_rows(xp: Namespace, x: Array, *, symmetric: bool) -> tuple[Array, Array, Array]:
    """Bytes, with a scale and a zero point from the range of each row, as in TFLite's hybrid layers."""
    low = x.min(axis=-1, keepdims=True, initial=0).astype(np.float64)
    high = x.max(axis=-1, keepdims=True, initial=0).astype(np.float64)
    step = xp.where(low == high, 1, xp.maximum(high, -low) / 127 if symmetric else (high - low) / 255)
    scale = step.astype(np.float32)
    if symmetric:
        zero, inverse = xp.zeros_like(scale), (1 / step).astype(np.float32)
    else:
        zero = xp.where(low == high, 0, round_away(xp, -128 - low / step)).astype(np.float32)
        inverse = 1 / scale
    stored = xp.clip(round_away(xp, zero + x * inverse), -128, 127)
    return stored.astype(np.int8), scale, zero.astype(np.int8)
